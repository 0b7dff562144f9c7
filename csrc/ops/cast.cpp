// Contiguous copies of several tensors in another dtype, from one launch.
#include "ops/arguments.h"
#include "rowwise/rowwise.h"

namespace xops {
namespace {

Tensors cast(Tensors tensors, ScalarType type) {
  const auto fits = [&](const Tensor& tensor) {
    return tensor.is_cuda() && tensor.get_device_index() == tensors[0].get_device_index() &&
           tier_for(tensor) != Tier::kReference && tensor.numel() > 0;
  };
  if (tensors.empty() || !kernel_dtype(type_code(type)) || !std::ranges::all_of(tensors, fits)) {
    return run_reference<Tensors>("cast", tensors, type);
  }
  Call call(tensors[0]);
  std::vector<rowwise::Copy> jobs;
  for (const Tensor& tensor : tensors)
    jobs.push_back(
        {call.view(tensor), call.new_result(tensor.sizes(), *kernel_dtype(type_code(type)))});
  rowwise::copy(jobs, call.stream());
  return call.finish();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(xops, CUDA, m) { m.impl("cast", TORCH_BOX(&cast)); }

}  // namespace xops
