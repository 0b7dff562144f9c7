// What every op does with its arguments before a kernel sees them.
//
// These checks keep the kernels inside their memory. When one fails, the Python side runs its own,
// which say what was expected; so a correct call pays for these alone.
#pragma once

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <array>

#include "common/activation.h"
#include "common/check.h"
#include "ops/call.h"

namespace xops {

// `tensor` has these sizes, the CUDA device of `first`, and this type if one is given.
inline void require_beside(const char* name, const Tensor& first, const Tensor& tensor,
                           SizesView sizes, std::optional<TypeCode> type = {}) {
  const auto unless = [&](bool fits, const char* what) {
    if (!fits)
      fail(std::string(name) + " has a " + what + " that does not fit the other arguments");
  };
  unless(
      first.is_cuda() && tensor.is_cuda() && tensor.get_device_index() == first.get_device_index(),
      "device");
  unless(std::ranges::equal(tensor.sizes(), sizes), "shape");
  unless(!type || type_code(tensor) == type, "dtype");
}

// It also has the dtype of `first`.
inline void require_like(const char* name, const Tensor& first, const Tensor& tensor,
                         SizesView sizes) {
  require_beside(name, first, tensor, sizes, type_code(first));
}

inline void require_like(const char* name, const Tensor& first, const OptionalTensor& tensor,
                         SizesView sizes) {
  if (tensor) require_like(name, first, *tensor, sizes);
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
