// How the threads of a row kernel divide matrices of one shape among them, N elements each.
#pragma once

#include <initializer_list>

#include "common/matrix.h"
#include "common/numeric.cuh"

namespace xops::rowwise {

inline constexpr int kThreads = 256;

// One thread's N elements of a row: columns col, col + step, ..., as far as they are below `end`.
template <int N>
struct Share {
  int64_t row, col, step, end;
  bool vector;  // all N exist, and are adjacent and aligned

  template <class T>
  struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector {
    T values[N];
  };

  template <class T>
  __device__ __forceinline__ void load(const Matrix& from, float (&values)[N],
                                       int64_t offset = 0) const {
    const T* first = from.at<T>(row, col) + offset;
    Vector<T> raw{};
    if (vector) {
      raw = *reinterpret_cast<const Vector<T>*>(first);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (col + i * step < end) raw.values[i] = first[i * step * from.col_stride];
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = to_float(raw.values[i]);
  }

  template <class T>
  __device__ __forceinline__ void store(const Matrix& to, const float (&values)[N]) const {
    T* first = to.at<T>(row, col);
    Vector<T> raw;
#pragma unroll
    for (int i = 0; i < N; ++i) raw.values[i] = from_float<T>(values[i]);
    if (vector) {
      *reinterpret_cast<Vector<T>*>(first) = raw;
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (col + i * step < end) first[i * step * to.col_stride] = raw.values[i];
      }
    }
  }
};

// Where every matrix has aligned rows, a thread takes N adjacent elements as one vector. Otherwise
// neighbouring threads take neighbouring elements, which keeps the scalar accesses coalesced.
template <int N>
struct Division {
  int64_t rows, cols, shares_per_row;
  bool aligned;

  Division() = default;

  // Absent matrices are skipped; the first must be present. Dense matrices count as one long row,
  // so that an odd width does not cost them their vectors.
  explicit Division(std::initializer_list<Matrix*> matrices) {
    bool dense = true;
    for (const Matrix* m : matrices) dense &= !*m || m->dense();
    aligned = true;
    for (Matrix* m : matrices) {
      if (!*m) continue;
      if (dense) *m = {m->data, 1, m->rows * m->cols, 0, 1, m->dtype};
      aligned &= m->rows_aligned(N * size_of(m->dtype) < 16 ? N * size_of(m->dtype) : 16);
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
