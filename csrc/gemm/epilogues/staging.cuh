// How an epilogue moves results between registers and global memory. Each warp stages its own 16
// rows through its own shared memory and issues its own TMA, so the warps never wait for one
// another, and TMA clips whatever lies outside the matrix.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "common/numeric.cuh"
#include "gemm/pipeline.cuh"
#include "gemm/tensor_map.h"

namespace xops::gemm {

// Specialised for each argument struct of gemm.h; kernel.cuh lists the members.
template <class Args, class T, class Act, class Config>
class Epilogue;

struct WarpContext {
  int warp;  // among the consumers
  char* staging;
  LoadBarrier& staged;
};

// Where a warp's results begin. Its rows of accumulator block m are row + 64m and the next 15.
struct WarpTile {
  int row, col, split;
};

// 16 rows by Cols columns of 16-bit values, as pairs in the accumulator's order.
template <int Cols>
using Fragment = uint32_t[Cols / 4];

template <class T, int Size>
__device__ __forceinline__ void pack_fragment(const float* values, uint32_t (&fragment)[Size]) {
#pragma unroll
  for (int i = 0; i < Size; ++i) fragment[i] = pack<T>(values[2 * i], values[2 * i + 1]);
}

// 16 rows of RowBytes in shared memory, under TMA's swizzle for that length.
template <int RowBytes>
struct Slot {
  static constexpr int kBytes = 16 * RowBytes;
  static constexpr int kCols = RowBytes / 2;
  char* data;

  static CUtensorMap describe(const Matrix& m) {
    return make_tensor_map(m, 16, RowBytes / size_of(m.dtype));
  }

  __device__ __forceinline__ char* at(int row, int byte) const {
    return data + row * RowBytes + (byte ^ (row * RowBytes / 128 % (RowBytes / 16) * 16));
  }

  // The row of an 8 x 8 matrix that this lane addresses, for the columns 16j to 16j + 15.
  __device__ __forceinline__ cute::uint128_t& matrix_row(int j) const {
    return *reinterpret_cast<cute::uint128_t*>(
        at(lane_index() % 16, 32 * j + lane_index() / 16 * 16));
  }

  __device__ __forceinline__ void write(const Fragment<kCols>& f) const {
#pragma unroll
    for (int j = 0; j < kCols / 16; ++j) {
      cute::SM90_U32x4_STSM_N::copy(f[4 * j], f[4 * j + 1], f[4 * j + 2], f[4 * j + 3],
                                    matrix_row(j));
    }
  }

  __device__ __forceinline__ void read(Fragment<kCols>& f) const {
#pragma unroll
    for (int j = 0; j < kCols / 16; ++j) {
      cute::SM75_U32x4_LDSM_N::copy(matrix_row(j), f[4 * j], f[4 * j + 1], f[4 * j + 2],
                                    f[4 * j + 3]);
    }
  }

  // RowBytes / 4 columns of the accumulator, unrounded.
  __device__ __forceinline__ void write(const float* values) const {
#pragma unroll
    for (int i = 0; i < RowBytes / 16; ++i) {
      char* pair = at(lane_index() / 4 + i % 2 * 8, i / 2 * 32 + lane_index() % 4 * 8);
      *reinterpret_cast<float2*>(pair) = {values[2 * i], values[2 * i + 1]};
    }
  }
};

// A warp's ring of slots on their way to global memory.
template <int RowBytes, int Slots>
class Outbox {
 public:
  using Box = Slot<RowBytes>;
  static constexpr int kBytes = Slots * Box::kBytes;

  __device__ explicit Outbox(char* memory) : memory_(memory) {}

  // With `add`, the values are added to those in memory. No two stores of a launch meet, so the
  // result does not depend on their order.
  template <class Values>
  __device__ __forceinline__ void store(const CUtensorMap& map, int row, int col,
                                        const Values& values, bool add = false) {
    const Box slot{memory_ + next_ * Box::kBytes};
    next_ = next_ + 1 == Slots ? 0 : next_ + 1;
    cute::tma_store_wait<Slots - 1>();  // the slot's last store has read it
    __syncwarp();
    slot.write(values);
    cute::tma_store_fence();
    __syncwarp();
    if (cute::elect_one_sync()) {
      if (add)
        cute::SM90_TMA_REDUCE_ADD_2D::copy(&map, slot.data, col, row);
      else
        cute::SM90_TMA_STORE_2D::copy(&map, slot.data, col, row);
      cute::tma_store_arrive();
    }
  }

 private:
  char* const memory_;
  int next_ = 0;
};

}  // namespace xops::gemm
