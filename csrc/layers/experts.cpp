#include "layers/experts.h"

#include "common/check.h"
#include "gemm/sm90/tensor_map.h"

namespace xops {
namespace {

using gemm::Gemm;
using gemm::Operand;

// The sorted copy of x that the weight's gradient reads would raise a step's peak. Above this size
// it is made a few columns at a time.
constexpr int64_t kMostWholeBytes = 32 << 20, kPieceColumns = 1024;
// A forward that keeps nothing goes through its tokens in chunks. Each has this much memory, or
// more if an expert would get fewer rows than keep its products efficient.
constexpr int64_t kChunkBytes = 1 << 30, kEfficientRows = 2048;
// To gather x in the GEMM's loads slows them by a tenth. Above this H, a sorted copy costs less.
constexpr int64_t kMostGatheringWidth = 1024;

// The matrix itself if all kernels can take its rows, and else a copy.
Matrix aligned(Queue& queue, const Matrix& m) {
  return !m || gemm::row_major(m) ? m : queue.padded_copy(m, m.rows, m.cols);
}

// The work of one pass over some tokens, in the order by expert.
class Sorted {
 public:
  Sorted(Queue& queue, const rowwise::Choices& choices) : queue_(queue), count_(choices.count()) {
    const int experts = choices.expert_count;
    queue.pool_scratch();
    routing = {choices,
               {experts, queue.array<int>(experts + 1)},
               queue.array<int>(count_),
               queue.array<int>(count_),
               queue.array<float>(count_)};
    for (int h = 0; h < RowGroups::kHeights; ++h) {
      const int64_t most = most_row_tiles(count_, experts, RowGroups::height(h));
      routing.groups.by_height[h] = {queue.array<RowTile>(most), queue.array<int>(1)};
    }
    queue.launch(rowwise::sort_choices, routing,
                 queue.array<int>(experts * rowwise::sort_blocks(count_)));
  }

  rowwise::Routing routing;

  Matrix new_rows(int64_t width) const { return queue_.scratch(count_, width); }

  Matrix spread(const Matrix& tokens, bool scored = false) const {
    const Matrix rows = new_rows(tokens.cols);
    queue_.launch(rowwise::spread_tokens, routing, tokens, scored, rows);
    return rows;
  }

  // The same as an operand that reads the tokens where they lie.
  Operand gathered(const Matrix& tokens) const {
    Operand rows = tokens;
    rows.rows = count_;
    rows.sources = routing.tokens;
    return rows;
  }

  // rows times each one's own `weight`'.
  Gemm product(const char* name, const Operand& rows, const Operand& weight,
               const Matrix& out) const {
    return {.name = name, .terms = {{rows, weight}}, .grouping = {&routing.groups}, .out = out};
  }

  // The same times the scale, for an adapter's u or v. It is absent if the factor is.
  Matrix thin_product(const char* name, const Matrix& rows, const Operand& factor,
                      float scale) const {
    if (!factor) return {};
    const Matrix wide = queue_.dense_scratch(count_, factor.rows, DType::kFloat32);
    const Matrix scaled = queue_.dense_scratch(count_, factor.rows, queue_.dtype);
    queue_.run(product(name, rows, factor, wide));
    queue_.copy(wide, scaled, scale);
    queue_.release(wide);
    return scaled;
  }

  Gemm forward(const char* name, const ExpertLinear& layer, const Operand& x,
               const Matrix& out) const {
    Gemm whole = product(name, x, layer.weight, out);
    whole.lora = {{thin_product("u", x, layer.a, layer.scale), layer.b}};
    whole.bias = layer.bias;
    return whole;
  }

  Matrix v_of(const ExpertLinear& layer, const Matrix& dy) const {
    return thin_product("v", dy, layer.b.t(), layer.scale);
  }

  Gemm backward(const char* name, const ExpertLinear& layer, const Matrix& dy, const Matrix& v,
                const Matrix& dx) const {
    Gemm whole = product(name, dy, layer.weight.t(), dx);
    whole.lora = {{v, layer.a.t()}};
    return whole;
  }

  // Each expert's dy' x, or its transpose.
  Gemm outer_product(const Matrix& dy, const Matrix& x, bool transposed) const {
    return {.terms = {{(transposed ? x : dy).t(), (transposed ? dy : x).t()}},
            .grouping = {&routing.groups, true}};
  }

  void parameter_gradients(const ExpertLinear& layer, const Matrix& dy, const Matrix& v,
                           const Matrix& x) const {
    const auto compute = [&](const Result& result, const Matrix& left, const Matrix& right) {
      if (result) queue_.run(outer_product(left, right, layer.transposed), result);
    };
    compute(layer.da, v, x);
    if (layer.db) compute(layer.db, dy, thin_product("u", x, layer.a, layer.scale));
    compute(layer.dweight, dy, x);
  }

  void bias_gradient(const Result& result, const Matrix& dy, bool of_tokens) const {
    if (result) queue_.launch(rowwise::sum_by_expert, routing, dy, of_tokens, queue_.place(result));
  }

  void gate_kernel(rowwise::ExpertGateArgs args) const {
    args.rows_in_use = routing.groups.offsets + routing.groups.count;
    queue_.launch(rowwise::expert_gate, args);
  }

 private:
  Queue& queue_;
  const int64_t count_;
};

bool is_in_epilogue(const Queue& queue, const ExpertGate& gate) {
  return queue.backend.fuses_groups && gate.is_plain();
}

// Splits the B of a term into the gate's rows and up's.
void split_rows(gemm::Term& term, int64_t h) {
  if (!term.a) return;
  term.up_b = term.b;
  static_cast<Matrix&>(term.up_b) = term.b.slice_rows(h, h);
  term.b.rows = h;
}

// `gate_up` is optional.
void compute_hidden(Queue& queue, const Sorted& sorted, const Experts& experts, const Matrix& x,
                    Matrix gate_up, const Matrix& hidden) {
  const int64_t h = experts.down.weight.cols;
  const bool is_fused = hidden && is_in_epilogue(queue, experts.gate);
  const bool gathers = is_fused && h <= kMostGatheringWidth && !experts.gate_up.a &&
                       x.row_stride <= gemm::kMaxGatheredStride;
  const Operand rows = gathers ? sorted.gathered(x) : Operand(sorted.spread(x));
  if (!is_fused) {
    const Matrix both = gate_up ? gate_up : sorted.new_rows(2 * h);
    queue.run(sorted.forward("gate, up", experts.gate_up, rows, both));
    if (hidden) sorted.gate_kernel({.gate = experts.gate, .gate_up = both, .hidden = hidden});
    if (!gate_up) queue.release(both);
  } else {
    Gemm product = sorted.forward("gate, up, hidden", experts.gate_up, rows, hidden);
    split_rows(product.terms[0], h);
    split_rows(product.lora, h);
    product.bias = experts.gate_up.bias.slice_cols(0, h);
    product.gate = {experts.gate.activation, experts.gate_up.bias.slice_cols(h, h),
                    gate_up.slice_cols(0, h), gate_up.slice_cols(h, h)};
    queue.run(product);
  }
  if (!gathers) queue.release(rows);
}

// With the scores applied after the down projection, their gradient comes at no cost. But in fp16,
// dy's products can overflow without the scores, and the hidden values can underflow with them. So
// there the scores go on dy, as in eager PyTorch, and their gradient takes the results again.
bool scores_go_on_dy(const Queue& queue) { return queue.dtype == DType::kFloat16; }

// Computes the gradients of the scores and of the down projection's weight and factors, and fills
// `dgate_up` if it is there.
void through_down(Queue& queue, const Sorted& sorted, const Experts& experts,
                  const Matrix& dy_of_tokens, const Result& dscores, const Matrix& gate_up,
                  const Matrix& dgate_up) {
  const ExpertLinear& down = experts.down;
  const int64_t h = down.weight.cols, count = experts.choices.count();
  const bool scores_dy = scores_go_on_dy(queue);
  const float* late_scores = scores_dy ? nullptr : sorted.routing.scores;
  const Matrix dy = sorted.spread(dy_of_tokens, scores_dy);
  const Matrix v = dgate_up || down.da ? sorted.v_of(down, dy) : Matrix{};
  const Matrix sums = dscores && !scores_dy ? queue.scratch(1, count, DType::kFloat32) : Matrix{};
  const bool is_fused = dgate_up && is_in_epilogue(queue, experts.gate);
  const bool needs_hidden = down.needs_input() || (dscores && scores_dy);
  // The hidden values times any late scores, which take the place of an unfused dhidden.
  const Matrix hidden = needs_hidden || !is_fused ? sorted.new_rows(h) : Matrix{};

  if (dgate_up) {
    Gemm product =
        sorted.backward("dgate, dup", down, dy, v, is_fused ? dgate_up.slice_cols(0, h) : hidden);
    if (is_fused) {
      product.gate_grad = {.activation = experts.gate.activation,
                           .gate = gate_up.slice_cols(0, h),
                           .up = gate_up.slice_cols(h, h),
                           .dup = dgate_up.slice_cols(h, h),
                           .hidden = hidden,
                           .scores = late_scores,
                           .score_gradients = sums};
    }
    queue.run(product);
  }
  if (!is_fused) {
    sorted.gate_kernel({.gate = experts.gate,
                        .gate_up = gate_up,
                        .hidden = needs_hidden ? hidden : Matrix{},
                        .scores = late_scores,
                        .dhidden = dgate_up ? hidden : Matrix{},
                        .dgate_up = dgate_up,
                        .score_gradients = static_cast<float*>(sums.data)});
  }
  sorted.parameter_gradients(down, dy, v, hidden);
  queue.release(dy);
  if (dscores) {
    const Matrix results = sums ? Matrix{} : sorted.new_rows(down.weight.rows);
    if (results) queue.run(sorted.forward("y", down, hidden, results));
    queue.launch(
        rowwise::score_gradients,
        rowwise::ScoreGradients{sorted.routing, dy_of_tokens, results,
                                static_cast<float*>(sums.data), down.bias, queue.place(dscores)});
    queue.release(results);
  }
  for (const Matrix& done : {v, hidden}) queue.release(done);
}

void through_gate_up(Queue& queue, const Sorted& sorted, const ExpertLinear& layer,
                     const ExpertsBackward& pass, const Matrix& x, const Matrix& dgate_up) {
  const int64_t d = layer.weight.cols;
  const Matrix v = pass.dx || layer.da ? sorted.v_of(layer, dgate_up) : Matrix{};
  if (pass.dx) {
    const Matrix rows = sorted.new_rows(d);
    queue.run(sorted.backward(pass.dx.name, layer, dgate_up, v, rows));
    queue.launch(rowwise::collect_tokens, sorted.routing, rows, false, queue.place(pass.dx));
    queue.release(rows);
  }
  sorted.bias_gradient(layer.dbias, dgate_up, false);
  if (!layer.needs_input()) return;
  // PyTorch's product would have to copy each piece into the result.
  if (layer.a || layer.transposed || !queue.backend.fuses_groups ||
      2 * d * dgate_up.rows <= kMostWholeBytes)
    return sorted.parameter_gradients(layer, dgate_up, v, sorted.spread(x));
  queue.in_chunks(d, chunk_length(d, kPieceColumns), [&](const Chunk& columns) {
    Gemm piece = sorted.outer_product(dgate_up, sorted.spread(columns.of(x.t()).t()), false);
    piece.name = layer.dweight.name;
    piece.out = columns.of(queue.place(layer.dweight).t()).t();
    queue.run(piece);
  });
}

rowwise::StackedLinear stacked(const ExpertLinear& layer) {
  return {layer.weight, layer.weight.group_stride, layer.bias};
}

}  // namespace

void experts_forward(Queue& queue, const Experts& experts, const ExpertsForward& pass) {
  const Matrix &x = pass.x, &y = pass.y;
  const int64_t t = experts.choices.scores.rows;
  const int64_t h = experts.down.weight.cols, k = experts.choices.per_token();
  const int64_t row_bytes = 2 * (std::max(x.cols, y.cols) + h);
  const int64_t most_rows =
      std::max(kChunkBytes / row_bytes, kEfficientRows * experts.choices.expert_count);
  const int64_t length = pass.kept || pass.hidden ? t : chunk_length(t, ceil_div(most_rows, k));
  queue.in_chunks(t, length, [&](const Chunk& chunk) {
    const Sorted sorted(queue, experts.choices.of_tokens(chunk.first, chunk.count));
    const Matrix hidden = pass.hidden ? aligned(queue, pass.hidden) : sorted.new_rows(h);
    if (x) compute_hidden(queue, sorted, experts, aligned(queue, chunk.of(x)), pass.kept, hidden);
    if (!y) return;
    const Matrix rows = sorted.new_rows(y.cols);
    queue.run(sorted.forward("y", experts.down, hidden, rows));
    queue.launch(rowwise::collect_tokens, sorted.routing, rows, true, chunk.of(y));
  });
}

void stream_experts(Queue& queue, const Experts& experts, const Matrix& x, const Matrix& y) {
  queue.launch(
      rowwise::stream_experts,
      rowwise::StreamedExperts{experts.choices, experts.gate, stacked(experts.gate_up),
                               stacked(experts.down), aligned(queue, x), y,
                               queue.scratch(experts.choices.count(), experts.down.weight.cols)});
}

void experts_backward(Queue& queue, const Experts& experts, const ExpertsBackward& pass) {
  const bool below_gate = pass.dx || experts.gate_up.has_gradients();
  const bool through_gate = below_gate || (pass.dscores && !scores_go_on_dy(queue));
  const int64_t width = experts.gate_up.weight.rows;
  const bool needs_gate = below_gate || pass.dscores || experts.down.needs_input();
  check(pass.x || !(experts.gate_up.needs_input() || (needs_gate && !pass.kept)),
        "an input that the call needs is None");
  const Sorted sorted(queue, experts.choices);
  const Matrix x = aligned(queue, pass.x);

  Matrix gate_up = aligned(queue, pass.kept);
  if (!gate_up && needs_gate)
    compute_hidden(queue, sorted, experts, x, gate_up = sorted.new_rows(width), {});
  const bool in_place = pass.may_overwrite || gate_up.data != pass.kept.data;
  const Matrix dgate_up = !through_gate ? Matrix{} : in_place ? gate_up : sorted.new_rows(width);
  const Matrix dy = aligned(queue, pass.dy);
  if (needs_gate) through_down(queue, sorted, experts, dy, pass.dscores, gate_up, dgate_up);
  sorted.bias_gradient(experts.down.dbias, dy, true);
  if (below_gate) through_gate_up(queue, sorted, experts.gate_up, pass, x, dgate_up);
}

}  // namespace xops
