// Where operand tiles come from: their descriptors on the host, their TMA loads on the device.
#pragma once

#include <algorithm>
#include <variant>

#include "common/check.h"
#include "gemm/problem.h"
#include "gemm/sm90/grouped_schedule.h"
#include "gemm/sm90/pipeline.cuh"
#include "gemm/sm90/tensor_map.h"

namespace xops::gemm {

// What a problem's operands are set up with. The problems of a launch share one list of
// descriptors, which keeps the kernel's parameters short.
struct Setup {
  std::span<CUtensorMap> maps;
  int used = 0;
  const Grid* grid;
  Grouping grouping;

  void add(const CUtensorMap& map) {
    check(used < std::ssize(maps), "too many operands for one launch");
    maps[used++] = map;
  }

  Slices slices_of(const Operand& operand, bool is_b) const {
    if (!grouping) return {};
    if (grouping.is_k) return {operand.cols, operand.col_stride};
    return {is_b ? grouping.rows->count : 1, operand.group_stride};
  }
};

// A or B, in tiles of `Rows` rows that are stacked from equal parts of `Sources` matrices. Each of
// the `Terms` products that share one K loop has matrices of its own.
//
// A tile that is contiguous along K is one TMA box for each source. A transposed one is a box for
// each panel of 64 rows. When the two blocks of a cluster have the tile in common, each loads half
// of it for both: half of the rows, or half of each panel's K.
template <int Rows, int Terms, int Sources, bool Grouped>
struct TiledOperand {
  static constexpr int kSourceRows = Rows / Sources;

  int first_maps[Terms];  // each term has one for each source
  int bounds[Terms + 1];  // the K blocks at which the terms begin and end
  int last_origin;        // no tile begins after this row
  int bytes;              // that land in each stage
  bool transposed, common;

  // TMA is slow to fill rows that do not exist. So the last tile moves back to end with the matrix,
  // and a matrix shorter than a tile gets a box of its own height, which leaves stale rows below.
  // Rows may move by multiples of `granule` only.
  void set(int term, const Matrix (&sources)[Sources], bool is_common, int granule,
           const Slices& slices, Setup& setup) {
    const int rows = sources[0].rows;
    if (term == 0) {
      bounds[0] = 0;
      transposed = (Grouped && setup.grouping.is_k) || !row_major(sources[0]);
      common = is_common;
      last_origin =
          round_up(std::max(0, rows - kSourceRows), std::max(transposed ? 8 : 1, granule));
    }
    bounds[term + 1] = bounds[term] + ceil_div(sources[0].cols, kTileK);
    const bool trimmed = !transposed && !common && rows < kSourceRows;
    const int box_rows = trimmed ? rows : common ? Rows / 2 : kSourceRows;
    bytes = (trimmed ? Sources * rows : Rows) * kRowBytes;
    first_maps[term] = setup.used;
    for (const Matrix& source : sources) {
      setup.add(transposed ? make_tensor_map(source.t(), common ? kTileK / 2 : kTileK, slices)
                           : make_tensor_map(source, box_rows, slices));
    }
  }

  __device__ __forceinline__ int origin(int tile) const {
    return min(tile * kSourceRows, last_origin);
  }

  __device__ __forceinline__ void prefetch_maps(const CUtensorMap* maps) const {
#pragma unroll
    for (int term = 0; term < Terms; ++term) {
      for (int s = 0; s < Sources && (term == 0 || bounds[term + 1]); ++s)
        cute::prefetch_tma_descriptor(maps + first_maps[term] + s);
    }
  }

  // Calls visit(k_blocks, boxes) for each term's part of a tile's K range. boxes(k, copy) in turn
  // calls copy(multicast, map, offset in the stage, inner, outer) for each box of the k-th block.
  // One thread issues them all, so everything that can be is decided outside that loop.
  template <class Visit>
  __device__ __forceinline__ void walk(const CUtensorMap* maps, const Origin& from, int k_begin,
                                       int k_end, Visit&& visit) const {
#pragma unroll 1
    for (int term = 0; k_begin < k_end; ++term) {
      const int end = Terms > 1 ? min(k_end, bounds[term + 1]) : k_end;
      if (end <= k_begin) continue;
      const int k = (k_begin - (Terms > 1 ? bounds[term] : 0)) * kTileK + from.k;
      const CUtensorMap* sources = maps + first_maps[Terms > 1 ? term : 0];
      const auto with = [&](auto is_transposed, auto is_common) {
        visit(end - k_begin, [&](int block, auto&& copy) {
          const auto load = [&](int half, bool multicast) {
            boxes<is_transposed, is_common>(sources, from.row, k + block * kTileK, half, multicast,
                                            copy);
          };
          if (!Grouped || !is_common || from.is_shared)
            return load(is_common ? blockIdx.x % 2 : 0, is_common);
          load(0, false);
          load(1, false);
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
  static __device__ __forceinline__ void boxes(const CUtensorMap* sources, int row, int k, int half,
                                               bool multicast, Copy&& copy) {
    if constexpr (Transposed) {
#pragma unroll
      for (int r = 0; r < Rows; r += 64) {
        copy(multicast, sources + r / kSourceRows, r * kRowBytes + half * (kPanelBytes / 2),
             row + r % kSourceRows, k + half * (kTileK / 2));
      }
    } else if constexpr (Common) {
      const int r = half * (Rows / 2);
      copy(multicast, sources + (Sources > 1 ? half : 0), r * kRowBytes, k,
           row + (Sources > 1 ? 0 : r));
    } else {
#pragma unroll
      for (int s = 0; s < Sources; ++s)
        copy(false, sources + s, s * kSourceRows * kRowBytes, k, row);
    }
  }
};

// An A whose rows are looked up, which gather.cuh loads in the place of TMA.
struct Gathered {
  const int* sources;  // null for any other A
  const char* data;
  int pitch;  // in bytes
  int cols;

  static Gathered of(const Operand& a) {
    check(!a.sources || (row_major(a) && a.row_stride <= kMaxGatheredStride),
          "these rows cannot be gathered");
    return {a.sources, static_cast<const char*>(a.data), int(a.row_stride * size_of(a.dtype)),
            int(a.cols)};
  }
};

// With two `Weights`, each B tile is half from one matrix and half from another, so that both
// results of a column land in one thread.
template <class Config, int Terms, int Weights>
struct Operands {
  static constexpr int kCols = Config::kN / Weights;  // a tile's columns in each weight
  static constexpr bool kMasksTerm = Config::kMasking == Masking::kTerm;
  static constexpr bool kCanGather = Config::kGrouped && Weights == 2;
  static constexpr int kTerms = Terms + kMasksTerm, kMaps = kTerms * (1 + Weights);

  TiledOperand<Config::kM, kTerms, 1, Config::kGrouped> a;
  TiledOperand<Config::kN, kTerms, Weights, Config::kGrouped> b;
  std::conditional_t<kMasksTerm, TermMasks, Mask> masks;
  int terms;
  std::conditional_t<Config::kGrouped, Groups, std::monostate> groups;
  std::conditional_t<kCanGather, Gathered, std::monostate> gathered;

  // The next term, unless it is absent. The masks are set before the first.
  void add(const Term& term, Setup& setup) {
    if (!term.a) return;
    if constexpr (Config::kGrouped) groups = Groups::of(setup.grouping, Config::kM);
    if constexpr (kCanGather) gathered = Gathered::of(term.a);
    Matrix weights[Weights] = {term.b};
    if constexpr (Weights == 2) weights[1] = term.up_b;
    // B's rows are the result's columns, which are stored in chunks of eight.
    a.set(terms, {term.a}, setup.grid->multicast == Multicast::kA, masks ? Mask::kSide : 1,
          setup.slices_of(term.a, false), setup);
    b.set(terms++, weights, setup.grid->multicast == Multicast::kB, masks ? Mask::kSide : 8,
          setup.slices_of(term.b, true), setup);
  }

  // Before the other terms. masking.cuh says why it comes twice.
  void add_lora(const LoraTerm& term, Setup& setup) {
    if (kMasksTerm && term.masks) {
      masks = term.masks;
      add(term, setup);
    }
    add(term, setup);
  }

  __device__ __forceinline__ bool gathers() const {
    if constexpr (kCanGather) return gathered.sources;
    return false;
  }

  template <bool IsB>
  __device__ __forceinline__ Origin origin(const TileIndex& tile) const {
    return {IsB ? b.origin(tile.n) : a.origin(tile.m)};
  }

  template <bool IsB>
  __device__ __forceinline__ Origin origin(const GroupedTile& tile) const {
    const int row = origin<IsB>(static_cast<const TileIndex&>(tile)).row;
    if (!tile.divides_m) return tile.along_k(row);
    return IsB ? Origin{row, 0, tile.rows.group, tile.shares_b} : Origin{tile.rows.first};
  }
};

}  // namespace xops::gemm
