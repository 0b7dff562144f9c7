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

// What else is known of those logits. `total` counts the row's label too, and the others do not.
struct alignas(16) PartialStatistics {
  float top;     // the largest
  int token;     // its first column
  float total;   // their sum
  float moment;  // the sum of exp(logit - base) (top - logit)
};

// What the epilogue leaves for each row and each tile of it, row after row.
struct SoftmaxTiles {
  PartialSoftmax* partials;
  PartialStatistics* statistics;  // optional
  int cols;                       // of a tile
};

// With gradients of the logsumexp or the entropy, a logit's gradient is its probability times
// offset + slope (logit - top).
struct alignas(16) Tilt {
  float offset, slope, top;
};

}  // namespace xops
