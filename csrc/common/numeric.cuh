// The element types, and conversions between them and fp32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "common/matrix.h"

namespace xops {

using bf16 = __nv_bfloat16;
using fp16 = __half;

template <class T>
inline constexpr DType kDTypeOf = T::has_no_dtype;
template <>
inline constexpr DType kDTypeOf<bf16> = DType::kBFloat16;
template <>
inline constexpr DType kDTypeOf<fp16> = DType::kFloat16;

// Calls f with a value of the type that `dtype` names.
#pragma nv_exec_check_disable
template <class F>
XOPS_HOST_DEVICE void with_type(DType dtype, F&& f) {
  switch (dtype) {
    case DType::kBFloat16:
      return f(bf16{});
    case DType::kFloat16:
      return f(fp16{});
    case DType::kFloat32:
      return f(float{});
  }
}

template <class T>
__device__ __forceinline__ float to_float(T value) {
  if constexpr (std::is_same_v<T, bf16>)
    return __bfloat162float(value);
  else if constexpr (std::is_same_v<T, fp16>)
    return __half2float(value);
  else
    return value;
}

template <class T>
__device__ __forceinline__ T from_float(float value) {
  if constexpr (std::is_same_v<T, bf16>)
    return __float2bfloat16_rn(value);
  else if constexpr (std::is_same_v<T, fp16>)
    return __float2half_rn(value);
  else
    return value;
}

// Rounds two values to the 16-bit type T, `low` into the low half of the result.
template <class T>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Needs sm_90.
template <class T>
__device__ __forceinline__ uint32_t add_pairs(uint32_t a, uint32_t b) {
  uint32_t sum;
  if constexpr (std::is_same_v<T, bf16>) {
    asm("add.rn.bf16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
  } else {
    asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
  }
  return sum;
}

template <class T>
__device__ __forceinline__ float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<T, bf16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  } else {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  }
}

}  // namespace xops
