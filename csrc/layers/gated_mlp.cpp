#include "layers/gated_mlp.h"

#include "common/check.h"
#include "layers/linear_group.h"

namespace xops {
namespace {

using gemm::Gemm;

// Work that keeps no activations goes through the tokens in chunks. This many of them keep the
// GEMMs efficient, and make the cost of adding up weight gradients about 3% of a step.
int64_t efficient_tokens(int64_t h) { return std::max<int64_t>(8192, (1 << 25) / h); }

// Sets the H that the layers are computed with, and returns it.
int64_t widen(const Queue& queue, GatedMlp& mlp, int64_t tokens) {
  const int64_t h =
      queue.backend.hidden_width(tokens, mlp.gate.inputs, mlp.down.inputs, queue.dtype);
  return mlp.gate.outputs = mlp.up.outputs = mlp.down.inputs = h;
}

Matrix with_width(Matrix padded, int64_t width) {
  if (padded) padded.cols = width;
  return padded;
}

// The kernels take an activation's rows in whole 16-byte chunks. The forward leaves room for that,
// but a saved-tensor hook may have moved the values since.
Matrix readable(Queue& queue, const Matrix& kept, bool is_padded, int64_t width) {
  if (!kept || (kept.rows_aligned(16) && kept.cols % 8 == 0)) return kept;
  if (!is_padded || !kept.rows_aligned(16)) return queue.padded_copy(kept, kept.rows, width);
  const Matrix wide = with_width(kept, width);
  queue.zero(wide.slice_cols(kept.cols, width - kept.cols));
  return wide;
}

void run_gate(Queue& queue, const LinearGroup& inner, Activation activation,
              const MlpActivations& to) {
  Gemm product = inner.product(0, "gate, up, hidden", to.hidden);
  product.gate = {activation, inner.bias(1), to.gate, to.up};
  queue.run(product);
}

}  // namespace

void gated_mlp_forward(Queue& queue, GatedMlp mlp, const MlpForward& pass) {
  const MlpActivations& kept = pass.kept;
  // A chunk has one hidden matrix here and three in the backward, so it can be that much longer.
  const int64_t t = pass.x.rows, most = 3 * efficient_tokens(mlp.down.inputs);
  const int64_t length = kept.gate || kept.hidden ? t : chunk_length(t, most);
  const int64_t h = widen(queue, mlp, t);
  if (!pass.y) mlp.down.weight = {};
  LinearGroup inner(queue, std::array{mlp.gate, mlp.up},
                    {.forward = true, .gated = true, .fills_u = true});
  LinearGroup outer(queue, {&mlp.down, 1}, {.forward = bool(pass.y), .fills_u = true});
  queue.in_chunks(t, length, [&](const Chunk& chunk) {
    inner.begin_chunk(chunk, pass.u);
    outer.begin_chunk(chunk, pass.u);
    const Matrix hidden = kept.hidden ? with_width(kept.hidden, h) : queue.scratch(chunk.count, h);
    inner.set_input(chunk.of(pass.x));
    run_gate(queue, inner, mlp.activation,
             {with_width(kept.gate, h), with_width(kept.up, h), hidden});
    outer.set_input(hidden);
    if (!pass.y) return;
    Gemm down = outer.product(0, "y", chunk.of(pass.y));
    down.residual = chunk.of(pass.residual);
    queue.run(down);
  });
}

void gated_mlp_backward(Queue& queue, GatedMlp mlp, const MlpBackward& pass) {
  const MlpActivations& kept = pass.kept;
  const bool through_gate = pass.dx || mlp.gate.has_gradients() || mlp.up.has_gradients();
  const bool needs_hidden = mlp.down.needs_input();
  const bool recomputes = !kept.gate && !kept.hidden && (through_gate || needs_hidden);
  check(recomputes || through_gate == bool(kept.gate),
        "the saved activations are not those that the wanted gradients need");

  if (mlp.gate.dbias) queue.pool_scratch();  // for the parts of each bias's gradient

  // A running fp32 total of the weight gradients takes as much memory as 2D tokens' activations.
  const int64_t t = pass.dy.rows, most = efficient_tokens(mlp.down.inputs);
  const int64_t length = recomputes && t > most + 2 * mlp.gate.inputs ? chunk_length(t, most) : t;
  const int64_t h = widen(queue, mlp, t), chunks = ceil_div(t, length);
  LinearGroup inner(queue, std::array{mlp.gate, mlp.up},
                    {.forward = recomputes, .gated = true, .dx = bool(pass.dx), .chunks = chunks});
  LinearGroup outer(queue, {&mlp.down, 1}, {.dx = through_gate, .chunks = chunks});
  const Matrix u = queue.row_operand(pass.u);

  queue.in_chunks(t, length, [&](const Chunk& chunk) {
    const auto another = [&] { return queue.scratch(chunk.count, h); };
    const auto activation = [&](const Matrix& saved, bool is_needed) {
      return recomputes && is_needed ? another() : readable(queue, saved, kept.are_padded, h);
    };
    inner.begin_chunk(chunk, u);
    outer.begin_chunk(chunk, u);
    inner.set_input(chunk.of(pass.x));
    MlpActivations values{activation(kept.gate, through_gate), activation(kept.up, through_gate),
                          activation(kept.hidden, true)};
    if (recomputes) run_gate(queue, inner, mlp.activation, values);

    Gemm dhidden = outer.backward(std::array{chunk.of(pass.dy)}), dx;
    if (through_gate) {
      const bool in_place = recomputes || pass.may_overwrite;
      const Matrix dgate = in_place ? values.gate : another(),
                   dup = in_place ? values.up : another();
      dhidden.name = "dgate, dup";
      dhidden.out = dgate;
      dhidden.gate_grad = {
          .activation = mlp.activation,
          .gate = values.gate,
          .up = values.up,
          .dup = dup,
          .column_sums = {inner.take_bias_gradient(0), inner.take_bias_gradient(1)}};
      if (needs_hidden && !values.hidden) values.hidden = dhidden.gate_grad->hidden = another();
      queue.run(dhidden);
      dx = inner.backward(std::array{dgate, dup});
    }
    outer.set_input(values.hidden);
    LinearGroup::finish_backward({&outer, &inner}, dx, pass.dx, true);
  });
  inner.deliver_gradients();
  outer.deliver_gradients();
}

}  // namespace xops
