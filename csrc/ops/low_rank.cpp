#include "ops/low_rank.h"

#include <cmath>
#include <utility>

namespace xops {
namespace {

int64_t width_of(std::span<const Adapter> adapters) {
  return adapters.back().end - adapters.front().first;
}

}  // namespace

LowRankSteps::LowRankSteps(Call& call, Steps& steps, const Adapters& adapters, int projection,
                           int64_t inputs, std::span<const int64_t> outputs)
    : call_(call),
      steps_(steps),
      adapters_(adapters.of(projection, outputs.size())),
      seed_(adapters.seed()),
      inputs_(inputs),
      drops_(std::ranges::any_of(adapters_, &Adapter::threshold)),
      scales_late_(std::ranges::any_of(adapters_, [&](const Adapter& adapter) {
        return has_late_scale(adapter) || (drops_ && call.dtype() == DType::kFloat16);
      })) {
  if (adapters_.empty()) return;
  call.pool_scratch();
  for (const int64_t width : outputs) projections_.push_back({adapters.of(projection++), width});
}

Matrix LowRankSteps::columns(const Matrix& matrix, std::span<const Adapter> some,
                             std::span<const Adapter> among) {
  return matrix.slice_cols(some.front().first - among.front().first, width_of(some));
}

// u and v are row-major, and a product's terms are laid out alike.
Matrix LowRankSteps::operand(const Matrix& rows) const {
  return adapters_.empty() ? steps_.operand(rows) : steps_.row_operand(rows);
}

Matrix LowRankSteps::narrow(int64_t rows, std::span<const Adapter> some, bool row_major,
                            DType dtype) {
  return row_major ? call_.dense_scratch(rows, width_of(some), dtype)
                   : call_.scratch(width_of(some), rows, dtype).t();
}

Matrix LowRankSteps::stack_a(const Matrix& to, float factor) {
  for (const Adapter& adapter : adapters_)
    steps_.copy(call_.view(adapter.a).t(), columns(to, {&adapter, 1}), factor);
  return to;
}

bool LowRankSteps::has_late_scale(const Adapter& adapter) const {
  return call_.dtype() == DType::kFloat16 && std::abs(adapter.scale) < 1;
}

void LowRankSteps::copy_b(const Adapter& adapter, const Matrix& to) {
  steps_.copy(call_.view(adapter.b), to, has_late_scale(adapter) ? 1 : adapter.scale);
}

Matrix LowRankSteps::scaled_late(const Matrix& from, float factor) {
  steps_.flush();  // `from` may itself be a copy that is still waiting
  const Matrix to = narrow(from.rows, adapters_, true, call_.dtype());
  for (const Adapter& adapter : adapters_) {
    steps_.copy(columns(from, {&adapter, 1}), columns(to, {&adapter, 1}),
                factor * (has_late_scale(adapter) ? adapter.scale : 1));
  }
  return to;
}

void LowRankSteps::prepare_term_u() {
  const bool has_terms =
      std::ranges::any_of(projections_, [](const Projection& p) { return bool(p.b); });
  term_u_ = scales_late_ && has_terms ? scaled_late(u_) : u_;
}

void LowRankSteps::prepare_reduce() {
  if (adapters_.empty()) return;
  a_ = stack_a(narrow(inputs_, adapters_, false, call_.dtype()), 1);
}

void LowRankSteps::prepare_terms(std::span<const Matrix> weights, bool together) {
  together_ = together;
  for (size_t i = 0; i < projections_.size(); ++i) {
    Projection& p = projections_[i];
    const auto among = together ? adapters_ : p.adapters;
    if (among.empty()) continue;
    p.b = narrow(p.outputs, among, steps_.is_row_major(weights[i]), call_.dtype());
    for (const Adapter& adapter : among) {
      const Matrix to = columns(p.b, {&adapter, 1}, among);
      if (p.adapters.empty() || adapter.projection != p.adapters[0].projection)
        steps_.zero(to);
      else
        copy_b(adapter, to);
    }
  }
}

void LowRankSteps::prepare_backward(const Matrix& dx_weight) {
  if (dx_weight && !adapters_.empty()) {
    dx_a_ = stack_a(narrow(inputs_, adapters_, steps_.is_row_major(dx_weight.t()), call_.dtype()),
                    drops_ && !scales_late_ ? 1 / gemm::kMaskedFactor : 1);
  }
  if (std::ranges::any_of(adapters_, &Adapter::wants_a))
    da_sum_ = narrow(inputs_, adapters_, call_.hopper(), DType::kFloat32);
  for (Projection& p : projections_) {
    if (std::ranges::any_of(p.adapters, &Adapter::wants_b))
      p.db_sum = narrow(p.outputs, p.adapters, true, DType::kFloat32);
    if (p.adapters.empty() || !(dx_a_ || da_sum_)) continue;
    p.deep_b = narrow(p.outputs, p.adapters, false, call_.dtype());
    for (const Adapter& adapter : p.adapters)
      copy_b(adapter, columns(p.deep_b, {&adapter, 1}, p.adapters));
  }
}

void LowRankSteps::begin_chunk(int64_t first_token, const Matrix& u, bool reduces) {
  if (adapters_.empty()) return;
  first_token_ = first_token;
  u_ = u.slice_cols(adapters_[0].first, width_of(adapters_));
  if (!reduces) prepare_term_u();
  if (!drops_ || !(reduces || dx_a_ || da_sum_)) return;
  masks_ = {{nullptr, int(ceil_div(u.rows, Mask::kSide)), int(ceil_div(inputs_, Mask::kSide))}};
  masks_.words = call_.array<uint32_t>(adapters_.size() * masks_.size() + masks_.slack());
  for (const Adapter& adapter : adapters_) {
    steps_.draw({masks_.nth(masks_.count), seed_, adapter.stream, adapter.threshold,
                 uint32_t(first_token / Mask::kSide)});
    masks_.ends[masks_.count++] = (adapter.end - adapters_[0].first) / gemm::kRankStep;
  }
}

void LowRankSteps::add_products(const Matrix& x, bool transposed, const Matrix& factor,
                                const Matrix& out, std::vector<gemm::LinearArgs>& products) const {
  // Each mask needs a product of its own. So does dA in fp32: on other sizes than eager's, cuBLAS
  // may pick a kernel with twice the error.
  const bool as_eager = transposed && call_.dtype() == DType::kFloat32;
  const size_t count = drops_ || as_eager ? 1 : adapters_.size();
  for (size_t i = 0; i < adapters_.size(); i += count) {
    const auto own = [&](const Matrix& matrix) {
      const Matrix padded = columns(matrix, adapters_.subspan(i, count));
      return as_eager ? padded.slice_cols(0, adapters_[i].rank) : padded;
    };
    products.push_back({.terms = {{transposed ? x.t() : x, own(factor).t()}},
                        .out = own(out),
                        .accumulate = transposed && first_token_ > 0,
                        .a_mask = {drops_ ? masks_.nth(i) : Mask{}, transposed}});
  }
}

void LowRankSteps::reduce(const Matrix& x) {
  if (adapters_.empty()) return;
  std::vector<gemm::LinearArgs> products;
  add_products(x, false, a_, u_, products);
  steps_.in_batches(products);
  steps_.complete(u_);
  prepare_term_u();
}

gemm::LowRank LowRankSteps::term(int index) const {
  if (adapters_.empty() || !projections_[index].b) return {};
  const Projection& p = projections_[index];
  return {{together_ ? term_u_ : columns(term_u_, p.adapters), p.b}};
}

gemm::LowRank LowRankSteps::backward(std::span<const Matrix> dys) {
  if (adapters_.empty()) return {};
  if (dx_a_ || da_sum_)
    v_ = narrow(u_.rows, adapters_, true, scales_late_ ? DType::kFloat32 : call_.dtype());
  std::vector<gemm::LinearArgs> products;
  for (size_t i = 0; i < projections_.size(); ++i) {
    const Projection& p = projections_[i];
    if (p.deep_b) products.push_back({{{dys[i], p.deep_b.t()}}, columns(v_, p.adapters)});
    if (!p.db_sum) continue;
    // Beside v's product it finds dy in L2, but dx waits only for v.
    (2 * projections_.size() <= gemm::kMaxProblems ? products : postponed_)
        .push_back({.terms = {{dys[i].t(), columns(u_, p.adapters).t()}},
                    .out = p.db_sum,
                    .accumulate = first_token_ > 0});
  }
  steps_.in_batches(products);
  steps_.complete(v_);
  Matrix term_v = v_;
  if (scales_late_ && v_) {
    const Matrix wide = std::exchange(v_, scaled_late(v_));
    term_v = drops_ && dx_a_ ? scaled_late(wide, 1 / gemm::kMaskedFactor) : v_;
  }
  return dx_a_ ? gemm::LowRank{{term_v, dx_a_}, masks_} : gemm::LowRank{};
}

void LowRankSteps::add_other_products(const Matrix& x, std::vector<gemm::LinearArgs>& products) {
  std::ranges::copy(std::exchange(postponed_, {}), std::back_inserter(products));
  if (da_sum_) add_products(x, true, v_, da_sum_, products);
}

void LowRankSteps::collect(Tensors& results) {
  if (!adapters_.empty()) steps_.finish();
  const auto result = [&](const Tensor& factor) {
    return call_.result(results, sizes_of(factor), *kernel_dtype(factor.scalar_type()));
  };
  const auto deliver = [&](const Matrix& sum, const Matrix& to, float factor) {
    steps_.copy(sum.slice_rows(0, to.rows).slice_cols(0, to.cols), to, factor);
  };
  for (const Projection& p : projections_) {
    for (const Adapter& adapter : p.adapters) {
      if (adapter.wants_a) deliver(columns(da_sum_, {&adapter, 1}).t(), result(adapter.a), 1);
      if (adapter.wants_b) {
        deliver(columns(p.db_sum, {&adapter, 1}, p.adapters), result(adapter.b), adapter.scale);
      }
    }
  }
}

}  // namespace xops
