// A linear layer: y = x weight' + bias + the sum over its adapters of scale dropout(x) a' b'.
#pragma once

#include <span>

#include "gemm/queue.h"

namespace xops {

inline constexpr int kMaxLayers = gemm::kMaxTerms;  // that share an input

struct Adapter {
  Matrix a, b;  // [rank, inputs] and [outputs, rank], each in a dtype of its own
  float scale;
  const int64_t* seed;         // of its mask, if the threshold is not 0
  uint32_t stream, threshold;  // as in rowwise::Draw
  int64_t first, end;          // its columns of the call's u, padded to whole steps of the GEMM
  Result da, db;
};

inline bool wants_any(std::span<const Adapter> adapters, Result Adapter::* gradient) {
  return std::ranges::any_of(adapters, [&](const Adapter& one) { return bool(one.*gradient); });
}

struct Linear {
  // The sizes that it is computed with. They may exceed its parameters', which then get zeros.
  int64_t inputs, outputs;
  Matrix weight, bias;                // absent where the call has no use for them
  std::span<const Adapter> adapters;  // those of a call's layers follow one another
  Result dweight, dbias;

  // Whether a wanted gradient is computed from x.
  bool needs_input() const { return dweight || wants_any(adapters, &Adapter::da); }

  bool has_gradients() const { return needs_input() || dbias || wants_any(adapters, &Adapter::db); }
};

// What a call does with layers that share an input, beside computing their wanted gradients.
struct LayerWork {
  bool forward = false;  // computes their products
  bool gated = false;    // as one product, for a gemm::Gate
  bool fills_u = false;  // computes u = dropout(x) a', which is otherwise given
  bool dx = false;       // computes the input's gradient
  int64_t chunks = 1;
};

}  // namespace xops
