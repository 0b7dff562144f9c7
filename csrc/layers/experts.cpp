#include "layers/experts.h"

#include "common/check.h"

namespace xops {
namespace {

using gemm::Gemm;

// The sorted copy of x that the weight's gradient reads would raise a step's peak. Above this size
// it is made a few columns at a time.
constexpr int64_t kMostWholeBytes = 32 << 20, kPieceColumns = 1024;
// A forward that keeps nothing goes through its tokens in chunks. Each has this much memory, or
// more if an expert would get fewer rows than keep its products efficient.
constexpr int64_t kChunkBytes = 1 << 30, kEfficientRows = 2048;

// The work of one pass over some tokens, in the order by expert.
class Sorted {
 public:
  Sorted(Queue& queue, const rowwise::Choices& choices) : queue_(queue), count_(choices.count()) {
    const int experts = choices.expert_count;
    queue.pool_scratch();
    routing = {choices,
               {experts, queue.array<int>(experts + 1)},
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

  // rows times each one's own `weight`'.
  Gemm product(const char* name, const Matrix& rows, const gemm::Operand& weight,
               const Matrix& out) const {
    return {.name = name, .terms = {{rows, weight}}, .grouping = {&routing.groups}, .out = out};
  }

  // The same times the scale, for an adapter's u or v. It is absent if the factor is.
  Matrix thin_product(const char* name, const Matrix& rows, const gemm::Operand& factor,
                      float scale) const {
    if (!factor) return {};
    const Matrix wide = queue_.dense_scratch(count_, factor.rows, DType::kFloat32);
    const Matrix scaled = queue_.dense_scratch(count_, factor.rows, queue_.dtype);
    queue_.run(product(name, rows, factor, wide));
    queue_.copy(wide, scaled, scale);
    queue_.release(wide);
    return scaled;
  }

  Gemm forward(const char* name, const ExpertLinear& layer, const Matrix& x,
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
  void outer_product(const char* name, const Matrix& dy, const Matrix& x, bool transposed,
                     const Matrix& out) const {
    queue_.run({.name = name,
                .terms = {{(transposed ? x : dy).t(), (transposed ? dy : x).t()}},
                .grouping = {&routing.groups, true},
                .out = out});
  }

  void parameter_gradients(const ExpertLinear& layer, const Matrix& dy, const Matrix& v,
                           const Matrix& x) const {
    const auto compute = [&](const Result& result, const Matrix& left, const Matrix& right) {
      if (result) outer_product(result.name, left, right, layer.transposed, queue_.place(result));
    };
    compute(layer.da, v, x);
    if (layer.db) compute(layer.db, dy, thin_product("u", x, layer.a, layer.scale));
    compute(layer.dweight, dy, x);
  }

  void bias_gradient(const Result& result, const Matrix& dy, bool scored) const {
    if (result) queue_.launch(rowwise::sum_by_expert, routing, dy, scored, queue_.place(result));
  }

  void gate_kernel(rowwise::ExpertGateArgs args) const {
    args.rows_in_use = routing.groups.offsets + routing.groups.count;
    queue_.launch(rowwise::expert_gate, args);
  }

 private:
  Queue& queue_;
  const int64_t count_;
};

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
  const Matrix rows = sorted.spread(x);
  if (!hidden || !experts.gate.is_plain()) {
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
  queue.release(rows);
}

// The gradients of the down projection's weight and factors, with the scores on dy.
void down_gradients_from_scored_dy(Queue& queue, const Sorted& sorted, const Experts& experts,
                                   const Matrix& dy_of_tokens, const Matrix& gate_up) {
  const ExpertLinear& down = experts.down;
  const Matrix dy = sorted.spread(dy_of_tokens, true), hidden = sorted.new_rows(down.weight.cols);
  const Matrix v = down.da ? sorted.v_of(down, dy) : Matrix{};
  sorted.gate_kernel({.gate = experts.gate, .gate_up = gate_up, .hidden = hidden});
  sorted.parameter_gradients(down, dy, v, hidden);
  for (const Matrix& done : {dy, v, hidden}) queue.release(done);
}

// Computes the down projection's gradients and the scores', and fills `dgate_up` if it is there.
void through_down(Queue& queue, const Sorted& sorted, const Experts& experts,
                  const ExpertsBackward& pass, const Matrix& gate_up, const Matrix& dgate_up) {
  const ExpertLinear& down = experts.down;
  const int64_t h = down.weight.cols, count = experts.choices.count();
  const float* scores = sorted.routing.scores;
  const Matrix dy_of_tokens = queue.row_operand(pass.dy);
  // The down projection's gradients come at no cost from the hidden values times their scores. But
  // in fp16 a small score makes that product underflow, and no loss scale prevents it.
  const bool scores_hidden = down.needs_input() && queue.dtype != DType::kFloat16;
  if (down.needs_input() && !scores_hidden)
    down_gradients_from_scored_dy(queue, sorted, experts, dy_of_tokens, gate_up);
  if (!dgate_up && !scores_hidden && !down.dbias) return;

  const Matrix dy = sorted.spread(dy_of_tokens);
  const Matrix v = dgate_up || (scores_hidden && down.da) ? sorted.v_of(down, dy) : Matrix{};
  const Matrix dscores = pass.dscores ? queue.scratch(1, count, DType::kFloat32) : Matrix{};
  const bool is_fused = dgate_up && experts.gate.is_plain();
  // The hidden values times their scores, which take the place of an unfused dhidden.
  const Matrix hidden = scores_hidden || (dgate_up && !is_fused) ? sorted.new_rows(h) : Matrix{};

  if (dgate_up) {
    Gemm product =
        sorted.backward("dgate, dup", down, dy, v, is_fused ? dgate_up.slice_cols(0, h) : hidden);
    if (is_fused) {
      product.gate_grad = {.activation = experts.gate.activation,
                           .gate = gate_up.slice_cols(0, h),
                           .up = gate_up.slice_cols(h, h),
                           .dup = dgate_up.slice_cols(h, h),
                           .hidden = hidden,
                           .scores = scores,
                           .score_gradients = dscores};
    }
    queue.run(product);
  }
  if (hidden && !is_fused) {
    sorted.gate_kernel({.gate = experts.gate,
                        .gate_up = gate_up,
                        .hidden = scores_hidden ? hidden : Matrix{},
                        .scores = scores,
                        .dhidden = dgate_up ? hidden : Matrix{},
                        .dgate_up = dgate_up,
                        .score_gradients = static_cast<float*>(dscores.data)});
  }
  if (dscores && down.bias) {
    gemm::Operand biases = down.bias.slice_rows(0, 1);
    biases.group_stride = down.bias.row_stride;
    Gemm product = sorted.product(pass.dscores.name, dy, biases, dscores.t());
    product.accumulate = true;
    queue.run(product);
  }
  if (dscores)
    queue.launch(rowwise::unsort, sorted.routing, static_cast<float*>(dscores.data),
                 queue.place(pass.dscores));
  sorted.bias_gradient(down.dbias, dy, true);
  if (scores_hidden) sorted.parameter_gradients(down, dy, v, hidden);
  for (const Matrix& done : {dy, v, hidden}) queue.release(done);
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
  if (layer.a || layer.transposed || 2 * d * dgate_up.rows <= kMostWholeBytes)
    return sorted.parameter_gradients(layer, dgate_up, v, sorted.spread(x));
  queue.in_chunks(d, chunk_length(d, kPieceColumns), [&](const Chunk& columns) {
    sorted.outer_product(layer.dweight.name, dgate_up, sorted.spread(columns.of(x.t()).t()), false,
                         columns.of(queue.place(layer.dweight).t()).t());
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
    const Matrix hidden = pass.hidden ? queue.row_operand(pass.hidden) : sorted.new_rows(h);
    if (x)
      compute_hidden(queue, sorted, experts, queue.row_operand(chunk.of(x)), pass.kept, hidden);
    if (!y) return;
    const Matrix rows = sorted.new_rows(y.cols);
    queue.run(sorted.forward("y", experts.down, hidden, rows));
    queue.launch(rowwise::collect_tokens, sorted.routing, rows, true, chunk.of(y));
  });
}

void stream_experts(Queue& queue, const Experts& experts, const Matrix& x, const Matrix& y) {
  queue.launch(rowwise::stream_experts,
               rowwise::StreamedExperts{
                   experts.choices, experts.gate, stacked(experts.gate_up), stacked(experts.down),
                   x.rows_aligned(16) ? x : queue.padded_copy(x, x.rows, x.cols), y,
                   queue.scratch(experts.choices.count(), experts.down.weight.cols)});
}

void experts_backward(Queue& queue, const Experts& experts, const ExpertsBackward& pass) {
  const bool below_gate = pass.dx || experts.gate_up.has_gradients();
  const bool through_gate = below_gate || pass.dscores;
  const int64_t width = experts.gate_up.weight.rows;
  const bool needs_gate = through_gate || experts.down.needs_input();
  check(pass.x || !(experts.gate_up.needs_input() || (needs_gate && !pass.kept)),
        "an input that the call needs is None");
  const Sorted sorted(queue, experts.choices);
  const Matrix x = queue.row_operand(pass.x);

  Matrix gate_up = queue.row_operand(pass.kept);
  if (!gate_up && needs_gate)
    compute_hidden(queue, sorted, experts, x, gate_up = sorted.new_rows(width), {});
  const bool in_place = pass.may_overwrite || gate_up.data != pass.kept.data;
  const Matrix dgate_up = !through_gate ? Matrix{} : in_place ? gate_up : sorted.new_rows(width);
  if (through_gate || experts.down.has_gradients())
    through_down(queue, sorted, experts, pass, gate_up, dgate_up);
  if (below_gate) through_gate_up(queue, sorted, experts.gate_up, pass, x, dgate_up);
}

}  // namespace xops
