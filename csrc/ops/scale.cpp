// Several tensors times two fp32 scalars, from one launch.
#include "ops/arguments.h"
#include "rowwise/rowwise.h"

namespace xops {
namespace {

bool fits(const Tensors& tensors, const Tensor& first, const Tensor& second) {
  require_like("first", first, first, {});
  require_like("second", first, second, {});
  for (const Tensor& tensor : tensors) require_beside("a tensor", first, tensor, tensor.sizes());
  return type_code(first) == type_code(DType::kFloat32) &&
         std::ranges::all_of(tensors, [](const Tensor& tensor) {
           return tier_for(tensor) != Tier::kReference && tensor.numel() > 0 &&
                  tensor.is_contiguous();
         });
}

template <bool InPlace>
auto scale(Tensors tensors, Tensor first, Tensor second) {
  using Result = std::conditional_t<InPlace, void, Tensors>;
  if (tensors.empty() || !fits(tensors, first, second)) {
    return run_reference<Result>(InPlace ? "scale_" : "scale", tensors, first, second);
  }
  Call call(first);
  std::vector<rowwise::Scale> jobs;
  for (const Tensor& tensor : tensors) {
    const Matrix from = call.view(tensor);
    const Matrix to = InPlace ? from : call.new_result(tensor.sizes(), from.dtype);
    jobs.push_back({from, to, {data<float>(first), data<float>(second)}});
  }
  rowwise::scale(jobs, call.stream());
  return static_cast<Result>(call.finish());
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(xops, CUDA, m) {
  m.impl("scale", TORCH_BOX(&scale<false>));
  m.impl("scale_", TORCH_BOX(&scale<true>));
}

}  // namespace xops
