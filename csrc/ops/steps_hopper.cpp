#include "gemm/tensor_map.h"
#include "ops/steps.h"

namespace xops {

template <class Args>
gemm::Plan HopperSteps::plan(std::span<const Args> problems) const {
  gemm::Shape shapes[gemm::kMaxProblems];
  for (size_t p = 0; p < problems.size(); ++p) shapes[p] = gemm::shape_of(problems[p]);
  return gemm::cached_plan(Args::kKind, {shapes, problems.size()}, call_.stream().device.sm_count);
}

// Room for `count` fp32 terms of `total`, one below the other, which finish() adds up.
Matrix HopperSteps::partial_sums(int64_t count, int64_t rows_each, const Matrix& total,
                                 bool accumulate) {
  if (!total) return {};
  const Matrix parts = call_.scratch(count * rows_each, total.cols, DType::kFloat32);
  sums_.push_back(
      {parts.slice_rows(0, total.rows), count, rows_each * parts.row_stride, total, accumulate});
  return parts;
}

void HopperSteps::gate_up(const gemm::GateUpArgs& args, Activation activation) {
  gemm::run(args, activation, plan(std::span(&args, 1)), call_.stream());
}

void HopperSteps::gate_up_grad(const gemm::GateUpGradArgs& wanted, Activation activation) {
  const gemm::Plan chosen = plan(std::span(&wanted, 1));
  const int rows = gemm::tiles(gemm::Kind::kGateUpGrad)[chosen.tile].warpgroup_rows();
  gemm::GateUpGradArgs args = wanted;
  for (Matrix& sums : args.column_sums) sums = partial_sums(ceil_div(args.dy.rows, rows), 1, sums);
  gemm::run(args, activation, chosen, call_.stream());
}

void HopperSteps::linear(std::span<const gemm::LinearArgs> wanted) {
  if (wanted.empty()) return;
  const gemm::Plan chosen = plan(wanted);
  const gemm::Tile& tile = gemm::tiles(gemm::Kind::kLinear)[chosen.tile];
  gemm::LinearArgs problems[gemm::kMaxProblems];
  for (size_t p = 0; p < wanted.size(); ++p) {
    gemm::LinearArgs& args = problems[p] = wanted[p];
    const gemm::Grid& grid = chosen.schedule.grids[p];
    if (grid.splits > 1 || (args.accumulate && !gemm::storable(args.out))) {
      args.out =
          partial_sums(grid.splits, gemm::rows_per_split(tile, grid), args.out, args.accumulate);
      args.accumulate = false;
      args.a_sum = partial_sums(grid.splits, 1, args.a_sum);
    } else if (!gemm::storable(args.out)) {
      args.out = call_.scratch(args.out.rows, args.out.cols, args.out.dtype);
      copies_.push_back({args.out, wanted[p].out});
    }
  }
  gemm::run({problems, wanted.size()}, chosen, call_.stream());
}

bool HopperSteps::can_separate(std::span<const gemm::LinearArgs> problems, size_t count) const {
  if (count == 0 || count == problems.size()) return true;
  return gemm::can_separate(plan(problems), plan(problems.first(count)),
                            plan(problems.subspan(count)));
}

void HopperSteps::finish() {
  rowwise::sum(sums_, call_.stream());
  rowwise::copy(copies_, call_.stream());
  sums_.clear();
  copies_.clear();
}

}  // namespace xops
