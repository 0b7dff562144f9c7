// RMSNorm. xops/_ops/rms_norm.py documents the ops.
#include "ops/arguments.h"
#include "rowwise/norm.h"

namespace xops {
namespace {

// Whether the kernels take these arguments.
bool require_fit(const Tensor& x, const OptionalTensor& weight, double eps, double offset) {
  XOPS_REQUIRE(x.dim() >= 1 && eps >= 0 && (weight || offset == 0));
  if (weight) require_beside("weight", x, *weight, {x.sizes().back()});
  return tier_for(x) != Tier::kReference && x.numel() > 0 &&
         (!weight || kernel_dtype(type_code(*weight)));
}

rowwise::Norm describe(Call& call, const Tensor& x, const OptionalTensor& weight, double eps,
                       double offset) {
  const int64_t width = x.sizes().back(), rows = x.numel() / width;
  check_limit(std::max(rows, width), kMaxRowExtent, "the norm's width or number of rows",
              "2^30 - 1");
  return {call.rows(x), int(rows), int(width), call.view(weight), float(eps), float(offset)};
}

Tensors forward(Tensor x, OptionalTensor weight, OptionalTensor residual, double eps,
                double offset) {
  const bool fused = require_fit(x, weight, eps, offset);
  const SizesView sizes = x.sizes();
  require_like("residual", x, residual, sizes);
  if (!fused) return run_reference<Tensors>("rms_norm_forward", x, weight, residual, eps, offset);

  Call call(x);
  rowwise::NormArgs args{describe(call, x, weight, eps, offset), call.rows(residual)};
  args.y = call.new_result(sizes).data;
  if (residual) args.sum = call.new_result(sizes).data;
  rowwise::norm_forward(args, call.stream());
  return call.finish();
}

Tensors backward(Tensor dy, OptionalTensor dsum, Tensor x, OptionalTensor weight, double eps,
                 double offset, bool wants_x, bool wants_weight) {
  const bool fused = require_fit(x, weight, eps, offset);
  const SizesView sizes = x.sizes();
  require_like("dy", x, dy, sizes);
  require_like("dsum", x, dsum, sizes);
  XOPS_REQUIRE(weight || !wants_weight);
  if (!fused) {
    return run_reference<Tensors>("rms_norm_backward", dy, dsum, x, weight, eps, offset, wants_x,
                                  wants_weight);
  }

  Call call(x);
  rowwise::NormGradArgs args{describe(call, x, weight, eps, offset), call.rows(dy),
                             call.rows(dsum)};
  if (wants_x) args.dx = call.new_result(sizes).data;
  if (wants_weight) {
    const int terms = rowwise::norm_backward_terms(args, call.stream().device);
    args.dweight = call.queue.partial_sums(terms, call.new_result({args.width}, args.weight.dtype));
  }
  rowwise::norm_backward(args, call.stream());
  return call.finish();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(xops, CUDA, m) {
  m.impl("rms_norm_forward", TORCH_BOX(&forward));
  m.impl("rms_norm_backward", TORCH_BOX(&backward));
}

}  // namespace xops
