// What the loss's GEMM epilogue and its row kernels agree on.
#pragma once

namespace xops {

// A logit is the product plus the bias, times `scale`, then capped to cap tanh(. / cap).
struct LogitMap {
  float scale;
  float cap;  // 0 for none
};

// Some logits of a row, as the sum of exp(logit - base).
struct alignas(8) PartialSoftmax {
  float base, sum;
};

}  // namespace xops
