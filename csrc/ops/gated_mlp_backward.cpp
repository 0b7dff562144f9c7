#include "ops/gated_mlp.h"
#include "ops/gradients.h"

namespace xops {
namespace {

constexpr int kBelowHidden = bit(kX) | bit(kW1) | bit(kW2) | bit(kB1) | bit(kB2);

// One chunk of tokens. Whatever no wanted gradient needs may be absent.
struct Chunk {
  int64_t index, first_token;
  gemm::GateUpArgs forward;  // with gate and up, or the hidden values, or all three
  Matrix dy, w3;
  Matrix dgate, dup;
  gemm::LowRank dhidden_term, dx_term;
};

// Fills in dgate and dup, and the hidden values if they are needed.
void through_activation(Call& call, Steps& steps, Chunk& c, Gradients& grads, bool overwrite,
                        bool needs_hidden, Activation activation) {
  const Matrix gate = c.forward.gate, up = c.forward.up;
  const auto another = [&] { return call.scratch(gate.rows, gate.cols, gate.dtype); };
  c.dgate = overwrite ? gate : another();
  c.dup = overwrite ? up : another();
  gemm::GateUpGradArgs args{c.dy, c.w3, gate, up, c.dgate, c.dup};
  args.low_rank = c.dhidden_term;
  if (needs_hidden && !c.forward.hidden) c.forward.hidden = args.hidden = another();
  args.column_sums[0] = grads.target(kB1, c.index);
  args.column_sums[1] = grads.target(kB2, c.index);
  steps.gate_up_grad(args, activation);
}

void through_projections(Call& call, Steps& steps, const Chunk& c, Gradients& grads) {
  const gemm::GateUpArgs& f = c.forward;
  const Matrix db3 = grads.target(kB3, c.index);
  if (db3 && !grads.wants(kW3)) steps.sum_columns(c.dy, db3);

  gemm::LinearArgs products[gemm::kMaxProblems];
  Input inputs[gemm::kMaxProblems];
  size_t count = 0;
  const auto want = [&](Input input, const gemm::LinearArgs& args) {
    if (!grads.wants(input)) return;
    products[count] = args;
    products[count].out.dtype = grads.target_dtype(input);
    inputs[count++] = input;
  };
  const bool add = c.index > 0;
  want(kW3, {.terms = {{c.dy.t(), f.hidden.t()}}, .a_sum = db3, .accumulate = add});
  want(kW1, {.terms = {{c.dgate.t(), f.x.t()}}, .accumulate = add});
  want(kW2, {.terms = {{c.dup.t(), f.x.t()}}, .accumulate = add});
  want(kX, {.terms = {{c.dgate, f.w1.t()}, {c.dup, f.w2.t()}}, .low_rank = c.dx_term});

  // dw3 comes first, so the results of any later launch can have the hidden values' memory.
  for (size_t first = 0, size; first < count; first += size) {
    size = steps.next_batch({products + first, count - first}, inputs[first] == kW3);
    for (size_t p = first; p < first + size; ++p) {
      const Matrix out = grads.target(inputs[p], c.index);
      products[p].out = inputs[p] == kX ? out.slice_rows(c.first_token, c.dy.rows) : out;
    }
    steps.linear({products + first, size});
    call.release(f.hidden);
  }
}

// A saved plane, `width` columns wide. The kernels take its rows in whole 16-byte chunks: the
// forward leaves room for that, but a saved-tensor hook may have moved the values since.
Matrix saved_plane(Steps& steps, const Tensor& saved, int index, int64_t width, DType dtype) {
  const Matrix m = plane(saved, index, saved.size(2), dtype);
  if (m.rows_aligned(16) && m.cols % 8 == 0) return m;
  int64_t bytes;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(saved.get(), &bytes));
  const int64_t pitch = padded(m.cols), area = m.rows * pitch;
  const bool as_made = std::ranges::equal(saved.strides(), Sizes{area, pitch, 1}) &&
                       saved.storage_offset() == 0 &&
                       bytes == saved.size(0) * area * size_of(dtype);
  if (!as_made || !m.rows_aligned(16)) return steps.padded_copy(m, m.rows, width);
  const Matrix wide = plane(saved, index, width, dtype);
  steps.zero(wide.slice_cols(m.cols, width - m.cols));
  return wide;
}

// A running fp32 total of the weight gradients takes as much memory as 2D tokens' activations.
int64_t recomputed_chunk(int64_t t, int64_t d, int64_t h) {
  return t <= efficient_tokens(h) + 2 * d ? t : chunk_length(t, efficient_tokens(h));
}

template <bool Overwrite>
Tensors backward(Tensor dy, OptionalTensor saved, OptionalTensor x, OptionalTensor w1,
                 OptionalTensor w2, OptionalTensor w3, OptionalTensor b1, OptionalTensor b2,
                 int64_t activation, bool packed, int64_t wanted, int64_t in_float, Floats settings,
                 OptionalTensor seed, Tensors factors, OptionalTensor u) {
  const Adapters adapters(dy, settings, seed, factors, wanted);
  const int own_wanted = wanted % bit(kInputCount), needs = own_wanted | adapters.needs();
  const bool below_hidden = needs & kBelowHidden;
  const bool recompute = !saved && (needs & ~bit(kB3));
  require(dy.dim() >= 1 && (!saved || saved->dim() == 3) && (!x || x->dim() >= 1) &&
          (!w1 || w1->dim() == 2) && (!w3 || w3->dim() == 2));
  require(x || !(recompute || needs & (bit(kW1) | bit(kW2))));
  require(w1 || !(recompute || wanted & bit(kX)));
  require(w3 || !(recompute || below_hidden));
  require(!packed || !(wanted & (bit(kW2) | bit(kB2))));
  const int64_t t = token_count(dy);
  // A width that nothing wanted depends on counts as 1.
  const int64_t o = dy.sizes().back();
  const int64_t h = saved ? saved->size(2) : w3 ? w3->size(1) : 1;
  const int64_t d = x ? x->sizes().back() : w1 ? w1->size(1) : 1;
  const Projections projections{w1, w2, b1, b2, packed};
  projections.require_fit(dy, d, h);
  require_like(dy, saved, {below_hidden ? 2 : 1, t, h});
  require_like(dy, x, with_width(dy, d));
  require_like(dy, w3, {o, h});
  require(u || !adapters);
  require_like(dy, u, {t, adapters.width()});
  MlpAdapters::require_fit(adapters, x || w1 ? d : Adapters::kUnused,
                           saved || w3 ? h : Adapters::kUnused, o);
  if (tier_for(dy) == Tier::kReference || std::min({t, d, h, o}) == 0) {
    return run_reference<Tensors>("gated_mlp_backward", dy, saved, x, w1, w2, w3, b1, b2,
                                  activation, packed, wanted, in_float, settings, seed, factors, u);
  }

  Call call(dy);
  if (saved) call.note_owner(*saved);
  return with_steps(call, [&](Steps& steps) {
    const DType dtype = call.dtype();
    const int64_t chunk = recompute ? recomputed_chunk(t, d, h) : t;
    const int64_t wide_h = steps.hidden_width(t, d, h);
    Gradients grads(call, {with_width(dy, d), h, o, wide_h, ceil_div(t, chunk), packed, own_wanted,
                           int(in_float)});
    const Matrix all_dy = call.view(dy), all_x = call.view(x);
    const Matrix down = steps.operand(steps.widened(call.view(w3), o, wide_h));
    const gemm::GateUpArgs parameters = projections.prepare(call, steps, d, wide_h);
    const Matrix all_u = steps.row_operand(call.view(u));
    MlpAdapters low_rank(call, steps, adapters, d, wide_h, o);
    if (recompute) low_rank.inner.prepare_terms(std::array{parameters.w1, parameters.w2}, true);
    low_rank.inner.prepare_backward(grads.wants(kX) ? parameters.w1 : Matrix{});
    low_rank.outer.prepare_backward(below_hidden ? down : Matrix{});

    Tensors factor_grads;
    steps.in_chunks(t, chunk, [&](int64_t first, int64_t count) {
      const auto hidden_matrix = [&](int index) {
        return recompute ? call.scratch(count, wide_h, dtype)
                         : saved_plane(steps, *saved, index, wide_h, dtype);
      };
      Chunk c{first / chunk, first, parameters, all_dy.slice_rows(first, count), down};
      low_rank.begin_chunk(first, all_u.slice_rows(first, count), false);
      if (wanted & ~bit(kB3)) c.dy = low_rank.outer.operand(c.dy);
      c.forward.x = low_rank.inner.operand(all_x.slice_rows(first, count));
      if (below_hidden) {
        c.forward.gate = hidden_matrix(0);
        c.forward.up = hidden_matrix(1);
      }
      if (recompute || (saved && !below_hidden))
        c.forward.hidden = steps.row_operand(hidden_matrix(0));
      if (recompute) low_rank.gate_up(steps, c.forward, to_activation(activation));
      c.dhidden_term = low_rank.outer.backward({&c.dy, 1});
      if (below_hidden) {
        through_activation(call, steps, c, grads, Overwrite || recompute, needs & bit(kW3),
                           to_activation(activation));
        c.dx_term = low_rank.inner.backward(std::array{c.dgate, c.dup});
      }
      std::vector<gemm::LinearArgs> thin;
      low_rank.outer.add_other_products(c.forward.hidden, thin);
      low_rank.inner.add_other_products(c.forward.x, thin);
      steps.in_batches(thin);
      if (first + count == t) {
        low_rank.inner.collect(factor_grads);
        low_rank.outer.collect(factor_grads);
      }
      through_projections(call, steps, c, grads);
    });
    steps.flush();
    Tensors results = grads.finish();
    results.insert(results.end(), factor_grads.begin(), factor_grads.end());
    return results;
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(xops, CUDA, m) {
  m.impl("gated_mlp_backward", TORCH_BOX(&backward<false>));
  m.impl("gated_mlp_backward_", TORCH_BOX(&backward<true>));
}

}  // namespace xops
