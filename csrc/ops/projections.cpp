// Up to three projections of one input. xops/_ops/projections.py documents the ops.
#include "ops/arguments.h"
#include "ops/low_rank.h"

namespace xops {
namespace {

constexpr int kX = 0b1, kWeights = 0b1110;

bool is_empty(const Tensor& tensor) { return tensor.numel() == 0; }

void require_count(size_t count, const Adapters& adapters) {
  require(count >= 1 && count <= kProjections && adapters.of(count, kProjections).empty());
}

Tensors forward(Tensor x, Tensors weights, OptionalTensor b1, OptionalTensor b2, OptionalTensor b3,
                Floats settings, OptionalTensor seed, Tensors factors) {
  const Adapters adapters(x, settings, seed, factors);
  const size_t count = weights.size();
  require(x.dim() >= 1);
  require_count(count, adapters);
  const OptionalTensor biases[] = {b1, b2, b3};
  const int64_t d = x.size(-1);
  Sizes widths;
  for (size_t i = 0; i < count; ++i) {
    require(weights[i].dim() == 2);
    require_like(x, weights[i], {widths.emplace_back(weights[i].size(0)), d});
    require_like(x, biases[i], {widths[i]});
    adapters.require_fit(i, widths[i], d);
  }
  if (tier_for(x) == Tier::kReference || is_empty(x) || std::ranges::any_of(weights, is_empty)) {
    return run_reference<Tensors>("projections_forward", x, weights, b1, b2, b3, settings, seed,
                                  factors);
  }
  Call call(x);
  call.require_product_sizes({token_count(x), d, std::ranges::max(widths)});
  Tensors results;
  with_steps(call, [&](Steps& steps) {
    LowRankSteps low_rank(call, steps, adapters, 0, d, widths);
    const Matrix input = low_rank.operand(call.view(x));
    Matrix w[kProjections];
    gemm::LinearArgs products[kProjections];
    for (size_t i = 0; i < count; ++i) {
      w[i] = steps.operand(call.view(weights[i]));
      products[i] = {{{input, w[i]}},
                     call.result(results, with_width(x, widths[i]), call.dtype()),
                     call.view(biases[i])};
    }
    if (adapters) {
      low_rank.prepare_reduce();
      low_rank.prepare_terms(w, false);
      low_rank.begin_chunk(0, call.result(results, {input.rows, adapters.width()}, call.dtype()),
                           true);
      low_rank.reduce(input);
      for (size_t i = 0; i < count; ++i) products[i].low_rank = low_rank.term(i);
    }
    steps.linear({products, count});
    steps.finish();
  });
  return results;
}

Tensors backward(Tensors dys, OptionalTensor x, Tensors weights, int64_t wanted, int64_t in_float,
                 Floats settings, OptionalTensor seed, Tensors factors, OptionalTensor u) {
  const size_t count = dys.size();
  require(count >= 1 && dys[0].dim() >= 1 && weights.size() == (wanted & kX ? count : 0));
  const Tensor& first = dys[0];
  const Adapters adapters(first, settings, seed, factors, wanted);
  require_count(count, adapters);
  const bool reduces = adapters && !u;
  require(x ? x->dim() >= 1 : !reduces && !((wanted | adapters.needs()) & kWeights));
  require(weights.empty() || weights[0].dim() == 2);
  const int64_t d = x ? x->size(-1) : weights.empty() ? Adapters::kUnused : weights[0].size(1);
  require_like(first, x, with_width(first, d));
  Sizes widths;
  for (size_t i = 0; i < count; ++i) {
    require(dys[i].dim() >= 1);
    require_like(first, dys[i], with_width(first, widths.emplace_back(dys[i].size(-1))));
    if (wanted & kX) require_like(first, weights[i], {widths[i], d});
    adapters.require_fit(i, widths[i], d);
  }
  require_like(first, u, {token_count(first), adapters.width()});
  if (tier_for(first) == Tier::kReference || d == 0 || std::ranges::any_of(dys, is_empty)) {
    return run_reference<Tensors>("projections_backward", dys, x, weights, wanted, in_float,
                                  settings, seed, factors, u);
  }

  Call call(first);
  Tensors results;
  const auto result = [&](int bit, const Sizes& sizes) {
    const DType dtype = in_float >> bit & 1 ? DType::kFloat32 : call.dtype();
    return wanted >> bit & 1 ? call.result(results, sizes, dtype) : Matrix{};
  };
  gemm::LinearArgs dx{.out = result(0, with_width(first, d))};
  Matrix dy[kProjections], w[kProjections], dw[kProjections], db[kProjections];
  for (size_t i = 0; i < count; ++i) dw[i] = result(1 + i, {widths[i], d});
  for (size_t i = 0; i < count; ++i) db[i] = result(1 + kProjections + i, {widths[i]});

  with_steps(call, [&](Steps& steps) {
    LowRankSteps low_rank(call, steps, adapters, 0, d, widths);
    for (size_t i = 0; i < count; ++i) dy[i] = call.view(dys[i]);
    for (size_t i = 0; i < count && adapters; ++i) dy[i] = steps.row_operand(dy[i]);
    for (size_t i = 0; i < weights.size(); ++i) w[i] = call.view(weights[i]);
    steps.make_operands({dy, count});
    steps.make_operands({w, count});
    const Matrix input = low_rank.operand(call.view(x));
    std::vector<gemm::LinearArgs> products;
    if (adapters) {
      low_rank.prepare_backward(w[0]);
      if (reduces) low_rank.prepare_reduce();
      low_rank.begin_chunk(0,
                           u ? steps.row_operand(call.view(u))
                             : call.scratch(input.rows, adapters.width(), call.dtype()),
                           reduces);
      if (reduces) low_rank.reduce(input);
      dx.low_rank = low_rank.backward(dy);
      low_rank.add_other_products(input, products);
      steps.in_batches(std::exchange(products, {}));
      low_rank.collect(results);
    }
    for (size_t i = 0; i < count; ++i) {
      dx.terms[i] = {dy[i], w[i].t()};
      if (dw[i])
        products.push_back({.terms = {{dy[i].t(), input.t()}}, .out = dw[i], .a_sum = db[i]});
      else if (db[i])
        steps.sum_columns(dy[i], db[i]);
    }
    if (dx.out) products.push_back(dx);
    steps.in_batches(products);
    steps.flush();
    steps.finish();
  });
  return results;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(xops, CUDA, m) {
  m.impl("projections_forward", TORCH_BOX(&forward));
  m.impl("projections_backward", TORCH_BOX(&backward));
}

}  // namespace xops
