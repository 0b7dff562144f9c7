// Error checks. Every failure is an exception, so the process and its CUDA context survive it.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace xops {

inline void check(bool condition, const char* message) {
  if (!condition) throw std::runtime_error(std::string("xops: ") + message);
}

inline void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or PyTorch's next launch would report this error as its own
  throw std::runtime_error(std::string("xops: CUDA error while ") + action + ": " +
                           cudaGetErrorString(status));
}

}  // namespace xops
