// How the threads of a row kernel divide matrices of one shape among them, N elements each.
#pragma once

#include <initializer_list>

#include "rowwise/share.cuh"

namespace xops::rowwise {

inline constexpr int kThreads = 256;

// Where every matrix has aligned rows, a thread takes N adjacent elements as one vector.
template <int N>
struct Division {
  int64_t rows, cols, shares_per_row;
  bool aligned;

  enum Rows { kJoinRows, kKeepRows };

  Division() = default;

  // Absent matrices are skipped; the first must be present. Dense matrices count as one long row,
  // so that an odd width does not cost them their vectors.
  explicit Division(std::initializer_list<Matrix*> matrices, Rows choice = kJoinRows) {
    bool dense = choice == kJoinRows;
    for (const Matrix* m : matrices) dense &= !*m || m->dense();
    aligned = true;
    for (Matrix* m : matrices) {
      if (!*m) continue;
      if (dense) *m = {m->data, 1, m->rows * m->cols, 0, 1, m->dtype};
      aligned &= m->rows_aligned(vector_bytes(N, m->dtype));
    }
    rows = (*matrices.begin())->rows;
    cols = (*matrices.begin())->cols;
    shares_per_row = ceil_div(cols, N);
  }

  XOPS_HOST_DEVICE int64_t shares() const { return rows * shares_per_row; }

  __device__ __forceinline__ Share<N> share(int64_t index) const {
    const int64_t row = rows == 1 ? 0 : index / shares_per_row;
    const int64_t position = index - row * shares_per_row;
    if (!aligned) return {row, position, shares_per_row, cols, false};
    return {row, position * N, 1, cols, (position + 1) * N <= cols};
  }
};

__device__ __forceinline__ int64_t thread_index(int64_t first_block = 0) {
  return (blockIdx.x - first_block) * kThreads + threadIdx.x;
}

}  // namespace xops::rowwise
