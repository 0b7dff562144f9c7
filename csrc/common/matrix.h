// The view of device memory that every launcher takes.
#pragma once

#include <cstdint>

#include "common/math.h"

namespace xops {

enum class DType { kBFloat16, kFloat16, kFloat32 };
inline constexpr int kDTypeCount = 3;

// Code that depends on the dtype has a switch without a default, so a new one fails to compile.
XOPS_HOST_DEVICE constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
    case DType::kFloat16:
      return 2;
    case DType::kFloat32:
      return 4;
  }
  __builtin_unreachable();
}

inline const char* name_of(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return "bfloat16";
    case DType::kFloat16:
      return "float16";
    case DType::kFloat32:
      return "float32";
  }
  __builtin_unreachable();
}

// The row stride of the matrices that xops lays out itself: rows begin on 128-byte lines.
inline int64_t padded(int64_t cols) { return round_up(cols, 64); }

// A strided matrix that owns nothing. Strides count elements, and a vector is one row. The default
// value stands for an absent operand and is false.
struct Matrix {
  void* data = nullptr;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 1;
  DType dtype = DType::kFloat32;

  XOPS_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  template <class T>
  XOPS_HOST_DEVICE T* at(int64_t row, int64_t col) const {
    return static_cast<T*>(data) + row * row_stride + col * col_stride;
  }

  Matrix t() const { return {data, cols, rows, col_stride, row_stride, dtype}; }

  Matrix slice_rows(int64_t first, int64_t count) const {
    if (!data) return {};
    void* start = static_cast<char*>(data) + first * row_stride * size_of(dtype);
    return {start, count, cols, row_stride, col_stride, dtype};
  }

  Matrix slice_cols(int64_t first, int64_t count) const {
    return data ? t().slice_rows(first, count).t() : Matrix{};
  }

  // Whether the rows follow one another without gaps.
  bool dense() const { return (cols == 1 || col_stride == 1) && (rows == 1 || row_stride == cols); }

  // Whether every row is contiguous and starts on a multiple of `bytes`.
  bool rows_aligned(int bytes) const {
    return reinterpret_cast<uintptr_t>(data) % bytes == 0 && (cols == 1 || col_stride == 1) &&
           (rows == 1 || row_stride * size_of(dtype) % bytes == 0);
  }
};

}  // namespace xops
