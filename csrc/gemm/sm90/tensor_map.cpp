#include "gemm/sm90/tensor_map.h"

#include <array>
#include <utility>
#include <vector>

#include "common/driver.h"

namespace xops::gemm {
namespace {

CUtensorMap encode_map(const Matrix& m, int box_rows, const Slices& slices) {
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

}  // namespace

// A training step has the same matrices as the one before it, so each thread remembers recent maps.
CUtensorMap make_tensor_map(const Matrix& m, int box_rows, const Slices& slices) {
  constexpr int kIndexBits = 8;
  using Key = std::array<int64_t, 8>;
  thread_local std::vector<std::pair<Key, CUtensorMap>> recent(1 << kIndexBits);
  const Key key{int64_t(m.data), m.rows,   m.cols,       m.row_stride,
                m.col_stride,    box_rows, slices.count, slices.stride};
  auto& entry = recent[uint64_t(key[0] + box_rows) * 0x9e3779b97f4a7c15 >> (64 - kIndexBits)];
  if (entry.first != key) entry = {key, encode_map(m, box_rows, slices)};
  return entry.second;
}

}  // namespace xops::gemm
