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

// A stream of the current device.
struct Stream {
  Device device;
  cudaStream_t handle;
};

}  // namespace xops
