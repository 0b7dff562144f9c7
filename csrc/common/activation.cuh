// Gated activations in fp32, shared by the GEMM epilogues and the row kernels.
//
// T is the type that the results are rounded to. The 16-bit types use the hardware's approximate
// exponential and reciprocal, whose error of about 2^-22 is far below their rounding step.
#pragma once

#include <type_traits>

#include "common/activation.h"

namespace xops {

inline constexpr float kLog2e = 1.4426950408889634f;

__device__ __forceinline__ float power_of_two(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

template <class T>
__device__ __forceinline__ float exponential(float x) {
  return std::is_same_v<T, float> ? expf(x) : power_of_two(x * kLog2e);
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

// x times the normal distribution function.
struct Gelu {
  template <class T>
  static __device__ __forceinline__ Activated at(float x) {
    const float bell = exponential<T>(-0.5f * x * x);
    float cdf;
    if constexpr (std::is_same_v<T, float>) {
      cdf = 0.5f * erfcf(-0.70710678f * x);
    } else {
      // Abramowitz and Stegun's 26.2.17, good to 7.5e-8. It shares the slope's exponential.
      const float t = reciprocal<T>(fmaf(fabsf(x), 0.2316419f, 1.0f));
      float series = 1.330274429f * kPeak;
      series = fmaf(series, t, -1.821255978f * kPeak);
      series = fmaf(series, t, 1.781477937f * kPeak);
      series = fmaf(series, t, -0.356563782f * kPeak);
      series = fmaf(series, t, 0.319381530f * kPeak);
      const float tail = series * t * bell;
      cdf = x < 0 ? tail : 1.0f - tail;
    }
    return {x * cdf, fmaf(x * kPeak, bell, cdf)};
  }

  static constexpr float kPeak = 0.3989422804f;  // of the normal density
};

// x (1 + tanh(u)) / 2, which is x sigmoid(2u), for u = sqrt(2 / pi) (x + 0.044715 x^3).
struct GeluTanh {
  template <class T>
  static __device__ __forceinline__ Activated at(float x) {
    constexpr float kLinear = 1.5957691216f, kCubic = 0.044715f * kLinear;
    // From |2u|, so that s (1 - s) comes out without cancellation; the slope magnifies it by x^3.
    const float e = exponential<T>(-fabsf(x) * fmaf(x * x, kCubic, kLinear));
    const float above = reciprocal<T>(1.0f + e), below = e * above;
    const float s = x < 0 ? below : above;
    return {x * s, fmaf(x * above * below, fmaf(x * x, 3 * kCubic, kLinear), s)};
  }
};

// The activations that one GEMM kernel has. with() calls f with the one that a launch names.
template <class Act>
struct Only {
  template <class F>
  static __device__ __forceinline__ void with(Activation, F&& f) {
    f(Act{});
  }
};

struct EitherGelu {
  template <class F>
  static __device__ __forceinline__ void with(Activation activation, F&& f) {
    activation == Activation::kGeluTanh ? f(GeluTanh{}) : f(Gelu{});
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
