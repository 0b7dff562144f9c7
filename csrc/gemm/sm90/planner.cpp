#include "gemm/sm90/planner.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <numeric>

#include "common/check.h"
#include "gemm/sm90/cost.h"
#include "gemm/sm90/dealer.h"

namespace xops::gemm {
namespace {

// The loss, which has a limit on its memory, keeps this much for the parts of a split product.
constexpr double kDynamicPartBytes = 136 << 20;
// An operand of up to this size stays in L2 while the other streams past it.
constexpr double kResidentBytes = 16 << 20;
constexpr int64_t kLeastSharingRows = 256;  // in a group, on average

struct Candidate {
  Kind kind;
  int tile_index;
  int cluster;
  int64_t max_k_blocks;  // longer products are split

  Tile tile() const { return tiles(kind)[tile_index]; }
  int tile_cols() const { return ungrouped(kind) == Kind::kGateUp ? tile().n / 2 : tile().n; }
};

// Clusters go along the side that wastes fewer tiles. Else they share the larger tile, or else the
// smaller matrix, since that is the one to keep in L2.
Multicast choose_multicast(const Tile& tile, int64_t tiles_m, int64_t tiles_n) {
  // With so few rows B is a weight that comes from memory, and is best asked for once.
  if (tiles_m == 2 || tiles_m == 4) return Multicast::kB;
  const int64_t sharing_a = tiles_m * round_up(tiles_n, 2);
  const int64_t sharing_b = round_up(tiles_m, 2) * tiles_n;
  if (std::abs(sharing_a - sharing_b) * 25 > sharing_a) {
    return sharing_a < sharing_b ? Multicast::kA : Multicast::kB;
  }
  const bool a = tile.m == tile.n ? tiles_m < tiles_n : tile.m > tile.n;
  return a ? Multicast::kA : Multicast::kB;
}

// One operand's rows of a raster group stay in L2 while the other streams past it, once for each
// group. A group that is too long for L2 still pays while it makes the set of tiles that run
// together square.
//
// Clusters keep the operand that they have in common. The other one is then read by many blocks at
// the same time, and L2 answers such requests together.
//
// Where groups of rows divide M, each has its own B, so only A can stay.
void choose_group(Grid& grid, const Tile& tile, int workers, bool keeps_a) {
  const double unit_m = tile.m * (grid.multicast == Multicast::kB ? 2 : 1);
  const double unit_n = tile.n * (grid.multicast == Multicast::kA ? 2 : 1);
  const bool a_is_smaller = grid.units_m * unit_m < grid.units_n * unit_n;
  const bool of_rows =
      keeps_a ||
      (grid.multicast == Multicast::kNone ? a_is_smaller : grid.multicast == Multicast::kA);
  const double across = of_rows ? unit_m : unit_n, along = of_rows ? unit_n : unit_m;
  const int breadth = of_rows ? grid.units_m : grid.units_n;
  const double resident = kResidentBytes / (across * 2 * kTileK * grid.k_blocks_per_split);
  const double widest = std::max(resident, std::sqrt(workers * along / across));
  grid.set_group(of_rows, ceil_div(breadth, std::max(1, int(breadth / widest + 0.75))));
}

void check_tile_count(const Grid& grid) {
  check(int64_t{grid.units_m} * grid.units_n * grid.splits < INT_MAX / kMaxProblems,
        "the product has too many tiles");
}

Grid make_grid(const Shape& shape, const Candidate& c, const Constraints& constraints) {
  const int64_t tiles_m = ceil_div(shape.m, c.tile().m), tiles_n = ceil_div(shape.n, c.tile_cols());
  Grid grid{};
  if (c.cluster == 2) {
    grid.multicast = constraints.multicast.value_or(choose_multicast(c.tile(), tiles_m, tiles_n));
    if (shape.gathers_a) grid.multicast = Multicast::kB;
  }
  grid.units_m = ceil_div(tiles_m, grid.multicast == Multicast::kB ? 2 : 1);
  grid.units_n = ceil_div(tiles_n, grid.multicast == Multicast::kA ? 2 : 1);
  const int splits = constraints.splits.value_or(ceil_div(shape.k_blocks, c.max_k_blocks));
  grid.k_blocks = shape.k_blocks;
  const bool can_split = is_plain(c.kind) && shape.masking != Masking::kTerm;
  grid.k_blocks_per_split = ceil_div(grid.k_blocks, can_split ? splits : 1);
  grid.splits = ceil_div(grid.k_blocks, grid.k_blocks_per_split);
  check_tile_count(grid);
  return grid;
}

// Problems whose units are equally long. They are dealt as one sequence, which keeps all workers in
// step and so their common operands in L2.
struct Sequence {
  int begin, units;
  double unit_time;
};

Plan evaluate(const Candidate& c, std::span<const Shape> shapes, int sm_count,
              const Constraints& constraints, const Costs& costs) {
  Schedule schedule{.cluster = c.cluster, .problem_count = int(shapes.size())};
  const int workers = sm_count / c.cluster;
  double units = 0;
  for (size_t p = 0; p < shapes.size(); ++p) {
    schedule.grids[p] = make_grid(shapes[p], c, constraints);
    units += schedule.grids[p].units();
  }
  const double busy = std::min<double>(units, workers) * c.cluster / sm_count;

  int order[kMaxProblems];  // long units first
  std::iota(order, order + kMaxProblems, 0);
  const auto depth = [&](int p) { return schedule.grids[p].k_blocks_per_split; };
  std::ranges::sort(order, {}, [&](int p) { return std::pair(-depth(p), p); });
  Sequence sequences[kMaxProblems] = {};
  int count = 0;
  for (int i = 0, next = 0; i < schedule.problem_count; ++i) {
    const int p = order[i];
    Grid& grid = schedule.grids[p];
    if (i == 0 || depth(p) != depth(order[i - 1])) {
      sequences[count++] = {next, 0,
                            costs.unit_time(ungrouped(c.kind), c.tile(), shapes[p], grid, busy)};
    }
    sequences[count - 1].units += grid.units();
    grid.first_unit = next;
    next += grid.units();
  }

  // The work often ends more evenly when some workers take only short units.
  Plan best{.microseconds = INFINITY};
  const int rounds = ceil_div(sequences[0].units, workers);
  for (int attempt = 0; attempt < (count > 1 && rounds > 1 ? 5 : 1); ++attempt) {
    Plan plan{.tile = c.tile_index, .schedule = schedule};
    Dealer dealer(workers, attempt ? ceil_div(sequences[0].units, rounds + attempt - 1) : workers);
    for (const Sequence& s : std::span(sequences, count))
      dealer.deal(s.begin, s.units, s.unit_time, plan.schedule);
    plan.blocks = dealer.workers_needed() * c.cluster;
    plan.microseconds =
        costs.launch_time(ungrouped(c.kind), c.tile(), shapes, plan, busy, dealer.longest());
    if (plan.microseconds < 0.995 * best.microseconds) best = plan;
  }
  return best;
}

// A plain product that takes about as long as a grouped one whose rows are spread at random.
Shape typical_shape(const Shape& grouped, const Tile& tile) {
  Shape shape = grouped;
  if (grouped.groups_divide_k) {
    shape.m = std::min(round_up(shape.m, tile.m) * grouped.groups, kMaxExtent);
    shape.k_blocks = grouped.k_blocks / grouped.groups + 1;
    return shape;
  }
  // The groups that have rows stand side by side. A group's last tile is half empty on average.
  const double in_use = -grouped.groups * std::expm1(-1.0 * grouped.m / grouped.groups);
  const double tiles_in_group = std::max(1.0, grouped.m / in_use / tile.m + 0.5);
  shape.m = std::lround(tiles_in_group) * tile.m;
  shape.n =
      std::min<double>(std::ceil(in_use * tiles_in_group * tile.m / shape.m) * shape.n, kMaxExtent);
  return shape;
}

// Whether each group's B is so small that it stays in L2 for all the group's rows.
bool has_resident_weights(Kind kind, const Shape& shape) {
  const double weights = ungrouped(kind) == Kind::kGateUp ? 2 : 1;
  return weights * shape.n * shape.k_blocks * 2 * kTileK <= kResidentBytes;
}

// What the costs do not see where groups divide M. It holds if the groups are long enough for both
// tiles of a cluster.
void constrain_long_groups(Kind kind, const Shape& shape, Constraints& constraints) {
  if (!shape.groups_divide_m() || shape.m < kLeastSharingRows * shape.groups) return;
  // A B that cannot stay in L2 comes from memory for each tile that reads it, and a cluster halves
  // that.
  if (!constraints.multicast && (shape.gathers_a || !has_resident_weights(kind, shape)))
    constraints.multicast = Multicast::kB;
  // Gathering slows each block of K alike, and the widest tile has the fewest.
  if (!constraints.tile && shape.gathers_a) constraints.tile = 0;
}

// Where groups divide M, a raster group is one row of tiles if B stays in L2, and else about as
// many as have the same B.
int grouped_raster_rows(Kind kind, const Shape& shape, const Tile& tile, const Grid& grid) {
  if (has_resident_weights(kind, shape)) return 1;
  const int unit_m = tile.m * (grid.multicast == Multicast::kB ? 2 : 1);
  return std::min<int64_t>(grid.group, ceil_div(shape.m, shape.groups * unit_m));
}

// The schedule has room for the most tiles that the groups can have.
Plan evaluate_grouped(const Candidate& c, const Shape& shape, int sm_count, Constraints constraints,
                      const Costs& costs) {
  const Shape typical = typical_shape(shape, c.tile());
  Plan plan = evaluate(c, {&typical, 1}, sm_count, constraints, costs);
  Shape largest = shape;
  if (shape.groups_divide_k)
    largest.k_blocks = typical.k_blocks;
  else
    largest.m = most_row_tiles(shape.m, shape.groups, c.tile().m) * c.tile().m;
  Grid& grid = plan.schedule.grids[0];
  constraints.multicast = grid.multicast;
  grid = make_grid(largest, c, constraints);
  if (shape.groups_divide_k) grid.splits = shape.groups;
  check_tile_count(grid);
  const int workers = std::min(grid.units(), sm_count / c.cluster);
  plan.schedule.runs[0] = {0, grid.units(), 0, workers};
  plan.schedule.run_count = 1;
  plan.blocks = workers * c.cluster;
  return plan;
}

bool is_masked(const Shape& shape) { return shape.masking != Masking::kNone; }

bool can_load(const Candidate& c, std::span<const Shape> shapes) {
  return std::ranges::all_of(shapes, [&](const Shape& shape) {
    // A transposed B is loaded in panels of 64 columns each.
    return (c.tile_cols() % 64 == 0 || !shape.transposed_b) &&
           (!is_masked(shape) || shape.masking == c.tile().masking);
  });
}

void check_request(Kind kind, std::span<const Shape> shapes, int sm_count) {
  check(!shapes.empty() && shapes.size() <= (kind == Kind::kLinear ? kMaxProblems : 1),
        "wrong number of products for one launch");
  for (const Shape& s : shapes) {
    check(s.masking != Masking::kTerm || shapes.size() == 1, "a masked term must run alone");
    check(std::min({s.m, s.n, s.k_blocks}) > 0, "cannot plan an empty product");
    // K is that of all terms together, and the ops check each.
    check(std::max({s.m, s.n, s.k_blocks}) <= kMaxExtent,
          "a matrix dimension is above the limit of 2^28");
  }
  check(sm_count >= 2, "the planner needs at least two SMs");
}

}  // namespace

Plan plan(Kind kind, std::span<const Shape> shapes, int sm_count, const Constraints& given,
          const Costs& costs) {
  check_request(kind, shapes, sm_count);
  Constraints constraints = given;
  constrain_long_groups(kind, shapes[0], constraints);
  const int64_t longest = std::ranges::max(shapes, {}, &Shape::k_blocks).k_blocks;
  const bool tile_is_forced = constraints.tile && size_t(*constraints.tile) < tiles(kind).size() &&
                              can_load({kind, *constraints.tile}, shapes);
  std::optional<Plan> best;
  for (int t = 0; t < std::ssize(tiles(kind)); ++t) {
    for (const int cluster : {1, 2}) {
      Candidate c{kind, t, cluster, longest};
      if ((tile_is_forced && constraints.tile != t) || !can_load(c, shapes)) continue;
      if (cluster == 2 && !constraints.multicast && shapes[0].m < c.tile().m) continue;
      if (constraints.multicast && (constraints.multicast == Multicast::kNone) != (cluster == 1))
        continue;
      for (int splits = 1; splits <= sm_count; splits += 1 + splits / 8) {
        const double part_bytes = 4.0 * splits * shapes[0].m * shapes[0].n;
        if (kind == Kind::kDynamic && splits > 1 && part_bytes > kDynamicPartBytes) break;
        c.max_k_blocks = ceil_div(longest, splits);
        const Plan candidate = shapes[0].groups
                                   ? evaluate_grouped(c, shapes[0], sm_count, constraints, costs)
                                   : evaluate(c, shapes, sm_count, constraints, costs);
        if (!best || candidate.microseconds < best->microseconds) best = candidate;
        // Splitting further helps only while there are few units for each worker.
        const Schedule& s = candidate.schedule;
        const int units_for_each = shapes[0].dynamic_m ? 16 : 4;
        const bool enough = s.runs[s.run_count - 1].end * cluster > units_for_each * sm_count;
        if (!is_plain(kind) || enough || c.max_k_blocks <= 4) break;
      }
    }
  }

  check(best.has_value(), "no kernel has these products' kinds of dropout");
  best->masked = std::ranges::any_of(shapes, is_masked);
  for (Grid& grid : std::span(best->schedule.grids, shapes.size())) {
    choose_group(grid, tiles(kind)[best->tile], sm_count / best->schedule.cluster,
                 shapes[0].groups_divide_m());
    if (shapes[0].groups_divide_m())
      grid.set_group(true, grouped_raster_rows(kind, shapes[0], tiles(kind)[best->tile], grid));
    if (constraints.group) grid.set_group(*constraints.group > 0, std::abs(*constraints.group));
  }
  return *best;
}

}  // namespace xops::gemm
