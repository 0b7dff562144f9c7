// Error checks. Every failure is an exception, so the process and its CUDA context survive it.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace xops {

[[noreturn]] inline void fail(const std::string& message) {
  throw std::runtime_error("xops: " + message);
}

inline void check(bool condition, const char* message) {
  if (!condition) fail(message);
}

// For a condition on an op's arguments. The error quotes it.
#define XOPS_REQUIRE(condition) \
  ::xops::check(bool(condition), "the arguments fail `" #condition "`")

// For a size that the caller chose. Python sees a ValueError.
inline void check_limit(int64_t size, int64_t limit, const char* what, const char* limit_text) {
  if (size <= limit) return;
  throw std::length_error(std::string("xops: ") + what + " is " + std::to_string(size) +
                          ", above the limit of " + limit_text);
}

inline void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or PyTorch's next launch would report this error as its own
  throw std::runtime_error(std::string("xops: CUDA error while ") + action + ": " +
                           cudaGetErrorString(status));
}

}  // namespace xops
