// TMA descriptors, and which matrices they can describe.
#pragma once

#include <cuda.h>

#include "common/matrix.h"

namespace xops::gemm {

// Whether TMA can walk the matrix row by row.
inline bool row_major(const Matrix& m) {
  constexpr int64_t kMaxStride = int64_t{1} << 38;  // TMA's limit is 2^40 bytes
  return m.rows_aligned(16) &&
         (m.rows == 1 || (m.row_stride >= m.cols && m.row_stride < kMaxStride));
}

// Whether the GEMM can read the matrix where it lies, in one orientation or the other.
inline bool addressable(const Matrix& m) { return row_major(m) || row_major(m.t()); }

// Matrices of one shape that lie `stride` elements apart, and may overlap.
struct Slices {
  int64_t count = 0, stride = 0;
};

// Describes a row-major 16-bit matrix that is loaded in boxes of `box_rows` by 64. A box's rows are
// 128 bytes long, and are swizzled in shared memory over that length. Any slices are a third
// dimension.
CUtensorMap make_tensor_map(const Matrix& m, int box_rows, const Slices& slices = {});

}  // namespace xops::gemm
