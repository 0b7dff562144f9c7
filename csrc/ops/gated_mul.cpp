// act(gate) * up on its own. xops/_ops/gated_mul.py documents the ops.
#include "ops/arguments.h"
#include "rowwise/rowwise.h"

namespace xops {
namespace {

// The width of the result.
int64_t require_fit(const Tensor& gate, const OptionalTensor& up) {
  require_like("up", gate, up, gate.sizes());
  if (up) return gate.dim() == 0 ? 1 : gate.sizes().back();
  XOPS_REQUIRE(gate.dim() >= 1 && gate.sizes().back() % 2 == 0);
  return gate.sizes().back() / 2;
}

Sizes result_sizes(const Tensor& gate, int64_t h) {
  return gate.dim() ? with_width(gate, h) : Sizes{};
}

std::pair<Matrix, Matrix> halves(const Matrix& packed) {
  const int64_t h = packed.cols / 2;
  return {packed.slice_cols(0, h), packed.slice_cols(h, h)};
}

std::pair<Matrix, Matrix> view_pair(Call& call, const Tensor& gate, const OptionalTensor& up) {
  return up ? std::pair(call.view(gate), call.view(up)) : halves(call.view(gate));
}

Tensor forward(Tensor gate, OptionalTensor up, int64_t activation) {
  const int64_t h = require_fit(gate, up);
  if (tier_for(gate) == Tier::kReference || gate.numel() == 0) {
    return run_reference<Tensor>("gated_mul_forward", gate, up, activation);
  }
  Call call(gate);
  const Matrix hidden = call.new_result(result_sizes(gate, h));
  const auto [g, u] = view_pair(call, gate, up);
  rowwise::gated_forward({g, u, hidden}, to_activation(activation), call.stream());
  return call.finish()[0];
}

Tensors backward(Tensor dhidden, Tensor gate, OptionalTensor up, int64_t activation,
                 bool wants_gate, bool wants_up) {
  require_like("dhidden", gate, dhidden, result_sizes(gate, require_fit(gate, up)));
  XOPS_REQUIRE(up || (wants_gate && !wants_up));
  if (tier_for(gate) == Tier::kReference || gate.numel() == 0) {
    return run_reference<Tensors>("gated_mul_backward", dhidden, gate, up, activation, wants_gate,
                                  wants_up);
  }
  Call call(gate);
  const auto allocate = [&](bool wanted) {
    return wanted ? call.new_result(gate.sizes()) : Matrix{};
  };
  rowwise::GatedGradArgs args{call.view(dhidden)};
  std::tie(args.gate, args.up) = view_pair(call, gate, up);
  args.dgate = allocate(wants_gate);
  args.dup = allocate(wants_up);
  if (!up) std::tie(args.dgate, args.dup) = halves(args.dgate);
  rowwise::gated_backward(args, to_activation(activation), call.stream());
  return call.finish();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(xops, CUDA, m) {
  m.impl("gated_mul_forward", TORCH_BOX(&forward));
  m.impl("gated_mul_backward", TORCH_BOX(&backward));
}

}  // namespace xops
