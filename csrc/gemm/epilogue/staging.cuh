// How an epilogue moves values between the accumulator's layout and global memory. Each warp
// rearranges its own 16 rows into whole lines through its own shared memory, so the warps never
// wait for one another.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "common/check.h"
#include "common/numeric.cuh"
#include "gemm/sm90/pipeline.cuh"

namespace xops::gemm {

// Where a warp's results lie. Its rows of accumulator block m are row + 64m and the next 15.
struct WarpTile {
  int row, col;
  // A tile at the edge overlaps the one before it, and owns only what lies from here on.
  int first_row, first_col;
  int split;
  int group = 0, end_row = INT_MAX;  // of a product whose groups divide M

  __device__ __forceinline__ WarpTile moved(int blocks, int cols) const {
    return {row + 64 * blocks, col + cols, first_row, first_col, split, group, end_row};
  }
};

// 16 rows by Cols columns of 16-bit values, as pairs in the accumulator's order.
template <int Cols>
using Fragment = uint32_t[Cols / 4];

template <class T, int Size>
__device__ __forceinline__ void pack_fragment(const float* values, uint32_t (&fragment)[Size]) {
#pragma unroll
  for (int i = 0; i < Size; ++i) fragment[i] = pack<T>(values[2 * i], values[2 * i + 1]);
}

// Calls f with `index`, which is below Count, as a constant. Registers cannot be indexed, so this
// is how a loop that is not unrolled reaches its part of the accumulator.
template <int Count, int First = 0, class F>
__device__ __forceinline__ void with_constant(int index, F&& f) {
  if constexpr (First + 1 < Count) {
    if (index != First) return with_constant<Count, First + 1>(index, f);
  }
  f(std::integral_constant<int, First>{});
}

// A matrix with contiguous rows, as an epilogue addresses it.
struct GlobalMatrix {
  char* data;
  uint32_t pitch;  // bytes; 32 bits make an address one instruction
  int rows;        // 0 for an absent matrix
  int cols;

  static GlobalMatrix of(const Matrix& m) {
    const int64_t pitch = m.rows > 1 ? m.row_stride * size_of(m.dtype) : 0;
    check((m.cols == 1 || m.col_stride == 1) && pitch <= UINT32_MAX,
          "a GEMM's result must have contiguous rows that lie less than 4 GiB apart");
    return {static_cast<char*>(m.data), uint32_t(pitch), int(m.rows), int(m.cols)};
  }

  // For a matrix whose rows are aligned, and padded as far as a whole 16-byte chunk.
  static GlobalMatrix of_padded(const Matrix& m) {
    check(m.rows_aligned(16), "a GEMM's hidden matrices must have aligned rows");
    return of(m);
  }

  __device__ explicit operator bool() const { return rows != 0; }

  __device__ __forceinline__ char* at(uint32_t row, uint32_t byte) const {
    char* place = data + byte + uint64_t{row} * pitch;
    __builtin_assume(__isGlobal(place));
    return place;
  }
};

template <class Element>
__device__ __forceinline__ void add_chunk(char* place, const uint4& c) {
  if constexpr (std::is_same_v<Element, float>) {
    atomicAdd(reinterpret_cast<float4*>(place), reinterpret_cast<const float4&>(c));
  } else if constexpr (std::is_same_v<Element, bf16>) {
    asm volatile("red.global.add.noftz.v4.bf16x2 [%0], {%1, %2, %3, %4};" ::"l"(place), "r"(c.x),
                 "r"(c.y), "r"(c.z), "r"(c.w));
  } else {
    asm volatile("red.global.add.noftz.v4.f16x2 [%0], {%1, %2, %3, %4};" ::"l"(place), "r"(c.x),
                 "r"(c.y), "r"(c.z), "r"(c.w));
  }
}

// 16 rows of RowBytes in shared memory. Their 16-byte chunks are swizzled, which frees the accesses
// by rows and by 8 x 8 matrices alike of bank conflicts.
template <int RowBytes>
class Slot {
  static constexpr int kChunks = RowBytes / 16;     // in a row
  static constexpr int kRowsAtOnce = 32 / kChunks;  // for a warp that moves a chunk in each lane

 public:
  static constexpr int kBytes = 16 * RowBytes;
  static constexpr int kCols = RowBytes / 2;

  // The slot's values in registers, in memory's order: lane l has chunk l % kChunks, of row
  // l / kChunks and every kRowsAtOnce-th after it.
  struct Lines {
    uint4 chunks[16 / kRowsAtOnce];
  };

  // The shuffle pins the lane's index to a register from here on. The compiler would otherwise read
  // it anew, slowly, at each use, or hold every address that follows from it through the K loop.
  __device__ explicit Slot(char* data)
      : data_(data), lane_(__shfl_sync(~0u, lane_index(), lane_index()) % 32u) {}

  // The slot that lies `count` slots further on.
  __device__ __forceinline__ Slot operator+(int count) const {
    Slot other = *this;
    other.data_ += count * kBytes;
    return other;
  }

  // Starts a copy from a 16-bit matrix. Chunks that the tile does not own stay as they are.
  __device__ __forceinline__ void request(const GlobalMatrix& from, const WarpTile& tile) const {
    for_each_own_chunk<2>(from, tile, [&](int i, const char* place) {
      const uint32_t to = cute::cast_smem_ptr_to_uint(chunk(i));
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(place) : "memory");
    });
  }

  // The same, and waits for it.
  __device__ __forceinline__ void load(const GlobalMatrix& from, const WarpTile& tile) const {
    __syncwarp();
    request(from, tile);
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
  }

  // The j-th 16 columns.
  __device__ __forceinline__ void read(int j, Fragment<16>& f) const {
    cute::SM75_U32x4_LDSM_N::copy(matrix_row(j), f[0], f[1], f[2], f[3]);
  }

  __device__ __forceinline__ void write(int j, const uint32_t* f) const {
    cute::SM90_U32x4_STSM_N::copy(f[0], f[1], f[2], f[3], matrix_row(j));
  }

  __device__ __forceinline__ void write(const Fragment<kCols>& f) const {
    __syncwarp();
#pragma unroll
    for (int j = 0; j < kCols / 16; ++j) write(j, f + 4 * j);
  }

  // RowBytes / 4 columns of the accumulator, unrounded.
  __device__ __forceinline__ void write(const float* values) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < RowBytes / 16; ++i) {
      char* pair = at(lane_ / 4 + i % 2 * 8, i / 2 * 32 + lane_ % 4 * 8);
      *reinterpret_cast<float2*>(pair) = {values[2 * i], values[2 * i + 1]};
    }
  }

  // The way through shared memory is slow while WGMMA is reading it, but the slot is free again at
  // once. So an epilogue converts several fragments before it puts the first, and waits only once.
  template <class Values>
  __device__ __forceinline__ Lines to_lines(const Values& values) const {
    write(values);
    return lines();
  }

  __device__ __forceinline__ Lines lines() const {
    __syncwarp();
    Lines lines;
#pragma unroll
    for (int i = 0; i < 16 / kRowsAtOnce; ++i) {
      uint4& c = lines.chunks[i];
      asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(c.x), "=r"(c.y), "=r"(c.z), "=r"(c.w)
                   : "r"(cute::cast_smem_ptr_to_uint(chunk(i)))
                   : "memory");
    }
    return lines;
  }

  // With `add`, the elements are added to those in memory. No two threads of a launch own one
  // element, so that sum has a fixed order.
  template <class Element = bf16>
  __device__ __forceinline__ void put(const GlobalMatrix& to, const WarpTile& tile,
                                      const Lines& lines, bool add = false) const {
    for_each_own_chunk<sizeof(Element)>(to, tile, [&](int i, char* place) {
      const uint4& c = lines.chunks[i];
      if (add)
        add_chunk<Element>(place, c);
      else
        *reinterpret_cast<uint4*>(place) = c;
    });
  }

  // Calls visit(i, address) for each of this lane's chunks that begins in the tile's own part of
  // the matrix.
  template <int Size, class Visit>
  __device__ __forceinline__ void for_each_own_chunk(const GlobalMatrix& matrix,
                                                     const WarpTile& tile, Visit&& visit) const {
    const int row = tile.row + lane_ / kChunks, col = tile.col + lane_ % kChunks * (16 / Size);
    const bool own_cols = col >= tile.first_col && col < matrix.cols;
    const uint32_t own_rows =
        own_cols ? max(0, min(matrix.rows, tile.end_row) - tile.first_row) : 0;
    char* first = matrix.at(row, col * Size);
#pragma unroll
    for (uint32_t r = 0; r < 16; r += kRowsAtOnce) {
      if (row - tile.first_row + r < own_rows)
        visit(r / kRowsAtOnce, first + uint64_t{r} * matrix.pitch);
    }
  }

  // Calls visit(row, column, value) for the fp32 values that were written, a row at a time.
  template <class Visit>
  __device__ __forceinline__ void for_each_float(Visit&& visit) const {
    static_assert(RowBytes == 32 * sizeof(float));
    __syncwarp();
#pragma unroll 1
    for (int row = 0; row < 16; row += 4) {
      float values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values[i] = *reinterpret_cast<const float*>(at(row + i, 4 * lane_));
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(row + i, lane_, values[i]);
    }
  }

 private:
  __device__ __forceinline__ char* at(uint32_t row, uint32_t byte) const {
    return data_ + row * RowBytes + (byte ^ (row * RowBytes / 128 % kChunks * 16));
  }

  // This lane's i-th chunk of the Lines. The swizzle repeats every eight rows.
  __device__ __forceinline__ char* chunk(int i) const {
    const int row = i * kRowsAtOnce;
    return at(lane_ / kChunks + row % 8, lane_ % kChunks * 16) + row / 8 * 8 * RowBytes;
  }

  // The row of an 8 x 8 matrix that this lane addresses, for the j-th 16 columns.
  __device__ __forceinline__ cute::uint128_t& matrix_row(int j) const {
    return *reinterpret_cast<cute::uint128_t*>(at(lane_ % 16, 32 * j + lane_ / 16 * 16));
  }

  char* data_;
  uint32_t lane_;
};

}  // namespace xops::gemm
