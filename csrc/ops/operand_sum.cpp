// (a @ b, a.sum(1)) in one pass over a.
#include "ops/arguments.h"

namespace xops {
namespace {

Tensors forward(Tensor a, Tensor b) {
  XOPS_REQUIRE(a.dim() == 2 && b.dim() == 2);
  require_like("b", a, b, {a.size(1), b.size(1)});
  if (tier_for(a) == Tier::kReference || a.numel() == 0 || b.numel() == 0) {
    return run_reference<Tensors>("operand_sum_forward", a, b);
  }
  Call call(a);
  call.require_product_sizes({a.size(0), a.size(1), b.size(1)});
  Queue& queue = call.queue;
  const Matrix product = call.new_result({a.size(0), b.size(1)});
  queue.run({.name = "a @ b",
             .terms = {{queue.operand(call.view(a)), queue.operand(call.view(b).t())}},
             .a_sums = call.new_result({a.size(0)}),
             .out = product});
  return call.finish();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(xops, CUDA, m) { m.impl("operand_sum_forward", TORCH_BOX(&forward)); }

}  // namespace xops
