// Rows that are sorted into groups, such as each expert's tokens. Only the device knows their
// sizes.
#pragma once

#include "common/math.h"

namespace xops {

// The rows of one tile, which never spans two groups.
struct alignas(16) RowTile {
  int group;
  int first, end;
  bool is_whole_group;
};

// All groups in tiles of one height, in order.
struct RowTiles {
  RowTile* tiles;
  int* count;
};

struct RowGroups {
  static constexpr int kHeights = 2;  // of 64 and 128 rows

  int count;
  int* offsets;  // where each group begins, and the last ends. Any rows after it are not in use.
  RowTiles by_height[kHeights];

  static XOPS_HOST_DEVICE constexpr int height(int index) { return 64 << index; }
  const RowTiles& tiles(int height) const { return by_height[height / 128]; }
};

constexpr int64_t most_row_tiles(int64_t rows, int64_t groups, int height) {
  return rows / height + (groups < rows ? groups : rows);
}

}  // namespace xops
