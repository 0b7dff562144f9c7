// Kernel launches. From sm_90 on, a kernel may start while the one before it is still draining
// (programmatic dependent launch), so every kernel calls await_previous_kernel() before it touches
// global memory.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <climits>
#include <cstdint>

#include "common/check.h"
#include "common/device.h"

namespace xops {

struct LaunchShape {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
};

template <class Params>
void launch(void (*kernel)(Params), const Params& params, LaunchShape shape, const Stream& stream) {
  check(shape.blocks <= INT_MAX, "the tensor needs more blocks than one launch can have");
  cudaLaunchAttribute attributes[2];
  unsigned count = 0;
  if (stream.device.capability >= 90) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{
      dim3(shape.blocks), dim3(shape.threads), static_cast<size_t>(shape.shared_bytes),
      stream.handle,      attributes,          count};
  void* arguments[] = {const_cast<Params*>(&params)};
  check_cuda(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments),
             "launching a kernel");
}

// Lets the kernel have up to `bytes`, which must be the same in every call.
template <auto Kernel>
void reserve_shared_memory(int bytes, const Stream& stream) {
  static std::atomic<const void*> reserved_in[kMaxDevices];
  if (reserved_in[stream.device.index] == stream.context) return;
  check_cuda(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
             "reserving shared memory");
  reserved_in[stream.device.index] = stream.context;
}

// Returns once all earlier work on the stream is complete and visible, and lets the next kernel
// begin its own set-up.
__device__ __forceinline__ void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace xops
