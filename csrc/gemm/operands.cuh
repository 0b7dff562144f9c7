// Where operand tiles come from: their descriptors on the host, their TMA loads on the device.
#pragma once

#include <algorithm>

#include "gemm/gemm.h"
#include "gemm/pipeline.cuh"
#include "gemm/tensor_map.h"

namespace xops::gemm {

// A or B, in tiles of `Rows` rows that are stacked from equal parts of `Sources` matrices. Each of
// the `Terms` products that share one K loop has matrices of its own.
//
// A tile that is contiguous along K is one TMA box for each source. A transposed one is a box for
// each panel of 64 rows. When the two blocks of a cluster have the tile in common, each loads half
// of it for both: half of the rows, or half of each panel's K.
template <int Rows, int Terms, int Sources>
struct Operand {
  static constexpr int kSourceRows = Rows / Sources;

  CUtensorMap maps[Terms][Sources];
  int bounds[Terms + 1];  // the K blocks at which the terms begin and end
  int last_origin;        // no tile begins after this row
  int bytes;              // that land in each stage
  bool transposed, common;

  // TMA is slow to fill rows that do not exist. So the last tile moves back to end with the matrix,
  // and a matrix shorter than a tile gets a box of its own height, which leaves stale rows below.
  // Rows may move by multiples of `granule` only.
  void set(int term, const Matrix (&sources)[Sources], bool is_common, int granule) {
    const int rows = sources[0].rows;
    if (term == 0) {
      bounds[0] = 0;
      transposed = !row_major(sources[0]);
      common = is_common;
      last_origin = round_up(std::max(0, rows - kSourceRows), transposed ? 8 : granule);
    }
    bounds[term + 1] = bounds[term] + ceil_div(sources[0].cols, kTileK);
    const bool trimmed = !transposed && !common && rows < kSourceRows;
    const int box_rows = trimmed ? rows : common ? Rows / 2 : kSourceRows;
    bytes = (trimmed ? Sources * rows : Rows) * kRowBytes;
    for (int s = 0; s < Sources; ++s) {
      maps[term][s] = transposed ? make_tensor_map(sources[s].t(), common ? kTileK / 2 : kTileK)
                                 : make_tensor_map(sources[s], box_rows);
    }
  }

  __device__ __forceinline__ int origin(int tile) const {
    return min(tile * kSourceRows, last_origin);
  }

  // Calls visit(k_blocks, boxes) for each term's part of a tile's K range. boxes(k, copy) in turn
  // calls copy(multicast, map, offset in the stage, inner, outer) for each box of the k-th block.
  // One thread issues them all, so everything that can be is decided outside that loop.
  template <class Visit>
  __device__ __forceinline__ void walk(int tile, int k_begin, int k_end, Visit&& visit) const {
#pragma unroll 1
    for (int term = 0; k_begin < k_end; ++term) {
      const int end = Terms > 1 ? min(k_end, bounds[term + 1]) : k_end;
      if (end <= k_begin) continue;
      const int k = (k_begin - (Terms > 1 ? bounds[term] : 0)) * kTileK, row = origin(tile);
      const auto with = [&](auto is_transposed, auto is_common) {
        visit(end - k_begin, [&](int block, auto&& copy) {
          boxes<is_transposed, is_common>(maps[Terms > 1 ? term : 0], row, k + block * kTileK,
                                          copy);
        });
      };
      constexpr std::true_type kYes;
      constexpr std::false_type kNo;
      if (transposed)
        common ? with(kYes, kYes) : with(kYes, kNo);
      else
        common ? with(kNo, kYes) : with(kNo, kNo);
      k_begin = end;
    }
  }

 private:
  template <bool Transposed, bool Common, class Copy>
  static __device__ __forceinline__ void boxes(const CUtensorMap* sources, int row, int k,
                                               Copy&& copy) {
    const int half = Common ? blockIdx.x % 2 : 0;
    if constexpr (Transposed) {
#pragma unroll
      for (int r = 0; r < Rows; r += 64) {
        copy(Common, sources + r / kSourceRows, r * kRowBytes + half * (kPanelBytes / 2),
             row + r % kSourceRows, k + half * (kTileK / 2));
      }
    } else if constexpr (Common) {
      const int r = half * (Rows / 2);
      copy(true, sources + (Sources > 1 ? half : 0), r * kRowBytes, k, row + (Sources > 1 ? 0 : r));
    } else {
#pragma unroll
      for (int s = 0; s < Sources; ++s)
        copy(false, sources + s, s * kSourceRows * kRowBytes, k, row);
    }
  }
};

// With two `Weights`, each B tile is half from one matrix and half from another, so that both
// results of a column land in one thread.
template <class Config, int Terms, int Weights>
struct Operands {
  static constexpr int kCols = Config::kN / Weights;  // a tile's columns in each weight

  Operand<Config::kM, Terms, 1> a;
  Operand<Config::kN, Terms, Weights> b;

  void set(int term, const Matrix& a_matrix, const Matrix (&weights)[Weights], const Grid& grid) {
    // B's rows are the result's columns, which are stored in chunks of eight.
    a.set(term, {a_matrix}, grid.shared == Shared::kA, 1);
    b.set(term, weights, grid.shared == Shared::kB, 8);
  }
};

}  // namespace xops::gemm
