// The schedule of one product whose M or K shrinks to a count that only the device knows. It is
// planned for the full size, and each block redraws it before it begins.
#pragma once

#include "gemm/problem.h"
#include "gemm/sm90/schedule.h"
#include "gemm/sm90/tiles.h"

namespace xops::gemm {

struct Shrinkage {
  DynamicExtent extent;
  bool accumulates = false;  // so an empty product can be left out
};

struct DynamicSchedule : Schedule {
  int blank;  // a block of K beyond the operands, which TMA fills with zeros

  XOPS_HOST_DEVICE void shrink(const Shrinkage& shrinkage, int tile_m) {
    const DynamicExtent& extent = shrinkage.extent;
    const int count = extent.in_use.count();
    Grid& grid = grids[0];
    blank = grid.k_blocks;
    if (count == 0 && (shrinkage.accumulates || !extent.is_k)) {
      run_count = 0;
    } else if (extent.is_k) {
      grid.k_blocks = ceil_div(count, kTileK);
      grid.k_blocks_per_split = ceil_div(grid.k_blocks, grid.splits);
    } else {
      grid.units_m = ceil_div(count, tile_m * (grid.multicast == Multicast::kB ? 2 : 1));
      grid.set_group(grid.group_of_rows, grid.group);
      runs[0].end = grid.units();
    }
  }

  // A part of K that has become empty still has to write its zeros.
  template <class Visit>
  XOPS_HOST_DEVICE void for_each_tile(int block, Visit&& visit) const {
    Schedule::for_each_tile(block, [&](TileIndex tile) {
      if (tile.k_begin >= tile.k_end) tile.k_end = (tile.k_begin = blank) + 1;
      visit(tile);
    });
  }
};

}  // namespace xops::gemm
