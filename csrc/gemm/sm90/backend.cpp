// Plans and launches the fused GEMM.
#include <array>
#include <utility>

#include "common/check.h"
#include "gemm/queue.h"
#include "gemm/sm90/launch_record.h"
#include "gemm/sm90/table.h"
#include "gemm/sm90/tensor_map.h"

namespace xops::gemm {
namespace {

// The index in the table, or its size.
size_t find_row(Parts parts) {
  const auto takes = [&](const Combination& c) { return parts.match(c.required, c.optional); };
  return std::ranges::find_if(kTable, takes) - kTable.begin();
}

Shape shape_of(const Gemm& g) {
  const auto k_blocks = [](const Term& term) { return ceil_div(term.a.cols, kTileK); };
  const Term& first = g.terms[0];
  Shape shape{first.a.rows, first.b.rows, k_blocks(g.lora) * (g.lora.masks ? 2 : 1)};
  for (const Term& term : g.terms) shape.k_blocks += k_blocks(term);
  shape.transposed_b = g.grouping.is_k || !row_major(first.b);
  shape.groups = g.grouping ? g.grouping.rows->count : 0;
  shape.groups_divide_k = g.grouping.is_k;
  shape.gathers_a = first.a.sources;
  shape.dynamic_m = g.extent && !g.extent.is_k && !g.softmax;
  shape.float_out = !g.softmax && g.out.dtype == DType::kFloat32;
  shape.masking = g.lora.masks      ? Masking::kTerm
                  : first.a.dropout ? Masking::kOperand
                                    : Masking::kNone;
  return shape;
}

std::array<Shape, kMaxProblems> shapes_of(std::span<const Gemm> batch) {
  std::array<Shape, kMaxProblems> shapes;
  for (size_t p = 0; p < batch.size(); ++p) shapes.at(p) = shape_of(batch[p]);
  return shapes;
}

// Some results come in parts, one below the other, which the queue adds up later: `out` for each
// part of K, `a_sums` for each of those and each column of tiles, a gate's column sums for each
// warpgroup's rows, and its scores' gradients for each 64 columns.
void split_results(Queue& queue, Gemm& g, const Tile& tile, int splits) {
  const int64_t m = g.terms[0].a.rows, tiles_n = ceil_div(g.terms[0].b.rows, tile.n);
  if (splits * tiles_n > 1) g.a_sums = queue.partial_sums(splits * tiles_n, g.a_sums);
  if (splits > 1 && !g.grouping)
    g.out = queue.partial_sums(splits, g.out, std::exchange(g.accumulate, false));
  if (g.gate_grad) {
    for (Matrix& sums : g.gate_grad->column_sums)
      sums = queue.partial_sums(round_up(m, tile.m) / tile.warpgroup_rows(), sums);
    Matrix& of_scores = g.gate_grad->score_gradients;
    of_scores = queue.partial_sums(tiles_n * tile.n / 64, of_scores);
  }
  if (g.softmax) {
    SoftmaxTiles& tiles = *g.softmax->tiles = {.cols = tile.n};
    tiles.partials = queue.array<PartialSoftmax>(tiles_n * m);
    if (g.softmax->with_statistics) tiles.statistics = queue.array<PartialStatistics>(tiles_n * m);
  }
}

// The epilogue needs the whole sum, and rows of whole 16-byte chunks.
bool can_add_residual(const Gemm& g) {
  return g.residual && g.out.dtype == g.dtype() && g.out.cols % 8 == 0 && g.out.rows_aligned(16) &&
         row_major(g.residual) && g.residual.row_stride < kMaxExtent;
}

class Sm90 final : public Backend {
 public:
  constexpr Sm90() : Backend({kMaxExtent, "2^28", false, kTileK, false, true}) {}

  bool supports(Parts parts, DType dtype) const override {
    const size_t row = find_row(parts);
    return row < kTable.size() &&
           (dtype == DType::kBFloat16 || (dtype == DType::kFloat16 && kTable[row].takes_fp16));
  }

  bool reads_by_rows(const Matrix& matrix) const override { return row_major(matrix); }

  size_t batch_size(const Queue& queue, std::span<const Gemm> products,
                    bool frees_memory) const override {
    return next_launch_size({shapes_of(products).data(), products.size()},
                            queue.stream.device.sm_count, frees_memory);
  }

  void run(Queue& queue, std::span<const Gemm> wanted) const override {
    const Kind kind = kTable[find_row(parts_of(wanted[0]))].kind;
    const size_t count = wanted.size();
    const auto shapes = shapes_of(wanted);
    const Plan plan = cached_plan(kind, {shapes.data(), count}, queue.stream.device.sm_count);
    thread_local std::vector<Gemm> batch;  // which spares each launch an allocation on the host
    batch.assign(wanted.begin(), wanted.end());
    for (size_t p = 0; p < count; ++p) {
      split_results(queue, batch[p], tiles(kind)[plan.tile], plan.schedule.grids[p].splits);
      if (count > 1 || !can_add_residual(batch[p])) batch[p].residual = {};
    }
    const size_t row = find_row(parts_of(batch[0]));
    for (size_t p = 1; p < count; ++p)
      check(find_row(parts_of(batch[p])) == row, "a launch's products need different kernels");
    if (queue.record) {
      Launch& launch = queue.record->emplace_back(kind, plan);
      launch.shapes.assign(shapes.begin(), shapes.begin() + count);
      for (const Gemm& g : batch) launch.names.push_back(g.name);
    } else {
      launchers[row][int(wanted[0].dtype())](batch, plan, queue.stream);
    }
    for (size_t p = 0; p < count; ++p) {
      if (wanted[p].residual && !batch[p].residual) queue.add(wanted[p].residual, wanted[p].out);
    }
    // The loss has a limit on its memory, which leaves room for the parts of one product.
    if (kind == Kind::kDynamic) queue.settle();
  }
};

constexpr Sm90 kBackend;

}  // namespace

const Backend& sm90_backend() { return kBackend; }

bool has_sm90_kernels() { return launchers[0][int(DType::kBFloat16)]; }

}  // namespace xops::gemm
