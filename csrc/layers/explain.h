// The launches of a gated MLP's training step, from a queue that only records them.
#pragma once

#include "common/matrix.h"
#include "gemm/sm90/launch_record.h"

namespace xops {

// An input as it lies in memory, which is never read.
struct ExplainedInput {
  Matrix values;
  DType gradient_dtype;
};

std::vector<gemm::Launch> explain_gated_mlp(const ExplainedInput& x, const ExplainedInput& w1,
                                            const ExplainedInput& w2, const ExplainedInput& w3,
                                            int sm_count);

}  // namespace xops
