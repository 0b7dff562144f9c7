// RMSNorm over the rows of a tensor: y = x / sqrt(mean(x^2) + eps) * (weight + offset).
#pragma once

#include "common/device.h"
#include "common/rows.h"

namespace xops::rowwise {

struct Norm {
  NumberedRows x;
  int rows, width;
  Matrix weight;  // optional, and of any dtype
  float eps, offset;
};

// With a residual, x stands for the rounded sum of the two, which is also stored. The results are
// dense.
struct NormArgs : Norm {
  NumberedRows residual;
  void *y, *sum;
};
void norm_forward(const NormArgs& args, const Stream& stream);

struct NormGradArgs : Norm {
  NumberedRows dy;
  NumberedRows dsum;  // optional: added to dx
  void* dx;           // optional, dense
  Matrix dweight;     // optional, fp32 and padded: a term in each of norm_backward_terms() rows
};
int norm_backward_terms(const NormGradArgs& args, const Device& device);
void norm_backward(const NormGradArgs& args, const Stream& stream);

}  // namespace xops::rowwise
