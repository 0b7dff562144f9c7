// Chooses the tile, the clusters, the split of K and the tile order of a launch: a pure function of
// the shapes and the number of SMs.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "gemm/sm90/schedule.h"
#include "gemm/sm90/tiles.h"

namespace xops::gemm {

// Coordinates and the byte offsets within a row are 32-bit.
inline constexpr int64_t kMaxExtent = int64_t{1} << 28;

struct Shape {
  int64_t m, n;  // of the result
  int64_t k_blocks;
  bool transposed_b = false;  // B is contiguous along N
  bool dynamic_m = false;     // the device may find fewer rows
  bool float_out = false;
  Masking masking = Masking::kNone;
  int groups = 0;  // that divide M, or K
  bool groups_divide_k = false;
  bool gathers_a = false;  // so no cluster has it in common

  bool groups_divide_m() const { return groups && !groups_divide_k; }
  double result_bytes() const { return (float_out ? 4.0 : 2.0) * m * n; }
  auto operator<=>(const Shape&) const = default;
};

// Choices to take out of the planner's hands, for tests and tuning.
struct Constraints {
  std::optional<int> tile;  // wherever it can load the operands
  std::optional<Multicast> multicast;
  std::optional<int> splits;
  std::optional<int> group;     // a raster group's width: positive for rows, negative for columns
  std::optional<int> products;  // in one launch
};

struct Plan {
  int tile;  // index into tiles(kind)
  int blocks;
  double microseconds;  // the estimate that this plan won with
  Schedule schedule;
  bool masked;  // takes the tile's second kernel
};

struct Costs;

Plan plan(Kind kind, std::span<const Shape> shapes, int sm_count, const Constraints& constraints,
          const Costs& costs);

// plan() under the constraints last set for `kind`, remembered for recent shapes. Thread-safe.
Plan cached_plan(Kind kind, std::span<const Shape> shapes, int sm_count);
void constrain(Kind kind, const Constraints& constraints);

// How many of these independent linear products, from the first on, should share the next launch.
// `frees_memory` says that the caller can free an operand after it.
size_t next_launch_size(std::span<const Shape> shapes, int sm_count, bool frees_memory);

}  // namespace xops::gemm
