// The CUDA driver's functions. They are found at run time, so that the extension loads on machines
// without a driver.
#pragma once

#include <cudaTypedefs.h>

#include "common/check.h"

namespace xops {

template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr),
             "looking for a function of the driver");
  check(function, "the CUDA driver is older than CUDA 12");
  return reinterpret_cast<Function>(function);
}

}  // namespace xops
