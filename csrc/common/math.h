// Integer helpers for host and device code.
#pragma once

#include <cstdint>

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

// Divides numbers below 2^31 with one multiplication. A GPU has no instruction for division.
class Divisor {
 public:
  Divisor() = default;
  XOPS_HOST_DEVICE explicit Divisor(uint32_t value)
      : value_(value),
        shift_(31 + bit_width(value - 1)),
        factor_(ceil_div(uint64_t{1} << shift_, value)) {}

  // Returns the quotient and leaves the remainder in `number`.
  XOPS_HOST_DEVICE uint32_t take(uint32_t& number) const {
    const uint32_t quotient = uint64_t{number} * factor_ >> shift_;
    number -= quotient * value_;
    return quotient;
  }

 private:
  static XOPS_HOST_DEVICE uint32_t bit_width(uint32_t value) {
    return value ? 32 - __builtin_clz(value) : 0;
  }

  uint32_t value_, shift_, factor_;
};

}  // namespace xops
