// xops/_ops/gated_mlp.py documents these ops.
#include "layers/gated_mlp.h"

#include "ops/linear_arguments.h"

namespace xops {
namespace {

struct Parameters {
  const OptionalTensor &w1, &w2, &w3, &b1, &b2, &b3;
  bool packed;
};

GatedMlp unpack(LinearArguments& arguments, const Parameters& p, int64_t d, int64_t h, int64_t o,
                int64_t activation) {
  XOPS_REQUIRE(p.packed ? !p.w2 && !p.b2 : p.w1.has_value() == p.w2.has_value());
  const auto [gate, up] = p.packed ? arguments.packed_layers(p.w1, p.b1, d, h)
                                   : std::pair(arguments.layer(0, p.w1, p.b1, d, h),
                                               arguments.layer(1, p.w2, p.b2, d, h));
  return {gate, up, arguments.layer(2, p.w3, p.b3, h, o), to_activation(activation)};
}

// From [planes, T, H], which holds the hidden values, or gate and up.
void read_planes(Call& call, const Tensor& planes, MlpActivations& kept) {
  call.note_owner(planes);
  const auto sizes = planes.sizes(), strides = planes.strides();
  const Matrix first{planes.data_ptr(), sizes[1], sizes[2], strides[1], strides[2], call.dtype()};
  (sizes[0] == 1 ? kept.hidden : kept.gate) = first;
  if (sizes[0] == 1) return;
  kept.up = first;
  kept.up.data = data<char>(planes) + strides[0] * size_of(first.dtype);
}

// Whether it still lies as Call::new_padded_result() has made it.
bool is_padded(const Tensor& planes) {
  int64_t bytes;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(planes.get(), &bytes));
  const int64_t pitch = padded(planes.size(2)), area = planes.size(1) * pitch;
  return std::ranges::equal(planes.strides(), std::array<int64_t, 3>{area, pitch, 1}) &&
         planes.storage_offset() == 0 &&
         bytes == planes.size(0) * area * int64_t(planes.element_size());
}

// Without Down, it ends at the hidden values, which take the place of y.
template <bool Down>
Tensors forward(Tensor x, Tensor w1, OptionalTensor w2, Tensor w3, OptionalTensor b1,
                OptionalTensor b2, OptionalTensor b3, int64_t activation, int64_t planes,
                Floats settings, OptionalTensor seed, Tensors factors, OptionalTensor residual) {
  XOPS_REQUIRE(x.dim() >= 1 && w3.dim() == 2 && planes >= !Down && planes <= 2);
  if (tier_for(x) == Tier::kReference || x.numel() == 0 || w3.numel() == 0) {
    return run_reference<Tensors>(Down ? "gated_mlp_forward" : "gated_mlp_hidden", x, w1, w2, w3,
                                  b1, b2, b3, activation, planes, settings, seed, factors,
                                  residual);
  }
  Call call(x);
  const int64_t d = x.size(-1), h = w3.size(1), o = w3.size(0), t = x.numel() / d;
  call.require_product_sizes({t, d, h, o});
  LinearArguments arguments(call, x, {settings, seed, factors}, 3);
  const GatedMlp mlp = unpack(arguments, {w1, w2, w3, b1, b2, b3, !w2}, d, h, o, activation);
  const Sizes y_sizes = with_width(x, o);
  require_like("residual", x, residual, y_sizes);

  MlpForward pass{.x = call.view(x), .residual = call.view(residual)};
  if (Down) pass.y = call.new_result(y_sizes);
  if (!Down || planes == 1) read_planes(call, call.new_padded_result({1, t, h}), pass.kept);
  if (planes == 2) read_planes(call, call.new_padded_result({2, t, h}), pass.kept);
  pass.u = arguments.new_u(t);
  gated_mlp_forward(call.queue, mlp, pass);
  return call.finish();
}

template <bool Overwrite>
Tensors backward(Tensor dy, OptionalTensor saved, OptionalTensor x, OptionalTensor w1,
                 OptionalTensor w2, OptionalTensor w3, OptionalTensor b1, OptionalTensor b2,
                 int64_t activation, bool packed, Flags wanted, Flags in_float, Floats settings,
                 OptionalTensor seed, Tensors factors, OptionalTensor u) {
  XOPS_REQUIRE(dy.dim() >= 1 && (!x || x->dim() >= 1) && (!w1 || w1->dim() == 2) &&
               (!w3 || w3->dim() == 2));
  XOPS_REQUIRE(!saved || saved->dim() == 3);
  const int64_t t = token_count(dy), o = dy.size(-1);
  const int64_t h = saved ? saved->size(2) : w3 ? w3->size(1) : kUnknown;
  const int64_t d = x ? x->size(-1) : w1 ? w1->size(1) : kUnknown;
  if (tier_for(dy) == Tier::kReference || !(t && d && h && o)) {
    return run_reference<Tensors>("gated_mlp_backward", dy, saved, x, w1, w2, w3, b1, b2,
                                  activation, packed, wanted, in_float, settings, seed, factors, u);
  }
  Call call(dy);
  LinearArguments arguments(call, dy, {settings, seed, factors}, 3,
                            {std::move(wanted), std::move(in_float)});
  const GatedMlp mlp =
      unpack(arguments, {w1, w2, w3, b1, b2, std::nullopt, packed}, d, h, o, activation);
  const Sizes x_sizes = with_width(dy, d);
  require_like("x", dy, x, x_sizes);

  MlpBackward pass{.dy = call.view(dy),
                   .x = call.view(x),
                   .u = arguments.saved_u(u, t),
                   .may_overwrite = Overwrite,
                   .dx = arguments.dx(x_sizes)};
  if (saved) {
    require_like("saved", dy, saved, {saved->size(0) == 1 ? 1 : 2, t, h});
    read_planes(call, *saved, pass.kept);
    pass.kept.are_padded = h % 8 != 0 && is_padded(*saved);
  }
  gated_mlp_backward(call.queue, mlp, pass);
  return call.finish();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(xops, CUDA, m) {
  m.impl("gated_mlp_forward", TORCH_BOX(&forward<true>));
  m.impl("gated_mlp_hidden", TORCH_BOX(&forward<false>));
  m.impl("gated_mlp_backward", TORCH_BOX(&backward<false>));
  m.impl("gated_mlp_backward_", TORCH_BOX(&backward<true>));
}

}  // namespace xops
