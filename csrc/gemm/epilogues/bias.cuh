// A bias for Cols columns of a tile. It is fetched before the products, which hide the latency,
// and waits in two registers for each 64 columns, spread over the lanes.
#pragma once

#include "common/numeric.cuh"
#include "gemm/pipeline.cuh"

namespace xops::gemm {

template <class T, int Cols>
class Bias {
 public:
  __device__ __forceinline__ void fetch(const Matrix& bias, int first_col) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int col = first_col + i / 2 * 64 + 2 * lane_index() + i % 2;
      bits_[i] = col < bias.cols ? *bias.at<uint16_t>(0, col) : 0;
    }
  }

  // Adds it to the accumulator's columns from `First` on.
  template <int First, int Blocks, int Size>
  __device__ __forceinline__ void add_to(float (&values)[Blocks][Size]) const {
#pragma unroll
    for (int g = 0; g < Cols / 8; ++g) {
      const uint32_t own = bits_[g / 8 * 2] | uint32_t{bits_[g / 8 * 2 + 1]} << 16;
      const float2 pair = unpack<T>(__shfl_sync(~0u, own, g % 8 * 4 + lane_index() % 4));
#pragma unroll
      for (int i = 0; i < 4 * Blocks; ++i) {
        values[i / 4][First / 2 + 4 * g + i % 4] += i % 2 ? pair.y : pair.x;
      }
    }
  }

 private:
  static constexpr int kCount = 2 * ceil_div(Cols, 64);
  uint16_t bits_[kCount];
};

}  // namespace xops::gemm
