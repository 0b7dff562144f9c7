// Up to three linear layers on one input. xops/_ops/projections.py documents the ops.
#include "layers/linear_group.h"
#include "ops/linear_arguments.h"

namespace xops {
namespace {

bool is_empty(const Tensor& tensor) { return tensor.numel() == 0; }

Tensors forward(Tensor x, Tensors weights, OptionalTensor b1, OptionalTensor b2, OptionalTensor b3,
                Floats settings, OptionalTensor seed, Tensors factors) {
  const size_t count = weights.size();
  XOPS_REQUIRE(x.dim() >= 1 && count >= 1 && count <= kMaxLayers);
  if (tier_for(x) == Tier::kReference || is_empty(x) || std::ranges::any_of(weights, is_empty)) {
    return run_reference<Tensors>("projections_forward", x, weights, b1, b2, b3, settings, seed,
                                  factors);
  }
  Call call(x);
  LinearArguments arguments(call, x, {settings, seed, factors}, count);
  const int64_t d = x.size(-1), t = x.numel() / d;
  const OptionalTensor* biases[] = {&b1, &b2, &b3};
  Linear layers[kMaxLayers];
  Matrix ys[kMaxLayers];
  for (size_t i = 0; i < count; ++i) {
    XOPS_REQUIRE(weights[i].dim() == 2);
    layers[i] = arguments.layer(i, weights[i], *biases[i], d, weights[i].size(0));
    call.require_product_sizes({t, d, layers[i].outputs});
  }
  for (size_t i = 0; i < count; ++i) ys[i] = call.new_result(with_width(x, layers[i].outputs));
  linear_forward(call.queue, {layers, count}, call.view(x), {ys, count}, arguments.new_u(t));
  return call.finish();
}

Tensors backward(Tensors dys, OptionalTensor x, Tensors weights, Flags wanted, Flags in_float,
                 Floats settings, OptionalTensor seed, Tensors factors, OptionalTensor u) {
  const size_t count = dys.size();
  XOPS_REQUIRE(count >= 1 && count <= kMaxLayers && dys[0].dim() >= 1 && (!x || x->dim() >= 1));
  XOPS_REQUIRE(weights.empty() || (weights.size() == count && weights[0].dim() == 2));
  const Tensor& first = dys[0];
  const int64_t d = x ? x->size(-1) : weights.empty() ? kUnknown : weights[0].size(1);
  if (tier_for(first) == Tier::kReference || d == 0 || std::ranges::any_of(dys, is_empty)) {
    return run_reference<Tensors>("projections_backward", dys, x, weights, wanted, in_float,
                                  settings, seed, factors, u);
  }
  Call call(first);
  LinearArguments arguments(call, first, {settings, seed, factors}, count,
                            {std::move(wanted), std::move(in_float)});
  const Sizes x_sizes = with_width(first, d);
  require_like("x", first, x, x_sizes);
  Linear layers[kMaxLayers];
  Matrix views[kMaxLayers];
  for (size_t i = 0; i < count; ++i) {
    XOPS_REQUIRE(dys[i].dim() >= 1);
    require_like("dy", first, dys[i], with_width(first, dys[i].size(-1)));
    views[i] = call.view(dys[i]);
    layers[i] =
        arguments.layer(i, weights.empty() ? OptionalTensor{} : weights[i], {}, d, views[i].cols);
  }
  linear_backward(call.queue, {layers, count}, {views, count}, call.view(x),
                  arguments.saved_u(u, views[0].rows), arguments.dx(x_sizes));
  return call.finish();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(xops, CUDA, m) {
  m.impl("projections_forward", TORCH_BOX(&forward));
  m.impl("projections_backward", TORCH_BOX(&backward));
}

}  // namespace xops
