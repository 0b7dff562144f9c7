// The planner's estimates of time, in microseconds. Only the order that they put plans in
// matters. benchmarks/tiles.py measures launches on an H100, and benchmarks/fit.py fits the
// constants to them.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>

#include "gemm/sm90/planner.h"

namespace xops::gemm {

// The larger of two times that overlap; somewhat more where they are close and so delay each other.
inline double overlapped(double a, double b) {
  return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b));
}

inline bool writes_floats(const Shape& shape, const Grid& grid) {
  return shape.float_out || grid.splits > 1;
}

// The rows that a block reads from L2 for each block of K.
inline double rows_read(const Tile& tile, const Shape& shape, const Grid& grid) {
  const double a =
      grid.multicast == Multicast::kA ? tile.m / 2.0 : std::min<double>(tile.m, shape.m);
  return a + (grid.multicast == Multicast::kB ? tile.n / 2.0 : tile.n);
}

// Whether a tile's epilogue runs beside the next tile's products.
inline bool hides_epilogue(Kind kind, const Tile& tile, const Shape& shape, const Grid& grid) {
  return tile.pingpong || (is_plain(kind) && tile.defers() && !writes_floats(shape, grid));
}

struct Costs {
  // For each block of K:
  double multiply = 1.54e-05;  // an element of the accumulator
  double loop = 0.0668;        // at the least, however small the tile
  double masked_loop = 0.3;    // the same with dropout on A
  double receive = 0.000779;   // a row that lands in one block's stage
  double l2_read = 0.000792;   // a row that each block reads, when all SMs do
  // For each tile:
  double handover = 0.195;
  // For each element of a tile's result, times the epilogue's weight:
  double write = 2.52e-05;  // an SM's bandwidth to L2
  double issue = 3.85e-05;  // the instructions of the warpgroup that has it
  double gate_up_weight = 1.62;
  double gate_up_grad_weight = 4.52;
  double beside = 0.716;  // of its time, when products run beside it
  // For each launch:
  double launch = 3.31;
  double cluster_launch = 0.51;
  double dram_byte = 2.76e-07;
  double dram_reread = 0.261;  // more, when workers wait for the same cold rows
  double dram_write = 3.52e-07;
  double dram_latency = 0.937;
  double exposed = 0.3;  // of the shorter of work and memory traffic
  double sum_launch = 1.93;
  double sum_byte = 4e-07;

  double epilogue_time(Kind kind, const Tile& tile, const Shape& shape, const Grid& grid) const {
    const double plain = writes_floats(shape, grid) ? 2 : 1;
    const double weights[] = {plain, gate_up_weight, gate_up_grad_weight, plain, gate_up_weight};
    const double rows = std::min<double>(tile.m, shape.m);
    return weights[static_cast<int>(kind)] * tile.n *
           (write * rows + issue * tile.warpgroup_rows());
  }

  // `busy` is the fraction of the SMs that have work.
  double mainloop_time(const Tile& tile, const Shape& shape, const Grid& grid, double busy) const {
    const double least = shape.masking == Masking::kOperand ? masked_loop : loop;
    const double products = std::max(multiply * tile.m * tile.n, least);
    const double received = receive * (std::min<double>(tile.m, shape.m) + tile.n);
    const double loads = overlapped(received, l2_read * rows_read(tile, shape, grid) * busy);
    return overlapped(products, loads) * grid.k_blocks_per_split + handover;
  }

  double unit_time(Kind kind, const Tile& tile, const Shape& shape, const Grid& grid,
                   double busy) const {
    const double mainloop = mainloop_time(tile, shape, grid, busy);
    const double epilogue = epilogue_time(kind, tile, shape, grid);
    return hides_epilogue(kind, tile, shape, grid) ? overlapped(mainloop, beside * epilogue)
                                                   : mainloop + epilogue;
  }

  // `longest` is the sum of the unit times of the worker with the most to do.
  double launch_time(Kind kind, const Tile& tile, std::span<const Shape> shapes, const Plan& plan,
                     double busy, double longest) const {
    const double weights = kind == Kind::kGateUp ? 2 : 1;
    const double matrices = kind == Kind::kGateUp ? 3 : kind == Kind::kGateUpGrad ? 5 : 1;
    double b_bytes = 0, written = 0, partial_bytes = 0;
    for (size_t p = 0; p < shapes.size(); ++p) {
      const Shape& s = shapes[p];
      const int splits = plan.schedule.grids[p].splits;
      b_bytes += weights * 2 * kTileK * s.k_blocks * s.n *
                 (1 + dram_reread * (plan.schedule.grids[p].units_m > 1));
      written += matrices * s.result_bytes();
      if (splits > 1) partial_bytes += 4.0 * splits * s.m * s.n;
    }
    const Shape& shape = shapes[0];
    const Grid& grid = plan.schedule.grids[0];
    const double mainloop = mainloop_time(tile, shape, grid, busy);
    const double epilogue = epilogue_time(kind, tile, shape, grid);
    double work =
        longest + (hides_epilogue(kind, tile, shape, grid) ? std::min(mainloop, epilogue) : 0);
    if (shape.dynamic_m) work += mainloop / 2;  // what an unknown last round wastes on average
    if (shapes.size() == 1) {
      if (tile.pingpong) {
        // However well the two overlap, each warpgroup has to get through its own tiles.
        const int rounds = ceil_div(grid.units() * plan.schedule.cluster, plan.blocks);
        const double whole = mainloop + epilogue;
        work = std::max(work, ceil_div(rounds, 2) * whole + (1 - rounds % 2) * mainloop);
      }
      // Few blocks cannot keep enough of a weight in flight to hide the memory's latency.
      const double columns = 1.0 * plan.blocks / ceil_div(shape.m, tile.m);
      const double in_flight =
          columns * std::min(12.0, 1664.0 / (tile.m + tile.n)) * tile.n * 2 * kTileK;
      work = overlapped(work, dram_latency * b_bytes / in_flight);
    }
    const double traffic = dram_byte * b_bytes + dram_write * written;
    const double time = std::max(work, traffic) + exposed * std::min(work, traffic);

    // Over a long launch the card throttles, and blocks drift too far apart to find each other's
    // deep operands in L2. Both grow with the reads for each product, here relative to the largest
    // cluster.
    const double reads = 128 * rows_read(tile, shape, grid) / (tile.m * tile.n) - 1;
    const double drift = grid.k_blocks_per_split > 64 ? std::min(1.0, time / 4000) : 0;
    const double sustained = 1 + reads * (0.1 * std::min(1.0, time / 200) + drift);

    return launch + (plan.schedule.cluster - 1) * cluster_launch + time * sustained +
           (partial_bytes > 0 ? sum_launch + sum_byte * partial_bytes : 0);
  }
};

}  // namespace xops::gemm
