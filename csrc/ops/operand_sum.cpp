// (a @ b, a.sum(1)) in one pass over a.
#include "ops/arguments.h"
#include "ops/steps.h"

namespace xops {
namespace {

Tensors forward(Tensor a, Tensor b) {
  require(a.dim() == 2 && b.dim() == 2);
  require_like(a, b, {a.size(1), b.size(1)});
  if (tier_for(a) == Tier::kReference || a.numel() == 0 || b.numel() == 0) {
    return run_reference<Tensors>("operand_sum_forward", a, b);
  }
  Call call(a);
  call.require_product_sizes({a.size(0), a.size(1), b.size(1)});
  const Tensors results{call.empty({a.size(0), b.size(1)}, call.dtype()),
                        call.empty({a.size(0)}, call.dtype())};
  with_steps(call, [&](Steps& steps) {
    const gemm::LinearArgs product{
        .terms = {{steps.operand(call.view(a)), steps.operand(call.view(b).t())}},
        .out = call.view(results[0]),
        .a_sum = call.view(results[1])};
    steps.linear({&product, 1});
    steps.finish();
  });
  return results;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(xops, CUDA, m) { m.impl("operand_sum_forward", TORCH_BOX(&forward)); }

}  // namespace xops
