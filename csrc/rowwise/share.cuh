// One thread's N elements of a row, and how they move between registers and memory.
#pragma once

#include <algorithm>

#include "common/matrix.h"
#include "common/numeric.cuh"

namespace xops::rowwise {

// The elements of a 16-byte access.
template <class T>
inline constexpr int kWidth = 16 / sizeof(T);

// Elements as they lie in memory. They take half the registers of floats, and a thread can have
// many on their way without waiting for any.
template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector {
  static constexpr int kInWord = 4 / sizeof(T);
  using Bits = std::conditional_t<kInWord == 1, uint32_t, uint16_t>;
  uint32_t words[N / kInWord];

  static __device__ __forceinline__ Vector of(const float (&values)[N]) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < N / kInWord; ++i) {
      if constexpr (kInWord == 1)
        vector.words[i] = __float_as_uint(values[i]);
      else
        vector.words[i] = pack<T>(values[2 * i], values[2 * i + 1]);
    }
    return vector;
  }

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (kInWord == 1)
      return __uint_as_float(words[i]);
    else
      return i % 2 ? unpack<T>(words[i / 2]).y : unpack<T>(words[i / 2]).x;
  }

  // Makes the compiler unpack the elements anew from here on, and not keep them as floats.
  __device__ __forceinline__ void repack() {
#pragma unroll
    for (uint32_t& word : words) asm volatile("" : "+r"(word));
  }
};

// Columns col, col + step, ..., as far as they are below `end`. The others read as zero.
template <int N, class Index = int64_t>
struct Share {
  Index row, col, step, end;
  bool vector;  // all N exist, and are adjacent and aligned

  // The position-th share of a row. An aligned row is whole vectors; in another, neighbouring
  // threads take neighbouring elements, which keeps the scalar accesses coalesced.
  template <bool Aligned>
  static __device__ __forceinline__ Share of_row(Index position, Index width) {
    if (Aligned) return {0, position * N, 1, 0, position * N < width};
    const Index shares = ceil_div(width, N);
    return {0, position, shares, position < shares ? width : 0, false};
  }

  __device__ __forceinline__ bool has(int i) const {
    return vector || (end > 0 && col + i * step < end);
  }

  template <class T>
  __device__ __forceinline__ Vector<T, N> fetch(const T* start, int64_t stride = 1) const {
    using V = Vector<T, N>;
    if (vector) return *reinterpret_cast<const V*>(start + col);
    V raw{};
    const auto* bits = reinterpret_cast<const typename V::Bits*>(start);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const uint32_t element = has(i) ? bits[(col + i * step) * stride] : 0;
      raw.words[i / V::kInWord] |= element << (i % V::kInWord * 16);
    }
    return raw;
  }

  template <class T>
  __device__ __forceinline__ void put(T* start, const Vector<T, N>& raw, int64_t stride = 1) const {
    using V = Vector<T, N>;
    if (vector) {
      *reinterpret_cast<V*>(start + col) = raw;
      return;
    }
    auto* bits = reinterpret_cast<typename V::Bits*>(start);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (has(i))
        bits[(col + i * step) * stride] = raw.words[i / V::kInWord] >> (i % V::kInWord * 16);
    }
  }

  template <class T>
  __device__ __forceinline__ void load(const Matrix& from, float (&values)[N],
                                       int64_t offset = 0) const {
    const Vector<T, N> raw = fetch(from.at<T>(row, 0) + offset, from.col_stride);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = raw[i];
  }

  template <class T>
  __device__ __forceinline__ void store(const Matrix& to, const float (&values)[N]) const {
    put(to.at<T>(row, 0), Vector<T, N>::of(values), to.col_stride);
  }

  // The same for a dtype that is known only at run time.
  __device__ __forceinline__ void load(const Matrix& from, float (&values)[N]) const {
    with_type(from.dtype, [&]<class T>(T) { load<T>(from, values); });
  }

  __device__ __forceinline__ void store(const Matrix& to, const float (&values)[N]) const {
    with_type(to.dtype, [&]<class T>(T) { store<T>(to, values); });
  }
};

// The alignment that a Vector of N such elements needs.
inline int vector_bytes(int n, DType dtype) { return std::min(16, n * size_of(dtype)); }

}  // namespace xops::rowwise
