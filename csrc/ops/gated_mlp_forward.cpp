#include "ops/gated_mlp.h"

namespace xops {
namespace {

Tensors forward(Tensor x, Tensor w1, OptionalTensor w2, Tensor w3, OptionalTensor b1,
                OptionalTensor b2, OptionalTensor b3, int64_t activation, int64_t planes) {
  require(x.dim() >= 1 && w3.dim() == 2 && planes >= 0 && planes <= 2);
  const int64_t d = x.sizes().back(), h = w3.size(1), o = w3.size(0);
  const Projections projections{w1, w2, b1, b2, !w2};
  projections.require_fit(x, d, h);
  require_like(x, w3, {o, h});
  require_like(x, b3, {o});
  if (tier_for(x) == Tier::kReference || x.numel() == 0 || w3.numel() == 0) {
    return run_reference<Tensors>("gated_mlp_forward", x, w1, w2, w3, b1, b2, b3, activation,
                                  planes);
  }

  Call call(x);
  const DType dtype = call.dtype();
  const int64_t t = x.numel() / d;
  Tensors results{call.empty(with_width(x, o), dtype)};
  if (planes > 0) results.push_back(call.empty_padded({planes, t, h}, dtype));
  with_steps(call, [&](Steps& steps) {
    const Matrix input = call.view(x), output = call.view(results[0]), bias = call.view(b3);
    const int64_t wide_h = steps.hidden_width(t, d, h);
    const Matrix down = steps.operand(steps.widened(call.view(w3), o, wide_h));
    gemm::GateUpArgs args = projections.prepare(call, steps, d, wide_h);
    if (planes == 2) {
      args.gate = plane(results[1], 0, wide_h, dtype);
      args.up = plane(results[1], 1, wide_h, dtype);
    }
    // A chunk has one hidden matrix here and three in the backward, so it can be that much longer.
    const int64_t chunk = planes > 0 ? t : chunk_length(t, 3 * efficient_tokens(h));
    steps.in_chunks(t, chunk, [&](int64_t first, int64_t count) {
      args.x = steps.operand(input.slice_rows(first, count));
      args.hidden =
          planes == 1 ? plane(results[1], 0, wide_h, dtype) : call.scratch(count, wide_h, dtype);
      steps.gate_up(args, to_activation(activation));
      const gemm::LinearArgs product{{{args.hidden, down}}, output.slice_rows(first, count), bias};
      steps.linear({&product, 1});
    });
  });
  return results;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(xops, CUDA, m) { m.impl("gated_mlp_forward", TORCH_BOX(&forward)); }

}  // namespace xops
