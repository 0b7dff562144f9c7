// What every op does with its arguments before a kernel sees them.
//
// These checks keep the kernels inside their memory, and say little. When one fails, the Python
// side runs its own, which name the argument; so a correct call pays for these alone.
#pragma once

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <array>

#include "common/activation.h"
#include "common/check.h"
#include "ops/call.h"

namespace xops {

inline void require(bool condition) {
  check(condition, "the arguments' shapes, dtypes or devices do not fit together");
}

// `tensor` has these sizes, and the CUDA device of `first`.
inline void require_beside(const Tensor& first, const Tensor& tensor, const Sizes& sizes) {
  require(first.is_cuda() && tensor.is_cuda() &&
          tensor.get_device_index() == first.get_device_index() &&
          std::ranges::equal(tensor.sizes(), sizes));
}

// It also has the dtype of `first`.
inline void require_like(const Tensor& first, const Tensor& tensor, const Sizes& sizes) {
  require_beside(first, tensor, sizes);
  require(tensor.scalar_type() == first.scalar_type());
}

inline void require_like(const Tensor& first, const OptionalTensor& tensor, const Sizes& sizes) {
  if (tensor) require_like(first, *tensor, sizes);
}

inline Activation to_activation(int64_t value) {
  check(value >= 0 && value < kActivationCount, "unknown activation");
  return static_cast<Activation>(value);
}

// Hands a call to the op's reference kernel, which is registered from Python. Empty tensors go
// there too, since they leave a kernel nothing to do.
template <class Result, class... Args>
Result run_reference(const char* op, const Args&... args) {
  count_call(Tier::kReference);
  std::array<StableIValue, sizeof...(Args)> stack{torch::stable::detail::from(args)...};
  const std::string name = std::string("xops::_reference_") + op;
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(name.c_str(), "", stack.data(), TORCH_ABI_VERSION));
  if constexpr (!std::is_void_v<Result>) return torch::stable::detail::to<Result>(stack[0]);
}

}  // namespace xops
