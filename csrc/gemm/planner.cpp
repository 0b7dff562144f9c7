#include "gemm/planner.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <numeric>

#include "common/check.h"
#include "gemm/cost.h"

namespace xops::gemm {
namespace {

struct Candidate {
  Kind kind;
  int tile_index;
  int cluster;
  int64_t max_k_blocks;  // longer products are split

  Tile tile() const { return tiles(kind)[tile_index]; }
  int tile_cols() const { return kind == Kind::kGateUp ? tile().n / 2 : tile().n; }
};

// Pairs go along the side that wastes fewer tiles, and else share the larger operand.
Shared choose_shared(const Tile& tile, int64_t tiles_m, int64_t tiles_n) {
  const int64_t sharing_a = tiles_m * round_up(tiles_n, 2);
  const int64_t sharing_b = round_up(tiles_m, 2) * tiles_n;
  if (std::abs(sharing_a - sharing_b) * 50 > sharing_a) {
    return sharing_a < sharing_b ? Shared::kA : Shared::kB;
  }
  return tile.m > tile.n ? Shared::kA : Shared::kB;
}

// One operand's band stays in L2 while the other streams past it, once for each band. A band that
// is too long for L2 still pays while it makes the set of tiles that run together square.
void choose_band(Grid& grid, const Tile& tile, int workers) {
  constexpr double kResidentBytes = 12 << 20;
  const double unit_m = tile.m * (grid.shared == Shared::kB ? 2 : 1);
  const double unit_n = tile.n * (grid.shared == Shared::kA ? 2 : 1);
  const double row_bytes = 2.0 * kTileK * grid.k_blocks_per_split;
  double least = INFINITY;
  for (const bool of_rows : {true, false}) {
    const double across = of_rows ? unit_m : unit_n, along = of_rows ? unit_n : unit_m;
    const int breadth = of_rows ? grid.units_m : grid.units_n;
    const int length = of_rows ? grid.units_n : grid.units_m;
    const double resident = kResidentBytes / (across * row_bytes);
    const double widest = std::max({1.0, resident, std::sqrt(workers * along / across)});
    const int bands = std::max(1.0, std::round(breadth / widest));
    const int band = ceil_div(breadth, bands);
    const double rereads =
        band <= 1.5 * resident ? 1 : std::max(1.0, 1.0 * band * length / workers);
    const double traffic = breadth * across * rereads + length * along * bands;
    if (traffic >= least) continue;
    least = traffic;
    grid.band = band;
    grid.band_of_rows = of_rows;
  }
}

Grid make_grid(const Shape& shape, const Candidate& c, const Constraints& constraints) {
  const int64_t tiles_m = ceil_div(shape.m, c.tile().m), tiles_n = ceil_div(shape.n, c.tile_cols());
  Grid grid{};
  if (c.cluster == 2) {
    grid.shared = constraints.shared.value_or(choose_shared(c.tile(), tiles_m, tiles_n));
  }
  grid.units_m = ceil_div(tiles_m, grid.shared == Shared::kB ? 2 : 1);
  grid.units_n = ceil_div(tiles_n, grid.shared == Shared::kA ? 2 : 1);
  const int splits = constraints.splits.value_or(ceil_div(shape.k_blocks, c.max_k_blocks));
  grid.k_blocks = shape.k_blocks;
  grid.k_blocks_per_split = ceil_div(grid.k_blocks, c.kind == Kind::kLinear ? splits : 1);
  grid.splits = ceil_div(grid.k_blocks, grid.k_blocks_per_split);
  check(int64_t{grid.units_m} * grid.units_n * grid.splits < INT_MAX / kMaxProblems,
        "the product has too many tiles");
  return grid;
}

// Deals units to workers, each time to those with the least work so far.
class Dealer {
 public:
  explicit Dealer(int workers) : groups_{{0, workers, 0}} {}

  void deal(int begin, int units, double cost, Schedule& schedule) {
    int taken[kMaxProblems + 1] = {};
    Group rest{};  // the workers that the last, partial round leaves out
    for (int left = units; left > 0;) {
      Group* group = std::min_element(groups_, groups_ + count_, lighter);
      const int rounds = count_ == 1 ? std::max(1, left / group->workers) : 1;
      const int share = std::min(left, rounds * group->workers);
      if (share < group->workers)
        rest = {group->first + share, group->workers - share, group->load};
      taken[group - groups_] += share;
      group->load += rounds * cost;
      left -= share;
    }
    for (int g = 0; g < count_; ++g) {
      if (taken[g] == 0) continue;
      Group& group = groups_[g];
      schedule.runs[schedule.run_count++] = {begin, begin + taken[g], group.first, group.workers};
      begin += taken[g];
      if (const int partial = taken[g] % group.workers) group.workers = partial;
    }
    if (rest.workers) groups_[count_++] = rest;
  }

  double longest() const { return std::max_element(groups_, groups_ + count_, lighter)->load; }

  int busy_workers() const {
    int busy = 0;
    for (const Group& g : std::span(groups_, count_)) busy += g.load > 0 ? g.workers : 0;
    return busy;
  }

 private:
  struct Group {  // neighbouring workers with equal loads
    int first, workers;
    double load;
  };
  static bool lighter(const Group& a, const Group& b) { return a.load < b.load; }

  Group groups_[kMaxProblems + 1];
  int count_ = 1;
};

Plan evaluate(const Candidate& c, std::span<const Shape> shapes, int sm_count,
              const Constraints& constraints) {
  Plan plan{c.tile_index};
  Schedule& schedule = plan.schedule;
  schedule.cluster = c.cluster;
  schedule.problem_count = shapes.size();
  const std::span grids(schedule.grids, shapes.size());
  for (size_t p = 0; p < shapes.size(); ++p) grids[p] = make_grid(shapes[p], c, constraints);

  // Long units go first. Problems whose units are equally long are dealt as one sequence, which
  // keeps all workers in step and so their common operands in L2.
  int order[kMaxProblems];
  std::iota(order, order + kMaxProblems, 0);
  const auto depth = [&](int p) { return schedule.grids[p].k_blocks_per_split; };
  std::ranges::sort(order, {}, [&](int p) { return std::pair(-depth(p), p); });
  Dealer dealer(sm_count / c.cluster);
  for (int i = 0, begin = 0, end = 0; i < schedule.problem_count; ++i) {
    Grid& grid = grids[order[i]];
    grid.first_unit = end;
    end += grid.units();
    if (i + 1 < schedule.problem_count && depth(order[i + 1]) == depth(order[i])) continue;
    dealer.deal(begin, end - begin, unit_time(c.kind, c.tile(), grid), schedule);
    begin = end;
  }
  plan.blocks = dealer.busy_workers() * c.cluster;
  plan.microseconds = launch_time(c.kind, c.tile(), shapes, plan, dealer.longest(), sm_count);
  return plan;
}

// The paired halves of a transposed B are loaded in panels of 64 columns each.
bool can_load(const Candidate& c, std::span<const Shape> shapes) {
  return c.tile_cols() % 64 == 0 || std::ranges::none_of(shapes, &Shape::transposed_b);
}

void check_request(Kind kind, std::span<const Shape> shapes, int sm_count, const Constraints& c) {
  check(!shapes.empty() && shapes.size() <= (kind == Kind::kLinear ? kMaxProblems : 1),
        "wrong number of products for one launch");
  for (const Shape& s : shapes) {
    check(std::min({s.m, s.n, s.k_blocks}) > 0, "cannot plan an empty product");
    check(std::max({s.m, s.n, s.k_blocks * kTileK / 2}) <= kMaxExtent,
          "a matrix dimension is above the limit of 2^30");
  }
  check(sm_count >= 2 && c.splits.value_or(1) > 0 && c.band != 0, "invalid planner settings");
}

}  // namespace

Plan plan(Kind kind, std::span<const Shape> shapes, int sm_count, const Constraints& constraints) {
  check_request(kind, shapes, sm_count, constraints);
  const int64_t longest = std::ranges::max(shapes, {}, &Shape::k_blocks).k_blocks;
  std::optional<Plan> best;
  for (int t = 0; t < std::ssize(tiles(kind)); ++t) {
    for (const int cluster : {1, 2}) {
      Candidate c{kind, t, cluster, longest};
      if (constraints.tile.value_or(t) != t || !can_load(c, shapes)) continue;
      if (constraints.shared && (constraints.shared == Shared::kNone) != (cluster == 1)) continue;
      for (int splits = 1; splits <= sm_count; splits += 1 + splits / 8) {
        c.max_k_blocks = ceil_div(longest, splits);
        const Plan candidate = evaluate(c, shapes, sm_count, constraints);
        if (!best || candidate.microseconds < best->microseconds) best = candidate;
        // Splitting further helps only while there are few units for each worker.
        const Schedule& s = candidate.schedule;
        const bool enough = s.runs[s.run_count - 1].end * cluster > 4 * sm_count;
        if (kind != Kind::kLinear || enough || c.max_k_blocks <= 4) break;
      }
    }
  }
  check(best.has_value(), "no compiled tile meets the planner's constraints");

  for (Grid& grid : std::span(best->schedule.grids, shapes.size())) {
    choose_band(grid, tiles(kind)[best->tile], sm_count / best->schedule.cluster);
    if (!constraints.band) continue;
    grid.band_of_rows = *constraints.band > 0;
    grid.band =
        std::min(std::abs(*constraints.band), grid.band_of_rows ? grid.units_m : grid.units_n);
  }
  return *best;
}

}  // namespace xops::gemm
