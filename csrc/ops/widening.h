// A cuBLAS product of 16-bit operands with an fp32 result.
//
// PyTorch's own cannot add to its result, and fails under allow_fp16_accumulation.
#pragma once

#include "ops/call.h"

namespace xops {

// out = a b' + (accumulate ? out : 0). Each matrix has contiguous rows or contiguous columns.
void widening_product(const Call& call, const Matrix& a, const Matrix& b, const Matrix& out,
                      bool accumulate);

}  // namespace xops
