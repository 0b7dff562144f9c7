#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cuda.h>

#include "common/check.h"
#include "ops/steps.h"
#include "ops/widening.h"

namespace xops {

bool PortableSteps::can_read(const Matrix& m) const {
  return (m.col_stride == 1 && m.row_stride >= m.cols) ||
         (m.row_stride == 1 && m.col_stride >= m.rows);
}

// cuBLAS is three or more times slower on 16-bit matrices whose sizes are not multiples of eight.
// In a large enough product, that costs more than copying the weights.
int64_t PortableSteps::hidden_width(int64_t tokens, int64_t d, int64_t h) const {
  const bool pays = tokens >= 512 && 1.0 * tokens * d * h > 2e9;
  return pays && h % 8 != 0 && call_.dtype() != DType::kFloat32 ? padded(h) : h;
}

void PortableSteps::gate_up(const gemm::GateUpArgs& args, Activation activation) {
  flush();
  const Matrix& hidden = args.hidden;
  // Without a backward to come, the gate is computed in the place of the result.
  const Matrix gate = args.gate ? args.gate : hidden;
  const Matrix up = args.up ? args.up : call_.scratch(hidden.rows, hidden.cols, hidden.dtype);
  product({{{args.x, args.w1}, {args.u, args.lift1}}, gate, args.b1});
  product({{{args.x, args.w2}, {args.u, args.lift2}}, up, args.b2});
  rowwise::gated_forward({gate, up, hidden}, activation, call_.stream());
  if (!args.up) call_.release(up);
}

void PortableSteps::gate_up_grad(const gemm::GateUpGradArgs& args, Activation activation) {
  flush();
  const Matrix& gate = args.gate;
  const Matrix dhidden =
      args.hidden ? args.hidden : call_.scratch(gate.rows, gate.cols, gate.dtype);
  product({.terms = {{args.dy, args.w3.t()}}, .out = dhidden, .low_rank = args.low_rank});
  rowwise::gated_backward({dhidden, gate, args.up, args.dgate, args.dup, args.hidden}, activation,
                          call_.stream());
  if (!args.hidden) call_.release(dhidden);
  if (args.column_sums[0]) sum_columns(args.dgate, args.column_sums[0]);
  if (args.column_sums[1]) sum_columns(args.dup, args.column_sums[1]);
}

void PortableSteps::linear(std::span<const gemm::LinearArgs> problems) {
  flush();
  for (const gemm::LinearArgs& args : problems) {
    if (args.a_sum) sum_columns(args.terms[0].a.t(), args.a_sum);
    product(args);
  }
}

// cuBLAS has to know its sizes, so the dead rows are computed too.
void PortableSteps::live_linear(const gemm::LiveArgs& args) { in_slices(args); }

// Cuts the odd remainder off a long, contiguous dimension, for the reason at hidden_width().
void PortableSteps::in_slices(const gemm::LinearArgs& args) {
  const auto [a, b] = args.terms[0];
  const bool narrow = a.dtype != DType::kFloat32, widens = args.out.dtype != a.dtype;
  const auto is_odd = [&](int64_t size) { return narrow && size > 1024 && size % 8 != 0; };
  const auto in_two = [&](int64_t size, int64_t first_size, auto&& slice) {
    for (const auto& [first, count] :
         {std::pair(0L, first_size), {first_size, size - first_size}}) {
      gemm::LinearArgs part = args;
      slice(part, part.terms[0], first, count);
      in_slices(part);
    }
  };
  if (a.row_stride == 1 && is_odd(a.rows)) {
    in_two(a.rows, a.rows / 8 * 8, [](auto& part, auto& term, auto... range) {
      term.a = term.a.slice_rows(range...);
      part.out = part.out.slice_rows(range...);
    });
  } else if (is_odd(b.rows)) {
    in_two(b.rows, b.rows / 8 * 8, [](auto& part, auto& term, auto... range) {
      term.b = term.b.slice_rows(range...);
      part.out = part.out.slice_cols(range...);
      part.bias = part.bias.slice_cols(range...);
    });
  } else if (widens && a.col_stride == 1 && is_odd(a.cols)) {
    in_two(a.cols, a.cols / 8 * 8, [](auto& part, auto& term, int64_t first, int64_t count) {
      term = {term.a.slice_cols(first, count), term.b.slice_cols(first, count)};
      part.accumulate |= first > 0;
    });
  } else {
    linear({&args, 1});
  }
}

Matrix PortableSteps::dropped(const Matrix& a, const gemm::OperandMask& mask) {
  const Matrix from = mask.transposed ? a.t() : a;
  const Matrix to = call_.scratch(from.rows, from.cols, from.dtype);
  rowwise::drop({from, to, mask}, call_.stream());
  return mask.transposed ? to.t() : to;
}

// For a term with masks.
void PortableSteps::add_apart(const gemm::LowRank& term, const Matrix& out) {
  const Matrix part = call_.scratch(out.rows, out.cols, call_.dtype());
  const gemm::TermMasks& masks = term.masks;
  for (int n = 0, first = 0; first < term.a.cols; ++n) {
    const int depth = masks.ends[n] * gemm::kRankStep - first;
    product({{{term.a.slice_cols(first, depth), term.b.slice_cols(first, depth)}}, part});
    rowwise::drop({part, out, masks.nth(n), gemm::kMaskedFactor}, call_.stream());
    first += depth;
  }
  call_.release(part);
}

// `addend` is absent, a bias or `out` itself.
void PortableSteps::multiply(const gemm::Term& term, const Matrix& addend, const Matrix& out) {
  const bool has_bias = addend && addend.data != out.data;
  if (out.dtype != call_.dtype()) {
    check(!has_bias, "a product with a bias cannot be widened");
    return widening_product(call_, term.a, term.b, out, bool(addend));
  }
  const Tensor a = call_.borrow(term.a), b = call_.borrow(term.b.t()), to = call_.borrow(out);
  const Tensor added = has_bias ? call_.borrow(addend, true) : to;
  call_.check_torch(addend
                        ? aoti_torch_cuda_addmm_out(to.get(), added.get(), a.get(), b.get(), 1, 1)
                        : aoti_torch_cuda_mm_out(to.get(), a.get(), b.get()),
                    "multiplying matrices");
}

void PortableSteps::product(const gemm::LinearArgs& args) {
  std::array<gemm::Term, gemm::kMaxTerms + 1> terms;
  std::ranges::copy(args.terms, terms.begin());
  if (args.a_mask) terms[0].a = dropped(terms[0].a, args.a_mask);
  if (!args.low_rank.masks) terms.back() = args.low_rank;

  Matrix addend = args.bias ? args.bias : args.accumulate ? args.out : Matrix{};
  for (const gemm::Term& term : terms) {
    if (!term.a) continue;
    multiply(term, addend, args.out);
    addend = args.out;
  }
  if (args.a_mask) call_.release(terms[0].a);
  if (args.low_rank.masks) add_apart(args.low_rank, args.out);
}

}  // namespace xops
