#include "common/device.h"

#include <mutex>

#include "common/check.h"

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

}  // namespace xops
