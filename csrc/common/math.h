// Integer helpers for host and device code.
#pragma once

#ifdef __CUDACC__
#define XOPS_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define XOPS_HOST_DEVICE inline
#endif

namespace xops {

template <class A, class B>
XOPS_HOST_DEVICE constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
XOPS_HOST_DEVICE constexpr auto round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

}  // namespace xops
