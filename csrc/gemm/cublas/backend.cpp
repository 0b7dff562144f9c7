// Runs a product's terms through cuBLAS one by one, and each part of its epilogue as a row kernel.
#include <array>
#include <climits>
#include <utility>

#include "gemm/queue.h"
#include "rowwise/experts.h"

namespace xops::gemm {
namespace {

Matrix dropped(Queue& queue, const Operand& a) {
  const Matrix from = a.dropout.transposed ? a.t() : Matrix(a);
  const Matrix to = queue.scratch(from.rows, from.cols);
  queue.launch(rowwise::drop, rowwise::Drop{from, to, a.dropout});
  return a.dropout.transposed ? to.t() : to;
}

void add_masked_term(Queue& queue, const LoraTerm& term, const Matrix& out) {
  const Matrix part = queue.scratch(out.rows, out.cols);
  for (int n = 0, first = 0; first < term.a.cols; ++n) {
    const int depth = term.masks.ends[n] * kRankStep - first;
    queue.runtime.multiply(term.a.slice_cols(first, depth), term.b.slice_cols(first, depth), {},
                           part);
    queue.launch(rowwise::drop, rowwise::Drop{part, out, term.masks.nth(n), kMaskedFactor});
    first += depth;
  }
  queue.release(part);
}

// out = the sum of the products with each term's `b`, plus the addend.
void multiply(Queue& queue, const Gemm& g, Operand Term::* b, Matrix addend, const Matrix& out) {
  for (const Term* term : {g.terms, g.terms + 1, g.terms + 2, {&g.lora}}) {
    if (!term->a || (term == &g.lora && g.lora.masks)) continue;
    const Matrix a = term->a.dropout ? dropped(queue, term->a) : Matrix(term->a);
    queue.runtime.multiply(a, term->*b, std::exchange(addend, out), out);
    if (term->a.dropout) queue.release(a);
  }
  if (g.lora.masks) add_masked_term(queue, g.lora, out);
}

void run_plain(Queue& queue, const Gemm& g) {
  if (g.a_sums) queue.sum_columns(g.terms[0].a.t(), g.a_sums);
  multiply(queue, g, &Term::b, g.accumulate ? g.out : g.bias, g.out);
  if (g.residual) queue.add(g.residual, g.out);
}

void run_gate(Queue& queue, const Gemm& g, const Gate& part) {
  // Without a backward to come, the gate is computed in the place of the result.
  const Matrix gate = part.gate ? part.gate : g.out;
  const Matrix up = part.up ? part.up : queue.scratch(g.out.rows, g.out.cols);
  multiply(queue, g, &Term::b, g.bias, gate);
  multiply(queue, g, &Term::up_b, part.up_bias, up);
  queue.launch(rowwise::gated_forward, rowwise::GatedArgs{gate, up, g.out}, part.activation);
  if (!part.up) queue.release(up);
}

void run_gate_grad(Queue& queue, const Gemm& g, const GateGrad& part) {
  const Matrix dhidden = part.hidden ? part.hidden : queue.scratch(g.out.rows, g.out.cols);
  multiply(queue, g, &Term::b, {}, dhidden);
  queue.launch(rowwise::gated_backward,
               rowwise::GatedGradArgs{dhidden, part.gate, part.up, g.out, part.dup, part.hidden},
               part.activation);
  if (!part.hidden) queue.release(dhidden);
  if (part.column_sums[0]) queue.sum_columns(g.out, part.column_sums[0]);
  if (part.column_sums[1]) queue.sum_columns(part.dup, part.column_sums[1]);
}

// Cuts the odd remainder off a long, contiguous dimension, for the reason at hidden_width().
void run_in_slices(Queue& queue, const Gemm& g) {
  const Matrix &a = g.terms[0].a, &b = g.terms[0].b;
  const auto is_odd = [&](int64_t size) {
    return a.dtype != DType::kFloat32 && size > 1024 && size % 8 != 0;
  };
  const auto in_two = [&](int64_t size, auto&& slice) {
    for (const auto& [first, count] : {std::pair(0L, size / 8 * 8), {size / 8 * 8, size % 8}}) {
      Gemm part = g;
      slice(part, part.terms[0], first, count);
      run_in_slices(queue, part);
    }
  };
  if (a.row_stride == 1 && is_odd(a.rows)) {
    in_two(a.rows, [](Gemm& part, Term& term, auto... range) {
      term.a = term.a.slice_rows(range...);
      part.out = part.out.slice_rows(range...);
    });
  } else if (is_odd(b.rows)) {
    in_two(b.rows, [](Gemm& part, Term& term, auto... range) {
      term.b = term.b.slice_rows(range...);
      part.out = part.out.slice_cols(range...);
      part.bias = part.bias.slice_cols(range...);
    });
  } else if (g.out.dtype != a.dtype && a.col_stride == 1 && is_odd(a.cols)) {
    in_two(a.cols, [](Gemm& part, Term& term, int64_t first, int64_t count) {
      term = {term.a.slice_cols(first, count), term.b.slice_cols(first, count)};
      part.accumulate |= first > 0;
    });
  } else {
    run_plain(queue, g);
  }
}

// cuBLAS has to know its sizes, so the unused rows are computed too.
//
// PyTorch gives cuBLAS a bias as an epilogue only if the result is dense. Any other result can get
// a kernel with twice the error of eager's, which a softmax would magnify.
void run_dynamic(Queue& queue, const Gemm& g) {
  if (!g.bias || g.out.row_stride == g.out.cols) return run_in_slices(queue, g);
  Gemm dense = g;
  dense.out = queue.dense_scratch(g.out.rows, g.out.cols, g.out.dtype);
  run_in_slices(queue, dense);
  queue.copy(dense.out, g.out);
  queue.release(dense.out);
}

void run_grouped(Queue& queue, const Gemm& g) {
  const Matrix product = queue.runtime.multiply_groups(g.terms[0], g.grouping, {});
  queue.launch(rowwise::copy, std::array{rowwise::Copy{product, g.out}});
  queue.runtime.release(product.data);
  if (g.bias) queue.launch(rowwise::add_biases, *g.grouping.rows, g.bias, g.out);
  if (!g.lora.a) return;
  const Matrix term = queue.runtime.multiply_groups(g.lora, g.grouping, {});
  queue.add(term, g.out);
  queue.runtime.release(term.data);
}

class Cublas final : public Backend {
 public:
  constexpr Cublas() : Backend({INT_MAX - 1, "2^31 - 2", true, 0, true, false}) {}

  bool supports(Parts parts, DType) const override {
    using enum Part;
    if (parts.has(kBias) && parts.has(kFloatResult)) return false;
    return parts.match({}, {kMoreTerms, kLora, kLoraDropout, kDropout, kOperandSums, kBias,
                            kResidual, kFloatResult, kAccumulate}) ||
           parts.match({kGate}, {kSilu, kGelu, kGeluTanh, kLora, kBias}) ||
           parts.match({kGateGrad}, {kSilu, kGelu, kGeluTanh, kLora, kLoraDropout}) ||
           parts.match({kGroups}, {kLora, kBias, kFloatResult}) ||
           parts.match({kDynamicExtent}, {kBias, kFloatResult, kAccumulate, kAccumulateIn16Bits});
  }

  bool reads_by_rows(const Matrix& m) const override {
    return m.col_stride == 1 && m.row_stride >= m.cols;
  }

  // cuBLAS is three or more times slower on 16-bit matrices whose sizes are not multiples of eight.
  // In a large enough product, that costs more than copying the weights.
  int64_t hidden_width(int64_t tokens, int64_t d, int64_t h, DType dtype) const override {
    const bool pays = tokens >= 512 && 1.0 * tokens * d * h > 2e9;
    return pays && h % 8 != 0 && dtype != DType::kFloat32 ? padded(h) : h;
  }

  void run(Queue& queue, std::span<const Gemm> batch) const override {
    for (const Gemm& g : batch) {
      if (g.grouping)
        run_grouped(queue, g);
      else if (g.gate)
        run_gate(queue, g, *g.gate);
      else if (g.gate_grad)
        run_gate_grad(queue, g, *g.gate_grad);
      else
        g.extent ? run_dynamic(queue, g) : run_plain(queue, g);
    }
  }
};

constexpr Cublas kBackend;

}  // namespace

const Backend& cublas_backend() { return kBackend; }

}  // namespace xops::gemm
