// The memory-bound kernels. They run from sm_80 on and take any strides and alignment.
#pragma once

#include <span>

#include "common/activation.h"
#include "common/device.h"
#include "common/matrix.h"

namespace xops::rowwise {

// hidden = act(gate) * up. All have one shape and dtype.
struct GatedArgs {
  Matrix gate, up, hidden;
};
void gated_forward(const GatedArgs& args, Activation activation, const Stream& stream);

// The gradients of the above, and its result again. Each output is optional, and may be the very
// memory of an input.
struct GatedGradArgs {
  Matrix dhidden, gate, up;
  Matrix dgate, dup, hidden;
};
void gated_backward(const GatedGradArgs& args, Activation activation, const Stream& stream);

// to = from times the factor, converting the dtype. An absent `from` stands for zeros.
struct Copy {
  Matrix from, to;
  float factor = 1;
};
void copy(std::span<const Copy> jobs, const Stream& stream);

// to = from times two fp32 scalars. In place, a product of 1 costs no traffic.
struct Scale {
  Matrix from, to;
  const float* factors[2];
};
void scale(std::span<const Scale> jobs, const Stream& stream);

// to = the sum of `count` fp32 matrices that lie `stride` elements apart, in a fixed order.
struct Sum {
  Matrix first;
  int64_t count;
  int64_t stride;
  Matrix to;
  bool accumulate = false;  // adds to what `to` holds
};
void sum(std::span<const Sum> jobs, const Stream& stream);

}  // namespace xops::rowwise
