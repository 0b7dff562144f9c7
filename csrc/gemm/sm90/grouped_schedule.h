// The schedule of a grouped product. It takes the tiles of a plain one, and looks up their groups.
#pragma once

#include <climits>

#include "gemm/sm90/dynamic_schedule.h"

namespace xops::gemm {

// Where a tile's loads of one operand begin. A grouped operand's TMA descriptor has a third
// dimension, whose index is `slice`.
struct Origin {
  int row;
  int k = 0, slice = 0;
  bool is_shared = true;  // with the other block, if the plan has a multicast of this operand
};

struct GroupedTile : TileIndex {
  bool divides_m;
  RowTile rows;  // of A if the groups divide M, and else of K
  bool shares_b;

  // Where the groups divide K, a slice is one row of K further on than the slice before it. The
  // first block begins before the group's own slice, where TMA reads zeros, so that the last block
  // ends with the group.
  XOPS_HOST_DEVICE Origin along_k(int row) const {
    return {row, rows.end - rows.first - k_end * kTileK, rows.first};
  }
};

// What the device reads of a Grouping.
struct Groups {
  const int* offsets;
  RowTiles row_tiles;  // null where the groups divide K

  static Groups of(const Grouping& grouping, int tile_m) {
    return {grouping.rows->offsets, grouping.is_k ? RowTiles{} : grouping.rows->tiles(tile_m)};
  }

  XOPS_HOST_DEVICE void shrink(DynamicSchedule& schedule) const {
    if (row_tiles.count) schedule.shrink({{{row_tiles.count, 0, INT_MAX}}}, 1);
  }
};

// Where the groups divide K, each is planned as one part of K.
struct GroupedSchedule {
  const Schedule& plain;
  const Groups& groups;

  template <class Visit>
  XOPS_HOST_DEVICE void for_each_tile(int block, Visit&& visit) const {
    plain.for_each_tile(block, [&](const TileIndex& index) {
      GroupedTile tile{index, groups.row_tiles.count != nullptr};
      if (tile.divides_m) {
        // A cluster's second tile may not exist. It then has no rows, and the first one's group.
        const int last = *groups.row_tiles.count - 1;
        const auto at = [&](int m) { return groups.row_tiles.tiles[m < last ? m : last]; };
        tile.rows = at(tile.m);
        tile.shares_b = at(tile.m ^ 1).group == tile.rows.group;
        if (tile.m > last) tile.rows.end = tile.rows.first;
      } else {
        tile.rows = {0, groups.offsets[tile.split], groups.offsets[tile.split + 1]};
        const int length = tile.rows.end - tile.rows.first;
        tile.k_begin = 0;
        tile.k_end = length ? ceil_div(length, kTileK) : 1;  // an empty group still writes zeros
      }
      visit(tile);
    });
  }
};

}  // namespace xops::gemm
