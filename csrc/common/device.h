// What a launcher has to know about the GPU that it launches on.
#pragma once

#include <cuda_runtime_api.h>

namespace xops {

inline constexpr int kMaxDevices = 128;  // PyTorch's device index is a signed byte

struct Device {
  int index;
  int capability;  // 90 for sm_90
  int sm_count;
};

// Reads the properties once and starts no CUDA context.
const Device& device_properties(int index);

// The calling thread's CUDA context, which may be one that the caller has set, such as a green
// context. A thread that has none, such as autograd's at first, gets the device's primary context.
const void* current_context(const Device& device);

// A stream of the current device.
struct Stream {
  Device device;
  const void* context;
  cudaStream_t handle;
};

}  // namespace xops
