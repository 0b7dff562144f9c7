// Gated activations in fp32, shared by the GEMM epilogues and the row kernels.
//
// T is the type that the results are rounded to. The 16-bit types use the hardware's approximate
// exponential and reciprocal, whose error of about 2^-22 is far below their rounding step.
#pragma once

#include <type_traits>

#include "common/activation.h"

namespace xops {

template <class T>
__device__ __forceinline__ float exponential(float x) {
  if constexpr (std::is_same_v<T, float>) return expf(x);
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x * 1.4426950408889634f));
  return y;
}

template <class T>
__device__ __forceinline__ float reciprocal(float x) {
  if constexpr (std::is_same_v<T, float>) return 1.0f / x;
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

template <class T>
__device__ __forceinline__ float sigmoid(float x) {
  return reciprocal<T>(1.0f + exponential<T>(-x));
}

// An activation at one point. A forward pass ignores the slope, and the compiler drops it.
struct Activated {
  float value;
  float slope;
};

struct Silu {
  template <class T>
  static __device__ __forceinline__ Activated at(float x) {
    const float s = sigmoid<T>(x);
    const float value = x * s;
    return {value, fmaf(value, 1.0f - s, s)};
  }
};

template <class T, class Act>
__device__ __forceinline__ float gated(float gate, float up) {
  return Act::template at<T>(gate).value * up;
}

struct GatedGrad {
  float dgate;
  float dup;
  float hidden;  // the forward's result, which costs one more product here
};

template <class T, class Act>
__device__ __forceinline__ GatedGrad gated_grad(float dhidden, float gate, float up) {
  const Activated a = Act::template at<T>(gate);
  return {dhidden * up * a.slope, dhidden * a.value, a.value * up};
}

}  // namespace xops
