#include "common/device.h"

#include <mutex>

#include "common/driver.h"

namespace xops {

const Device& device_properties(int index) {
  static Device devices[kMaxDevices];
  static std::once_flag read[kMaxDevices];
  check(index >= 0 && index < kMaxDevices, "the device index is out of range");
  std::call_once(read[index], [index] {
    const auto attribute = [index](cudaDeviceAttr name) {
      int value;
      check_cuda(cudaDeviceGetAttribute(&value, name, index), "reading the GPU's properties");
      return value;
    };
    const int capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                           attribute(cudaDevAttrComputeCapabilityMinor);
    devices[index] = {index, capability, attribute(cudaDevAttrMultiProcessorCount)};
  });
  return devices[index];
}

const void* current_context(const Device& device) {
  static const auto get = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  if (get(&context) == CUDA_SUCCESS && context) return context;
  check_cuda(cudaSetDevice(device.index), "selecting the GPU");
  get(&context);
  return context;
}

}  // namespace xops
