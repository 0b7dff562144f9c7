// The neighbouring threads of a block that work on one row.
#pragma once

#include <bit>

#include "common/math.h"

namespace xops::rowwise {

class Team {
 public:
  // The least size for so many threads: a power of two up to a warp, and whole warps beyond.
  static int size_for(int threads) {
    return threads <= 32 ? std::bit_ceil(unsigned(threads)) : round_up(threads, 32);
  }

  // With a barrier each, teams do not wait for one another. But an SM then holds few blocks.
  enum Barrier { kBlockBarrier, kOwnBarrier };

  __device__ explicit Team(int size, Barrier barrier = kBlockBarrier)
      : size(size), index(threadIdx.x / size), member(threadIdx.x % size), barrier_(barrier) {}

  // Each member gets the sums over the team, in a fixed order. The whole block must take part.
  __device__ __forceinline__ float2 sum(float2 values) {
    return reduce(values, [](float2 a, float2 b) { return float2{a.x + b.x, a.y + b.y}; });
  }

  __device__ __forceinline__ float sum(float value) { return sum({value, 0}).x; }

  __device__ __forceinline__ float max(float value) {
    return reduce({value, 0}, [](float2 a, float2 b) { return float2{fmaxf(a.x, b.x), 0}; }).x;
  }

  __device__ __forceinline__ int least(int value) {
    const auto join = [](float2 a, float2 b) {
      return __float_as_int(a.x) < __float_as_int(b.x) ? a : b;
    };
    return __float_as_int(reduce({__int_as_float(value), 0}, join).x);
  }

  const int size, index, member;

 private:
  template <class Join>
  __device__ __forceinline__ float2 reduce(float2 v, Join join) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      if (distance >= size) break;
      v = join(v, {__shfl_xor_sync(~0u, v.x, distance), __shfl_xor_sync(~0u, v.y, distance)});
    }
    if (size <= 32) return v;
    // Two buffers take turns, so that one barrier is enough for each reduction.
    __shared__ float2 buffers[2][32];
    float2* warps = buffers[turn_ ^= 1];
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = v;
    if (barrier_ == kOwnBarrier)
      asm volatile("bar.sync %0, %1;" ::"r"(1 + index), "r"(size) : "memory");
    else
      __syncthreads();
    warps += index * (size / 32);
    v = warps[0];
#pragma unroll 4
    for (int w = 1; w < size / 32; ++w) v = join(v, warps[w]);
    return v;
  }

  const Barrier barrier_;
  int turn_ = 0;
};

}  // namespace xops::rowwise
