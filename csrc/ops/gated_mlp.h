// What the gated MLP's forward and backward share. xops/_ops/gated_mlp.py documents the ops.
#pragma once

#include "ops/arguments.h"
#include "ops/low_rank.h"

namespace xops {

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
  gemm::GateUpArgs prepare(Call& call, Steps& steps, int64_t d, int64_t wide_h) const {
    const auto [gate_weight, up_weight] = pair(call.view(w1), call.view(w2));
    const auto [gate_bias, up_bias] = pair(call.view(b1).t(), call.view(b2).t());
    Matrix weights[] = {steps.widened(gate_weight, wide_h, d), steps.widened(up_weight, wide_h, d)};
    steps.make_operands(weights);
    return {.w1 = weights[0],
            .w2 = weights[1],
            .b1 = steps.widened(gate_bias.t(), 1, wide_h),
            .b2 = steps.widened(up_bias.t(), 1, wide_h)};
  }

  // Packed, both are halves of the first one's rows.
  std::pair<Matrix, Matrix> pair(const Matrix& first, const Matrix& second) const {
    if (!packed) return {first, second};
    const int64_t half = first.rows / 2;
    return {first.slice_rows(0, half), first.slice_rows(half, half)};
  }
};

// The adapters of gate and up, and those of the down projection.
struct MlpAdapters {
  LowRankSteps inner, outer;

  MlpAdapters(Call& call, Steps& steps, const Adapters& adapters, int64_t d, int64_t h, int64_t o)
      : inner(call, steps, adapters, 0, d, std::array{h, h}),
        outer(call, steps, adapters, 2, h, std::array{o}) {}

  static void require_fit(const Adapters& adapters, int64_t d, int64_t h, int64_t o) {
    for (const int projection : {0, 1}) adapters.require_fit(projection, h, d);
    adapters.require_fit(2, o, h);
  }

  void begin_chunk(int64_t first_token, const Matrix& u, bool reduces) {
    inner.begin_chunk(first_token, u, reduces);
    outer.begin_chunk(first_token, u, reduces);
  }

  void gate_up(Steps& steps, gemm::GateUpArgs args, Activation activation) const {
    args.u = inner.term(0).a;
    args.lift1 = inner.term(0).b;
    args.lift2 = inner.term(1).b;
    steps.gate_up(args, activation);
  }
};

// One plane of the saved [planes, T, H], as [T, width].
inline Matrix plane(const Tensor& saved, int index, int64_t width, DType dtype) {
  char* data = static_cast<char*>(saved.data_ptr()) + index * saved.stride(0) * size_of(dtype);
  return {data, saved.size(1), width, saved.stride(1), saved.stride(2), dtype};
}

// Work that keeps no activations goes through the tokens in chunks. This many of them keep the
// GEMMs efficient, and make the cost of adding up weight gradients about 3% of a step.
inline int64_t efficient_tokens(int64_t h) { return std::max<int64_t>(8192, (1 << 25) / h); }

}  // namespace xops
