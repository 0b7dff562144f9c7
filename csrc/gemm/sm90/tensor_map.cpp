#include "gemm/sm90/tensor_map.h"

#include "common/driver.h"

namespace xops::gemm {

CUtensorMap make_tensor_map(const Matrix& m, int box_rows, const Slices& slices) {
  static const auto encode =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  check(row_major(m), "TMA cannot address this matrix");
  const int size = size_of(m.dtype);
  const cuuint64_t extents[] = {cuuint64_t(m.cols), cuuint64_t(m.rows), cuuint64_t(slices.count)};
  const cuuint64_t pitch = m.rows == 1 ? round_up(m.cols * size, 16) : m.row_stride * size;
  const cuuint64_t strides[] = {pitch, slices.count > 1 ? slices.stride * size : pitch};
  const cuuint32_t box[] = {64, cuuint32_t(box_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, slices.count ? 3 : 2, m.data, extents, strides,
             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("xops: the driver refused a TMA descriptor with error " +
                             std::to_string(status));
  }
  return map;
}

}  // namespace xops::gemm
