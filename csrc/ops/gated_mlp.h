// What the gated MLP's forward and backward share. xops/_ops/gated_mlp.py documents the ops.
#pragma once

#include "ops/arguments.h"
#include "ops/steps.h"

namespace xops {

// The gate's and up's parts of something.
struct Pair {
  Matrix gate, up;
};

// Packed, both are halves of `first`.
inline Pair weight_pair(const Matrix& first, const Matrix& second, bool packed) {
  if (!packed) return {first, second};
  const int64_t half = first.rows / 2;
  return {first.slice_rows(0, half), first.slice_rows(half, half)};
}

inline Pair bias_pair(const Matrix& first, const Matrix& second, bool packed) {
  const Pair columns = weight_pair(first.t(), second.t(), packed);
  return {columns.gate.t(), columns.up.t()};
}

// The gate's and up's parameters, each of which may be absent.
struct Projections {
  OptionalTensor w1, w2, b1, b2;
  bool packed;

  void require_fit(const Tensor& first, int64_t d, int64_t h) const {
    require(packed ? !w2 && !b2 : w1.has_value() == w2.has_value());
    require_like(first, w1, {packed ? 2 * h : h, d});
    require_like(first, w2, {h, d});
    require_like(first, b1, {packed ? 2 * h : h});
    require_like(first, b2, {h});
  }

  // The arguments of the first step, except for its input and results.
  gemm::GateUpArgs prepare(Call& call, Steps& steps) const {
    const Pair weights = weight_pair(call.view(w1), call.view(w2), packed);
    const Pair biases = bias_pair(call.view(b1), call.view(b2), packed);
    const auto [gate, up] = steps.operands(weights.gate, weights.up);
    return {.w1 = gate, .w2 = up, .b1 = biases.gate, .b2 = biases.up};
  }
};

// One [T, H] plane of the saved [T, planes, H].
inline Matrix plane(const Tensor& saved, int index, DType dtype) {
  char* data = static_cast<char*>(saved.data_ptr()) + index * saved.stride(1) * size_of(dtype);
  return {data, saved.size(0), saved.size(2), saved.stride(0), saved.stride(2), dtype};
}

// Work that keeps no activations goes through the tokens in chunks. This many of them keep the
// GEMMs efficient, and make the cost of adding up weight gradients about 3% of a step.
inline int64_t efficient_tokens(int64_t h) { return std::max<int64_t>(8192, (1 << 25) / h); }

// The length of equal chunks of about `most` tokens or fewer, in whole pairs of tiles.
inline int64_t chunk_length(int64_t tokens, int64_t most) {
  return std::min(tokens, round_up(ceil_div(tokens, ceil_div(tokens, most)), 256));
}

}  // namespace xops
