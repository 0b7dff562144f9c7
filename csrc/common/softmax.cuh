// The softmax's arithmetic, in fp32. T is the operands' type, as in activation.cuh.
#pragma once

#include "common/activation.cuh"
#include "common/softmax.h"

namespace xops {

// Stands in for a base of minus infinity, from which nothing can be subtracted.
inline constexpr float kLeastBase = -1e30f;

// How far a logit lies below `top`. It is finite, so that a probability of 0 cancels it.
__device__ __forceinline__ float below(float top, float logit) {
  return fminf(top - logit, -kLeastBase);
}

__device__ __forceinline__ float tilted(const Tilt& tilt, float logit) {
  return fmaf(-tilt.slope, below(tilt.top, logit), tilt.offset);
}

template <class T>
class SoftCap {
 public:
  __device__ explicit SoftCap(float cap) : cap_(cap), inverse_(cap ? reciprocal<T>(cap) : 0) {}

  __device__ explicit operator bool() const { return cap_ != 0; }

  __device__ __forceinline__ float operator()(float x) const {
    const float u = x * inverse_, square = u * u;
    if constexpr (std::is_same_v<T, float>) return __fmul_rn(cap_, tanhf(u));
    // The series takes over where the exponential's form would cancel.
    const float near = fmaf(x * square, fmaf(square, 2.0f / 15, -1.0f / 3), x);
    const float far = fmaf(reciprocal<T>(1.0f + exponential<T>(2 * u)), -2 * cap_, cap_);
    return square < 1.0f / 64 ? near : far;
  }

  // The derivative, from the capped value.
  __device__ __forceinline__ float slope(float capped) const {
    const float tanh = capped * inverse_;
    return fmaf(tanh, -tanh, 1.0f);
  }

 private:
  float cap_, inverse_;
};

}  // namespace xops
