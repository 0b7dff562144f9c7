// Which block computes which tile. The planner fills these structs and the kernel walks them.
//
// A worker is one block, or a cluster of two blocks that compute neighbouring tiles and load the
// operand that these have in common only once. A unit is one step of a worker: a tile for each of
// its blocks.
#pragma once

#include <algorithm>

#include "common/math.h"
#include "gemm/problem.h"

namespace xops::gemm {

// The workers begin as two groups, and each problem splits at most one group in two.
inline constexpr int kMaxRuns = kMaxProblems * (kMaxProblems + 3) / 2;

// The operand that the blocks of a cluster have in common.
enum class Multicast { kNone, kA, kB };

struct TileIndex {
  int problem;
  int m, n;            // in tiles; the second tile of a cluster may lie outside the matrix
  int split;           // which part of K
  int k_begin, k_end;  // in blocks of kTileK
};

// One problem's units, in the order in which they run. They are walked in raster groups that are
// `group` units wide, so that the units that run together read few distinct rows of A and B.
struct Grid {
  int first_unit;  // units are numbered across the problems of a launch
  int units_m, units_n;
  int splits;
  int k_blocks, k_blocks_per_split;
  Multicast multicast;
  bool group_of_rows;  // a group spans `group` units of M and all of N, or the other way round
  int group, whole_groups, group_length;
  Divisor split_units, group_units, widths[2];  // of a whole group, and of the narrower last one

  XOPS_HOST_DEVICE int units() const { return units_m * units_n * splits; }

  XOPS_HOST_DEVICE void set_group(bool of_rows, int width) {
    const int breadth = of_rows ? units_m : units_n;
    group_of_rows = of_rows;
    group = std::min(width, breadth);
    whole_groups = breadth / group;
    group_length = of_rows ? units_n : units_m;
    split_units = Divisor(units_m * units_n);
    group_units = Divisor(group * group_length);
    widths[0] = Divisor(group);
    widths[1] = Divisor(std::max(1, breadth % group));
  }

  XOPS_HOST_DEVICE TileIndex locate(int problem, uint32_t unit, int rank) const {
    const int split = split_units.take(unit);
    const int index = group_units.take(unit);
    const int step = widths[index == whole_groups].take(unit);
    const int across = index * group + unit;
    // Odd groups run backwards, and so begin on what the group before left in L2.
    const int along = index & 1 ? group_length - 1 - step : step;
    const int m = group_of_rows ? across : along;
    const int n = group_of_rows ? along : across;
    const int k_end = (split + 1) * k_blocks_per_split;
    return {problem,
            multicast == Multicast::kB ? 2 * m + rank : m,
            multicast == Multicast::kA ? 2 * n + rank : n,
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
  template <bool FirstOnly = false, class Visit>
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
        if (FirstOnly) return;
      }
    }
  }
};

}  // namespace xops::gemm
