// The planner's estimates of time, in microseconds on an H100.
#pragma once

#include <algorithm>
#include <span>

#include "gemm/planner.h"

namespace xops::gemm {

inline double epilogue_time(Kind kind, const Tile& tile) {
  const double per_element = kind == Kind::kLinear ? 4e-5 : kind == Kind::kGateUp ? 7e-5 : 1.5e-4;
  return 0.2 + per_element * tile.warpgroup_rows() * 2 * tile.n;
}

inline double unit_time(Kind kind, const Tile& tile, const Grid& grid) {
  const double rows = tile.m / (grid.shared == Shared::kA ? 2.0 : 1.0) +
                      tile.n / (grid.shared == Shared::kB ? 2.0 : 1.0);
  const double products = tile.m * tile.n * 1.8e-5 + rows * 2.5e-4;
  const double mainloop = std::max(products, rows * 1.8e-3) * grid.k_blocks_per_split;
  const double epilogue = epilogue_time(kind, tile);
  return tile.pingpong ? std::max(mainloop, (mainloop + epilogue) / 2) : mainloop + epilogue;
}

inline double launch_time(Kind kind, const Tile& tile, std::span<const Shape> shapes,
                          const Plan& plan, double longest, int sm_count) {
  double partial_bytes = 0;
  for (size_t p = 0; p < shapes.size(); ++p) {
    const int splits = plan.schedule.grids[p].splits;
    if (splits > 1) partial_bytes += 4.0 * splits * shapes[p].m * shapes[p].n;
  }
  return longest + (tile.pingpong ? epilogue_time(kind, tile) : 0) + 0.3 * plan.schedule.cluster +
         (partial_bytes > 0 ? 3 + partial_bytes / 1.5e6 : 0);
}

}  // namespace xops::gemm
