#include <array>
#include <utility>

#include "gemm/tensor_map.h"
#include "ops/steps.h"

namespace xops {

namespace {

template <class Args>
std::array<gemm::Shape, gemm::kMaxProblems> shapes_of(std::span<const Args> problems) {
  std::array<gemm::Shape, gemm::kMaxProblems> shapes;
  for (size_t p = 0; p < problems.size(); ++p) shapes.at(p) = gemm::shape_of(problems[p]);
  return shapes;
}

template <class Args>
gemm::Plan plan(std::span<const Args> problems, const Stream& stream) {
  return gemm::cached_plan(Args::kKind, {shapes_of(problems).data(), problems.size()},
                           stream.device.sm_count);
}

}  // namespace

bool HopperSteps::can_read(const Matrix& matrix) const { return gemm::addressable(matrix); }

// Room for `count` fp32 terms of `total`, one below the other, which finish() adds up.
Matrix HopperSteps::partial_sums(int64_t count, const Matrix& total, bool accumulate) {
  if (!total) return {};
  const Matrix parts = call_.scratch(count * total.rows, total.cols, DType::kFloat32);
  sums_.push_back(
      {parts.slice_rows(0, total.rows), count, total.rows * parts.row_stride, total, accumulate});
  return parts;
}

void HopperSteps::gate_up(const gemm::GateUpArgs& args, Activation activation) {
  flush();
  gemm::run(args, activation, plan(std::span(&args, 1), call_.stream()), call_.stream());
}

void HopperSteps::gate_up_grad(const gemm::GateUpGradArgs& wanted, Activation activation) {
  flush();
  const gemm::Plan chosen = plan(std::span(&wanted, 1), call_.stream());
  const gemm::Tile& tile = gemm::tiles(gemm::Kind::kGateUpGrad)[chosen.tile];
  const int64_t parts = round_up(wanted.dy.rows, tile.m) / tile.warpgroup_rows();
  gemm::GateUpGradArgs args = wanted;
  for (Matrix& sums : args.column_sums) sums = partial_sums(parts, sums);
  gemm::run(args, activation, chosen, call_.stream());
}

template <class Args>
void HopperSteps::products(std::span<const Args> wanted) {
  flush();
  const gemm::Plan chosen = plan(wanted, call_.stream());
  Args problems[gemm::kMaxProblems];
  for (size_t p = 0; p < wanted.size(); ++p) {
    gemm::LinearArgs& args = problems[p] = wanted[p];
    const int splits = chosen.schedule.grids[p].splits;
    const int64_t sum_parts =
        splits * ceil_div(args.out.cols, gemm::tiles(Args::kKind)[chosen.tile].n);
    if (sum_parts > 1) args.a_sum = partial_sums(sum_parts, args.a_sum);
    if (splits > 1)
      args.out = partial_sums(splits, args.out, std::exchange(args.accumulate, false));
  }
  gemm::run(std::span<const Args>(problems, wanted.size()), chosen, call_.stream());
}

void HopperSteps::linear(std::span<const gemm::LinearArgs> problems) { products(problems); }

void HopperSteps::live_linear(const gemm::LiveArgs& args) {
  const size_t before = call_.scratch_count();
  products(std::span(&args, 1));
  finish();
  call_.release_since(before);
}

SoftmaxTiles HopperSteps::softmax(gemm::SoftmaxArgs args, bool with_statistics) {
  flush();
  const gemm::Plan chosen = plan<gemm::SoftmaxArgs>({&args, 1}, call_.stream());
  const int tile_cols = gemm::tiles(args.kKind)[chosen.tile].n;
  const int64_t count = ceil_div(args.weight.rows, tile_cols) * args.x.rows;
  args.partials = call_.array<PartialSoftmax>(count);
  if (with_statistics) args.statistics = call_.array<PartialStatistics>(count);
  gemm::run(args, chosen, call_.stream());
  return {args.partials, args.statistics, tile_cols};
}

size_t HopperSteps::next_batch(std::span<const gemm::LinearArgs> problems,
                               bool frees_memory) const {
  return gemm::next_launch_size({shapes_of(problems).data(), problems.size()},
                                call_.stream().device.sm_count, frees_memory);
}

void HopperSteps::complete(const Matrix& m) {
  const auto inside = [&](const rowwise::Sum& sum) {
    return sum.to.data >= m.data && sum.to.data < m.slice_rows(m.rows, 0).data;
  };
  if (std::ranges::any_of(sums_, inside)) finish();
}

void HopperSteps::finish() {
  if (!sums_.empty()) rowwise::sum(std::exchange(sums_, {}), call_.stream());
}

}  // namespace xops
