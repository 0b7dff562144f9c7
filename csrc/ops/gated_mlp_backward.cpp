#include "ops/gated_mlp.h"

namespace xops {
namespace {

enum Input { kX, kW1, kW2, kW3, kB1, kB2, kB3, kInputCount };
constexpr int bit(Input input) { return 1 << input; }
constexpr int kBelowHidden = bit(kX) | bit(kW1) | bit(kW2) | bit(kB1) | bit(kB2);

// The wanted gradients. Each is allocated when a step first asks for it, to keep the peak low.
//
// Over several chunks of tokens, a parameter's gradient is first collected in fp32: a weight's as
// a running total, a bias's as one row for each chunk.
class Gradients {
 public:
  Gradients(Call& call, std::array<Sizes, kInputCount> sizes, int wanted, int in_float,
            int64_t chunks)
      : call_(call),
        sizes_(std::move(sizes)),
        wanted_(wanted),
        in_float_(in_float),
        chunks_(chunks) {
    if (chunks == 1) return;
    for (int i = kW1; i < kInputCount; ++i) {
      if (!wants(Input(i))) continue;
      const Matrix result = whole(Input(i));
      const bool direct = i < kB1 && result.dtype == DType::kFloat32;
      totals_[i] = direct
                       ? result
                       : call.scratch(i < kB1 ? result.rows : chunks, result.cols, DType::kFloat32);
    }
  }

  bool wants(Input input) const { return wanted_ & bit(input); }

  // Where the chunk's part of the gradient goes, or nothing.
  Matrix target(Input input, int64_t chunk) {
    if (!totals_[input]) return whole(input);
    return input < kB1 ? totals_[input] : totals_[input].slice_rows(chunk, 1);
  }

  Tensors finish() {
    Tensors results;
    std::vector<rowwise::Sum> sums;
    for (int i = 0; i < kInputCount; ++i) {
      if (!wants(Input(i))) continue;
      const Matrix result = whole(Input(i)), total = totals_[i];
      results.push_back(*tensors_[i]);
      if (!total || total.data == result.data) continue;
      sums.push_back(
          {total.slice_rows(0, result.rows), i < kB1 ? 1 : chunks_, total.row_stride, result});
    }
    rowwise::sum(sums, call_.stream());
    return results;
  }

 private:
  Matrix whole(Input input) {
    if (wants(input) && !tensors_[input]) {
      const DType dtype = in_float_ & bit(input) ? DType::kFloat32 : call_.dtype();
      tensors_[input] = call_.empty(sizes_[input], dtype);
      views_[input] = call_.view(tensors_[input]);
    }
    return views_[input];
  }

  Call& call_;
  const std::array<Sizes, kInputCount> sizes_;
  const int wanted_, in_float_;
  const int64_t chunks_;
  OptionalTensor tensors_[kInputCount];
  Matrix views_[kInputCount], totals_[kInputCount];
};

// One chunk of tokens. Whatever no wanted gradient needs may be absent.
struct Chunk {
  int64_t index, first_token;
  gemm::GateUpArgs forward;  // with gate and up, or the hidden values, or all three
  Matrix dy, w3;
  bool overwrite;  // gate and up may give way to their gradients
};

// Returns the gradients of gate and up, and leaves the hidden values in the chunk if dw3 needs
// them.
Pair through_activation(Call& call, Steps& steps, Chunk& c, Gradients& grads, bool packed,
                        Activation activation) {
  const Matrix gate = c.forward.gate, up = c.forward.up;
  const auto another = [&] { return call.scratch(gate.rows, gate.cols, gate.dtype); };
  const Pair result = c.overwrite ? Pair{gate, up} : Pair{another(), another()};
  Matrix rebuilt;
  if (grads.wants(kW3) && !c.forward.hidden) c.forward.hidden = rebuilt = another();
  const Pair db = bias_pair(grads.target(kB1, c.index), grads.target(kB2, c.index), packed);
  steps.gate_up_grad({c.dy, c.w3, gate, up, result.gate, result.up, rebuilt, {db.gate, db.up}},
                     activation);
  return result;
}

void through_projections(Call& call, Steps& steps, const Chunk& c, const Pair& d, Gradients& grads,
                         bool packed) {
  const gemm::GateUpArgs& f = c.forward;
  const bool add = c.index > 0;
  const Matrix db3 = grads.target(kB3, c.index);
  if (db3 && !grads.wants(kW3)) steps.sum_columns(c.dy, db3);

  struct {
    gemm::LinearArgs args[gemm::kMaxProblems];
    Input inputs[gemm::kMaxProblems];
    size_t count = 0;
  } products;
  const auto want = [&](Input input, const gemm::LinearArgs& args) {
    if (!grads.wants(packed && input == kW2 ? kW1 : input)) return;
    products.args[products.count] = args;
    products.inputs[products.count++] = input;
  };
  want(kW3, {.terms = {{c.dy.t(), f.hidden.t()}}, .a_sum = db3, .accumulate = add});
  want(kW1, {.terms = {{d.gate.t(), f.x.t()}}, .accumulate = add});
  want(kW2, {.terms = {{d.up.t(), f.x.t()}}, .accumulate = add});
  want(kX, {.terms = {{d.gate, f.w1.t()}, {d.up, f.w2.t()}}});

  const auto target = [&](Input input) {
    if (input == kX) return grads.target(kX, c.index).slice_rows(c.first_token, c.dy.rows);
    if (input == kW3 || !packed) return grads.target(input, c.index);
    const Pair halves = weight_pair(grads.target(kW1, c.index), {}, packed);
    return input == kW1 ? halves.gate : halves.up;
  };
  // dw3 comes first, so the results of any later launch can have the hidden values' memory.
  for (size_t first = 0, size; first < products.count; first += size) {
    size = steps.next_batch({products.args + first, products.count - first},
                            products.inputs[first] == kW3);
    for (size_t p = first; p < first + size; ++p) products.args[p].out = target(products.inputs[p]);
    steps.linear({products.args + first, size});
    call.release(f.hidden);
  }
}

// The kernels take these rows in whole 16-byte chunks. The forward leaves room for that, but a
// saved-tensor hook may have moved the values since.
Matrix padded_plane(Steps& steps, const Tensor& saved, int index, DType dtype) {
  const Matrix m = plane(saved, index, dtype);
  int64_t bytes;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(saved.get(), &bytes));
  const int64_t pitch = padded(m.cols);
  const bool as_made =
      std::ranges::equal(saved.strides(), std::array<int64_t, 3>{2 * pitch, pitch, 1}) &&
      (saved.storage_offset() + m.rows * 2 * pitch) * size_of(dtype) <= bytes;
  return m.rows_aligned(16) && (as_made || m.cols % 8 == 0) ? m : steps.aligned_copy(m);
}

// A running fp32 total of the weight gradients takes as much memory as 2D tokens' activations.
int64_t recomputed_chunk(int64_t t, int64_t d, int64_t h) {
  return t <= efficient_tokens(h) + 2 * d ? t : chunk_length(t, efficient_tokens(h));
}

template <bool Overwrite>
Tensors backward(Tensor dy, OptionalTensor saved, OptionalTensor x, OptionalTensor w1,
                 OptionalTensor w2, OptionalTensor w3, OptionalTensor b1, OptionalTensor b2,
                 int64_t activation, bool packed, int64_t wanted, int64_t in_float) {
  const bool below_hidden = wanted & kBelowHidden;
  const bool recompute = !saved && (wanted & ~bit(kB3));
  require(dy.dim() >= 1 && (!saved || saved->dim() == 3) && (!x || x->dim() >= 1) &&
          (!w1 || w1->dim() == 2) && (!w3 || w3->dim() == 2));
  require(x || !(recompute || wanted & (bit(kW1) | bit(kW2))));
  require(w1 || !(recompute || wanted & bit(kX)));
  require(w3 || !(recompute || below_hidden));
  require(!packed || !(wanted & (bit(kW2) | bit(kB2))));
  int64_t t = 1;
  for (int i = 0; i + 1 < dy.dim(); ++i) t *= dy.size(i);
  // A width that nothing wanted depends on counts as 1.
  const int64_t o = dy.sizes().back();
  const int64_t h = saved ? saved->size(2) : w3 ? w3->size(1) : 1;
  const int64_t d = x ? x->sizes().back() : w1 ? w1->size(1) : 1;
  const Projections projections{w1, w2, b1, b2, packed};
  projections.require_fit(dy, d, h);
  require_like(dy, saved, {t, below_hidden ? 2 : 1, h});
  require_like(dy, x, with_width(dy, d));
  require_like(dy, w3, {o, h});
  if (tier_for(dy) == Tier::kReference || std::min({t, d, h, o}) == 0) {
    return run_reference<Tensors>("gated_mlp_backward", dy, saved, x, w1, w2, w3, b1, b2,
                                  activation, packed, wanted, in_float);
  }

  Call call(dy);
  const DType dtype = call.dtype();
  const int64_t chunk = recompute ? recomputed_chunk(t, d, h) : t, h1 = packed ? 2 * h : h;
  Gradients grads(call, {with_width(dy, d), {h1, d}, {h, d}, {o, h}, {h1}, {h}, {o}}, wanted,
                  in_float, ceil_div(t, chunk));
  with_steps(call, [&](Steps& steps) {
    const Matrix all_dy = call.view(dy), all_x = call.view(x), down = steps.operand(call.view(w3));
    const gemm::GateUpArgs parameters = projections.prepare(call, steps);
    steps.in_chunks(t, chunk, [&](int64_t first, int64_t count) {
      Chunk c{first / chunk,         first, parameters, all_dy.slice_rows(first, count), down,
              Overwrite || recompute};
      gemm::GateUpArgs& f = c.forward;
      if (wanted & ~bit(kB3)) c.dy = steps.operand(c.dy);
      f.x = steps.operand(all_x.slice_rows(first, count));
      if (below_hidden) {
        f.gate = recompute ? call.scratch(count, h, dtype) : padded_plane(steps, *saved, 0, dtype);
        f.up = recompute ? call.scratch(count, h, dtype) : padded_plane(steps, *saved, 1, dtype);
      }
      if (recompute) {
        f.hidden = call.scratch(count, h, dtype);
        steps.gate_up(f, to_activation(activation));
      } else if (saved && !below_hidden) {
        f.hidden = steps.operand(plane(*saved, 0, dtype));
      }
      Pair dgate_dup;
      if (below_hidden) {
        dgate_dup = through_activation(call, steps, c, grads, packed, to_activation(activation));
      }
      through_projections(call, steps, c, dgate_dup, grads, packed);
    });
  });
  return grads.finish();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(xops, CUDA, m) {
  m.impl("gated_mlp_backward", TORCH_BOX(&backward<false>));
  m.impl("gated_mlp_backward_", TORCH_BOX(&backward<true>));
}

}  // namespace xops
