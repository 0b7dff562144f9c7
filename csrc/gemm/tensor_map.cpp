#include "gemm/tensor_map.h"

#include <cudaTypedefs.h>

#include "common/check.h"

namespace xops::gemm {
namespace {

// Found at run time, so that the extension loads on machines without a driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                              cudaEnableDefault, nullptr),
             "looking for the driver's TMA support");
  check(function, "the CUDA driver has no TMA support");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

CUtensorMap make_tensor_map(const Matrix& m, int box_rows) {
  static const auto encode = find_encoder();
  check(row_major(m), "TMA cannot address this matrix");
  const int size = size_of(m.dtype);
  const cuuint64_t extents[] = {cuuint64_t(m.cols), cuuint64_t(m.rows)};
  const cuuint64_t pitch = m.rows == 1 ? round_up(m.cols * size, 16) : m.row_stride * size;
  const cuuint32_t box[] = {64, cuuint32_t(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, m.data, extents, &pitch, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("xops: the driver refused a TMA descriptor with error " +
                             std::to_string(status));
  }
  return map;
}

}  // namespace xops::gemm
