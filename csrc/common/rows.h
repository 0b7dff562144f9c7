// The rows of a tensor whose leading dimensions need up to three strides, such as attention heads
// that are a slice of a wider projection.
#pragma once

#include <algorithm>
#include <climits>

#include "common/matrix.h"

namespace xops {

inline constexpr int64_t kMaxRowExtent = INT_MAX / 2;  // of the rows' count, and of their width

struct Rows {
  void* data = nullptr;
  int64_t strides[3] = {};  // innermost first
  int64_t col_stride = 1;
  DType dtype = DType::kFloat32;

  XOPS_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  template <class T>
  XOPS_HOST_DEVICE T* at(uint32_t inner, uint32_t middle, uint32_t outer) const {
    return static_cast<T*>(data) + inner * strides[0] + middle * strides[1] + outer * strides[2];
  }

  // Whether every row is contiguous and starts on a multiple of `bytes`.
  bool aligned(int bytes) const {
    const auto keeps = [&](int64_t stride) { return stride * size_of(dtype) % bytes == 0; };
    return reinterpret_cast<uintptr_t>(data) % bytes == 0 && col_stride == 1 &&
           std::ranges::all_of(strides, keeps);
  }
};

// Rows that go by one number.
struct NumberedRows : Rows {
  Divisor sizes[2] = {Divisor(1), Divisor(1)};  // of the inner and the middle dimension
  bool flat = true;                             // the inner one is all there is

  template <class T>
  XOPS_HOST_DEVICE T* row(uint32_t inner) const {
    if (flat) return static_cast<T*>(data) + inner * strides[0];
    uint32_t middle = sizes[0].take(inner);
    const uint32_t outer = sizes[1].take(middle);
    return at<T>(inner, middle, outer);
  }
};

}  // namespace xops
