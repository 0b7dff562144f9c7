#include "ops/gated_mlp.h"

namespace xops {
namespace {

// Without Down, it ends at the hidden values, which take the place of y.
template <bool Down>
Tensors forward(Tensor x, Tensor w1, OptionalTensor w2, Tensor w3, OptionalTensor b1,
                OptionalTensor b2, OptionalTensor b3, int64_t activation, int64_t planes,
                Floats settings, OptionalTensor seed, Tensors factors) {
  require(x.dim() >= 1 && w3.dim() == 2 && planes >= (Down ? 0 : 1) && planes <= 2);
  const int64_t d = x.sizes().back(), h = w3.size(1), o = w3.size(0);
  const Projections projections{w1, w2, b1, b2, !w2};
  projections.require_fit(x, d, h);
  require_like(x, w3, {o, h});
  require_like(x, b3, {o});
  const Adapters adapters(x, settings, seed, factors);
  MlpAdapters::require_fit(adapters, d, h, o);
  if (tier_for(x) == Tier::kReference || x.numel() == 0 || w3.numel() == 0) {
    return run_reference<Tensors>(Down ? "gated_mlp_forward" : "gated_mlp_hidden", x, w1, w2, w3,
                                  b1, b2, b3, activation, planes, settings, seed, factors);
  }

  Call call(x);
  const DType dtype = call.dtype();
  const int64_t t = x.numel() / d;
  call.require_product_sizes({t, d, h, o});
  Tensors results;
  const auto add_planes = [&](int64_t count) {
    call.note_owner(results.emplace_back(call.empty_padded({count, t, h}, dtype)));
  };
  const Matrix output = Down ? call.result(results, with_width(x, o), dtype) : Matrix{};
  if (!Down) add_planes(1);
  if (planes == 2 || (Down && planes == 1)) add_planes(planes);
  const Matrix u = adapters ? call.result(results, {t, adapters.width()}, dtype) : Matrix{};
  with_steps(call, [&](Steps& steps) {
    const Matrix input = call.view(x), bias = call.view(b3);
    const int64_t wide_h = steps.hidden_width(t, d, h);
    const Matrix down = Down ? steps.operand(steps.widened(call.view(w3), o, wide_h)) : Matrix{};
    gemm::GateUpArgs args = projections.prepare(call, steps, d, wide_h);
    if (planes == 2) {
      args.gate = plane(results[1], 0, wide_h, dtype);
      args.up = plane(results[1], 1, wide_h, dtype);
    }
    MlpAdapters low_rank(call, steps, adapters, d, wide_h, o);
    low_rank.inner.prepare_reduce();
    low_rank.outer.prepare_reduce();
    low_rank.inner.prepare_terms(std::array{args.w1, args.w2}, true);
    if (Down) low_rank.outer.prepare_terms({&down, 1}, false);
    // A chunk has one hidden matrix here and three in the backward, so it can be that much longer.
    const int64_t chunk = planes > 0 ? t : chunk_length(t, 3 * efficient_tokens(h));
    steps.in_chunks(t, chunk, [&](int64_t first, int64_t count) {
      low_rank.begin_chunk(first, u.slice_rows(first, count), true);
      args.x = low_rank.inner.operand(input.slice_rows(first, count));
      args.hidden = !Down || planes == 1 ? plane(results[Down], 0, wide_h, dtype)
                                         : call.scratch(count, wide_h, dtype);
      low_rank.inner.reduce(args.x);
      low_rank.gate_up(steps, args, to_activation(activation));
      low_rank.outer.reduce(args.hidden);
      if (!Down) return;
      const gemm::LinearArgs product{.terms = {{args.hidden, down}},
                                     .out = output.slice_rows(first, count),
                                     .bias = bias,
                                     .low_rank = low_rank.outer.term(0)};
      steps.linear({&product, 1});
    });
  });
  return results;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(xops, CUDA, m) {
  m.impl("gated_mlp_forward", TORCH_BOX(&forward<true>));
  m.impl("gated_mlp_hidden", TORCH_BOX(&forward<false>));
}

}  // namespace xops
