// RMSNorm. xops/_ops/rms_norm.py documents the ops.
#include "ops/arguments.h"
#include "rowwise/norm.h"
#include "rowwise/rowwise.h"

namespace xops {
namespace {

// Whether the kernels take these arguments.
bool require_fit(const Tensor& x, const OptionalTensor& weight, double eps, double offset) {
  require(x.is_cuda() && x.dim() >= 1 && eps >= 0 && (weight || offset == 0));
  if (weight) require_beside(x, *weight, {x.sizes().back()});
  return tier_for(x) != Tier::kReference && x.numel() > 0 &&
         (!weight || kernel_dtype(weight->scalar_type()));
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
  const Sizes sizes = sizes_of(x);
  require_like(x, residual, sizes);
  if (!fused) return run_reference<Tensors>("rms_norm_forward", x, weight, residual, eps, offset);

  Call call(x);
  rowwise::NormArgs args{describe(call, x, weight, eps, offset), call.rows(residual)};
  Tensors results;
  args.y = results.emplace_back(call.empty(sizes, call.dtype())).data_ptr();
  if (residual) args.sum = results.emplace_back(call.empty(sizes, call.dtype())).data_ptr();
  rowwise::norm_forward(args, call.stream());
  return results;
}

Tensors backward(Tensor dy, OptionalTensor dsum, Tensor x, OptionalTensor weight, double eps,
                 double offset, bool wants_x, bool wants_weight) {
  const bool fused = require_fit(x, weight, eps, offset);
  const Sizes sizes = sizes_of(x);
  require_like(x, dy, sizes);
  require_like(x, dsum, sizes);
  require(weight || !wants_weight);
  if (!fused) {
    return run_reference<Tensors>("rms_norm_backward", dy, dsum, x, weight, eps, offset, wants_x,
                                  wants_weight);
  }

  Call call(x);
  rowwise::NormGradArgs args{describe(call, x, weight, eps, offset), call.rows(dy),
                             call.rows(dsum)};
  Tensors results;
  if (wants_x) args.dx = results.emplace_back(call.empty(sizes, call.dtype())).data_ptr();
  if (wants_weight) {
    const int terms = rowwise::norm_backward_terms(args, call.stream().device);
    args.dweight = call.scratch(terms, args.width, DType::kFloat32);
  }
  rowwise::norm_backward(args, call.stream());
  if (wants_weight) {
    const Matrix& terms = args.dweight;
    const Matrix total = call.result(results, {args.width}, args.weight.dtype);
    const rowwise::Sum sum{terms.slice_rows(0, 1), terms.rows, terms.row_stride, total};
    rowwise::sum({&sum, 1}, call.stream());
  }
  return results;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(xops, CUDA, m) {
  m.impl("rms_norm_forward", TORCH_BOX(&forward));
  m.impl("rms_norm_backward", TORCH_BOX(&backward));
}

}  // namespace xops
