// Which block computes which tile. The planner fills these structs and the kernel walks them.
//
// A worker is one block, or a cluster of two blocks that compute neighbouring tiles and load the
// operand that these have in common only once. A unit is one step of a worker: a tile or a pair.
#pragma once

#include "common/math.h"

namespace xops::gemm {

inline constexpr int kMaxProblems = 4;  // independent products in one launch
// Each problem splits at most one group of equally loaded workers in two.
inline constexpr int kMaxRuns = kMaxProblems * (kMaxProblems + 1) / 2;

enum class Shared { kNone, kA, kB };

struct TileIndex {
  int problem;
  int m, n;            // in tiles; the second tile of a pair may lie outside the matrix
  int split;           // which part of K
  int k_begin, k_end;  // in blocks of kTileK
};

// One problem's units, in the order in which they run. They are walked in bands, `band` units wide,
// so that the units that run together read few distinct rows of A and B.
struct Grid {
  int first_unit;  // units are numbered across the problems of a launch
  int units_m, units_n;
  int splits;
  int k_blocks, k_blocks_per_split;
  int band;
  bool band_of_rows;  // a band spans `band` units of M and all of N, or the other way round
  Shared shared;

  XOPS_HOST_DEVICE int units() const { return units_m * units_n * splits; }

  XOPS_HOST_DEVICE TileIndex locate(int problem, unsigned unit, int rank) const {
    const unsigned length = band_of_rows ? units_n : units_m;
    const unsigned breadth = band_of_rows ? units_m : units_n;
    const int split = unit / (length * breadth);
    unit -= split * length * breadth;
    const unsigned index = unit / (band * length);
    unit -= index * band * length;
    const unsigned left = breadth - index * band;
    const unsigned width = left < unsigned(band) ? left : band;
    const int across = index * band + unit % width;
    // Odd bands run backwards, and so begin on what the band before left in L2.
    const int along = index % 2 ? length - 1 - unit / width : unit / width;
    const int m = band_of_rows ? across : along;
    const int n = band_of_rows ? along : across;
    const int k_end = (split + 1) * k_blocks_per_split;
    return {problem,
            shared == Shared::kB ? 2 * m + rank : m,
            shared == Shared::kA ? 2 * n + rank : n,
            split,
            split * k_blocks_per_split,
            k_end < k_blocks ? k_end : k_blocks};
  }
};

// The units [begin, end), dealt in turn to the workers [first_worker, first_worker + workers).
struct Run {
  int begin, end;
  int first_worker, workers;
};

struct Schedule {
  int cluster;  // blocks in a worker
  int problem_count;
  int run_count;
  Grid grids[kMaxProblems];
  Run runs[kMaxRuns];

  // Calls visit(TileIndex) for each tile of `block`, in order.
  template <class Visit>
  XOPS_HOST_DEVICE void for_each_tile(int block, Visit&& visit) const {
    const int worker = block >> (cluster - 1);
    const int rank = block & (cluster - 1);
    for (int r = 0; r < run_count; ++r) {
      const unsigned seat = worker - runs[r].first_worker;
      if (seat >= unsigned(runs[r].workers)) continue;
      for (int unit = runs[r].begin + seat; unit < runs[r].end; unit += runs[r].workers) {
        int p = 0;
        while (unsigned(unit - grids[p].first_unit) >= unsigned(grids[p].units())) ++p;
        visit(grids[p].locate(p, unit - grids[p].first_unit, rank));
      }
    }
  }
};

}  // namespace xops::gemm
