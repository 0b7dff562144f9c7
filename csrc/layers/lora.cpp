#include "layers/lora.h"

#include <cmath>
#include <utility>

namespace xops {
namespace {

using gemm::Gemm;

int64_t width_of(std::span<const Adapter> adapters) {
  return adapters.back().end - adapters.front().first;
}

}  // namespace

Lora::Lora(Queue& queue, std::span<const Linear> layers, const LayerWork& work)
    : queue_(queue),
      work_(work),
      inputs_(layers[0].inputs),
      count_(layers.size()),
      all_(layers.front().adapters.begin(), layers.back().adapters.end()),
      drops_(std::ranges::any_of(all_, &Adapter::threshold)),
      scales_late_(std::ranges::any_of(all_, [&](const Adapter& adapter) {
        return has_late_scale(adapter) || (drops_ && queue.dtype == DType::kFloat16);
      })) {
  queue.pool_scratch();
  const gemm::Backend& backend = queue.backend;
  if (work.fills_u) a_ = stacked_a(false, 1);
  if (work.dx) {
    dx_a_ = stacked_a(backend.reads_by_rows(layers[0].weight.t()),
                      drops_ && !scales_late_ ? 1 / gemm::kMaskedFactor : 1);
  }
  if (wants_any(all_, &Adapter::da))
    da_sum_ = narrow(inputs_, all_, !backend.mixes_layouts, DType::kFloat32);
  for (size_t i = 0; i < count_; ++i) {
    const Linear& layer = layers[i];
    const Adapters own = layer.adapters;
    Factors& factors = layers_[i] = {own};
    // A gate's two products share one K loop, so each of their terms spans all adapters.
    if (const Adapters among = work.gated ? all_ : own; work.forward && !among.empty())
      factors.b = stacked_b(layer.outputs, own, among, backend.reads_by_rows(layer.weight));
    if (wants_any(own, &Adapter::db))
      factors.db_sum = narrow(layer.outputs, own, true, DType::kFloat32);
    if (!own.empty() && (dx_a_ || da_sum_))
      factors.deep_b = stacked_b(layer.outputs, own, own, false);
  }
}

Matrix Lora::columns(const Matrix& matrix, Adapters some, Adapters among) {
  return matrix.slice_cols(some.front().first - among.front().first, width_of(some));
}

Matrix Lora::narrow(int64_t rows, Adapters some, bool by_rows, DType dtype) {
  return by_rows ? queue_.dense_scratch(rows, width_of(some), dtype)
                 : queue_.scratch(width_of(some), rows, dtype).t();
}

Matrix Lora::stacked_a(bool by_rows, float factor) {
  const Matrix to = narrow(inputs_, all_, by_rows, queue_.dtype);
  for (const Adapter& one : all_) queue_.copy(one.a.t(), columns(to, {&one, 1}), factor);
  return to;
}

Matrix Lora::stacked_b(int64_t outputs, Adapters some, Adapters among, bool by_rows) {
  const Matrix to = narrow(outputs, among, by_rows, queue_.dtype);
  for (const Adapter& one : among) {
    const bool is_own = &one >= some.data() && &one < some.data() + some.size();
    queue_.copy(is_own ? one.b : Matrix{}, columns(to, {&one, 1}, among),
                has_late_scale(one) ? 1 : one.scale);
  }
  return to;
}

bool Lora::has_late_scale(const Adapter& adapter) const {
  return queue_.dtype == DType::kFloat16 && std::abs(adapter.scale) < 1;
}

Matrix Lora::scaled_late(const Matrix& from, float factor) {
  const Matrix to = narrow(from.rows, all_, true, queue_.dtype);
  for (const Adapter& one : all_) {
    queue_.copy(columns(from, {&one, 1}), columns(to, {&one, 1}),
                factor * (has_late_scale(one) ? one.scale : 1));
  }
  return to;
}

void Lora::prepare_term_u() { term_u_ = scales_late_ && work_.forward ? scaled_late(u_) : u_; }

void Lora::begin_chunk(const Chunk& chunk, const Matrix& u) {
  accumulates_ = chunk.index > 0;
  u_ = u.slice_cols(all_[0].first, width_of(all_));
  if (!work_.fills_u) prepare_term_u();
  if (!drops_ || !(work_.fills_u || dx_a_ || da_sum_)) return;
  masks_ = {{nullptr, int(ceil_div(u.rows, Mask::kSide)), int(ceil_div(inputs_, Mask::kSide))}};
  masks_.words = queue_.array<uint32_t>(all_.size() * masks_.size() + masks_.slack());
  for (const Adapter& adapter : all_) {
    queue_.draw({masks_.nth(masks_.count), adapter.seed, adapter.stream, adapter.threshold,
                 uint32_t(chunk.first / Mask::kSide)});
    masks_.ends[masks_.count++] = (adapter.end - all_[0].first) / gemm::kRankStep;
  }
}

void Lora::add_products(const Matrix& x, bool transposed, const Matrix& factor, const Matrix& out,
                        std::vector<Gemm>& products) const {
  // Each mask needs a product of its own. So does dA in fp32: on other sizes than eager's, cuBLAS
  // may pick a kernel with twice the error.
  const bool as_eager = transposed && queue_.dtype == DType::kFloat32;
  const size_t count = drops_ || as_eager ? 1 : all_.size();
  for (size_t i = 0; i < all_.size(); i += count) {
    const auto own = [&](const Matrix& matrix) {
      const Matrix padded = columns(matrix, all_.subspan(i, count));
      return as_eager ? padded.slice_cols(0, all_[i].a.rows) : padded;
    };
    const gemm::Operand a(transposed ? x.t() : x, {drops_ ? masks_.nth(i) : Mask{}, transposed});
    products.push_back({.name = transposed ? "dA" : "u",
                        .terms = {{a, own(factor).t()}},
                        .out = own(out),
                        .accumulate = transposed && accumulates_});
  }
}

void Lora::fill_u(const Matrix& x) {
  std::vector<Gemm>& products = queue_.empty_list();
  add_products(x, false, a_, u_, products);
  queue_.run_in_batches(products);
  prepare_term_u();
}

gemm::LoraTerm Lora::forward_term(int layer) const {
  const Factors& own = layers_[layer];
  if (work_.gated) return {{term_u_, layers_[0].b, layers_[1].b}};
  return own.b ? gemm::LoraTerm{{columns(term_u_, own.adapters), own.b}} : gemm::LoraTerm{};
}

gemm::LoraTerm Lora::backward(std::span<const Matrix> dys) {
  if (dx_a_ || da_sum_)
    v_ = narrow(u_.rows, all_, true, scales_late_ ? DType::kFloat32 : queue_.dtype);
  std::vector<Gemm>& products = queue_.empty_list();
  for (size_t i = 0; i < count_; ++i) {
    const Factors& own = layers_[i];
    if (own.deep_b) {
      products.push_back(
          {.name = "v", .terms = {{dys[i], own.deep_b.t()}}, .out = columns(v_, own.adapters)});
    }
    if (!own.db_sum) continue;
    // Beside v's product it finds dy in L2, but dx waits only for v.
    (2 * count_ <= gemm::kMaxProblems ? products : postponed_)
        .push_back({.name = "dB",
                    .terms = {{dys[i].t(), columns(u_, own.adapters).t()}},
                    .out = own.db_sum,
                    .accumulate = accumulates_});
  }
  queue_.run_in_batches(products);
  Matrix term_v = v_;
  if (scales_late_ && v_) {
    const Matrix wide = std::exchange(v_, scaled_late(v_));
    term_v = drops_ && dx_a_ ? scaled_late(wide, 1 / gemm::kMaskedFactor) : v_;
  }
  return dx_a_ ? gemm::LoraTerm{{term_v, dx_a_}, masks_} : gemm::LoraTerm{};
}

void Lora::add_gradient_products(const Matrix& x, std::vector<Gemm>& products) {
  std::ranges::copy(std::exchange(postponed_, {}), std::back_inserter(products));
  if (da_sum_) add_products(x, true, v_, da_sum_, products);
}

void Lora::deliver_gradients() {
  const auto deliver = [&](const Matrix& sum, const Result& result, float factor) {
    queue_.copy(sum.slice_rows(0, result.rows).slice_cols(0, result.cols), queue_.place(result),
                factor);
  };
  for (const Factors& own : std::span(layers_, count_)) {
    for (const Adapter& one : own.adapters) {
      if (one.da) deliver(columns(da_sum_, {&one, 1}).t(), one.da, 1);
      if (one.db) deliver(columns(own.db_sum, {&one, 1}, own.adapters), one.db, one.scale);
    }
  }
}

}  // namespace xops
