// Three projections of one input. xops/_ops/qkv.py documents the ops.
#include "ops/arguments.h"
#include "ops/steps.h"

namespace xops {
namespace {

constexpr int kCount = 3;

bool is_empty(const Tensor& tensor) { return tensor.numel() == 0; }

Tensors forward(Tensor x, Tensors weights, OptionalTensor bq, OptionalTensor bk,
                OptionalTensor bv) {
  require(x.dim() >= 1 && weights.size() == kCount);
  const OptionalTensor biases[] = {bq, bk, bv};
  for (int i = 0; i < kCount; ++i) {
    require(weights[i].dim() == 2);
    require_like(x, weights[i], {weights[i].size(0), x.sizes().back()});
    require_like(x, biases[i], {weights[i].size(0)});
  }
  if (tier_for(x) == Tier::kReference || is_empty(x) || std::ranges::any_of(weights, is_empty)) {
    return run_reference<Tensors>("qkv_forward", x, weights, bq, bk, bv);
  }
  Call call(x);
  Tensors results;
  with_steps(call, [&](Steps& steps) {
    const Matrix input = steps.operand(call.view(x));
    gemm::LinearArgs products[kCount];
    for (int i = 0; i < kCount; ++i) {
      results.push_back(call.empty(with_width(x, weights[i].size(0)), call.dtype()));
      products[i] = {{{input, steps.operand(call.view(weights[i]))}},
                     call.view(results[i]),
                     call.view(biases[i])};
    }
    steps.linear(products);
    steps.finish();
  });
  return results;
}

// The bits of `wanted` are x, the three weights and the three biases.
Tensors backward(Tensors dys, OptionalTensor x, Tensors weights, int64_t wanted, int64_t in_float) {
  require(dys.size() == kCount && weights.size() == kCount && weights[0].dim() == 2);
  require(x || !(wanted & 0b1110));
  const Tensor& first = dys[0];
  const int64_t d = weights[0].size(1);
  require(first.dim() >= 1);
  require_like(first, x, with_width(first, d));
  for (int i = 0; i < kCount; ++i) {
    require(weights[i].dim() == 2);
    require_like(first, weights[i], {weights[i].size(0), d});
    require_like(first, dys[i], with_width(first, weights[i].size(0)));
  }
  if (tier_for(first) == Tier::kReference || d == 0 || std::ranges::any_of(dys, is_empty)) {
    return run_reference<Tensors>("qkv_backward", dys, x, weights, wanted, in_float);
  }

  Call call(first);
  Tensors results;
  const auto result = [&](int bit, const Sizes& sizes) {
    const DType dtype = in_float >> bit & 1 ? DType::kFloat32 : call.dtype();
    return wanted >> bit & 1 ? call.result(results, sizes, dtype) : Matrix{};
  };
  const Matrix dx = result(0, with_width(first, d));
  Matrix dy[kCount], w[kCount], dw[kCount], db[kCount];
  for (int i = 0; i < kCount; ++i) dw[i] = result(1 + i, sizes_of(weights[i]));
  for (int i = 0; i < kCount; ++i) db[i] = result(1 + kCount + i, {weights[i].size(0)});

  with_steps(call, [&](Steps& steps) {
    for (int i = 0; i < kCount; ++i) dy[i] = call.view(dys[i]), w[i] = call.view(weights[i]);
    steps.make_operands(dy);
    const Matrix input = steps.operand(call.view(x));
    std::vector<gemm::LinearArgs> products;
    for (int i = 0; i < kCount; ++i) {
      if (dw[i])
        products.push_back({.terms = {{dy[i].t(), input.t()}}, .out = dw[i], .a_sum = db[i]});
      else if (db[i])
        steps.sum_columns(dy[i], db[i]);
    }
    if (dx) {
      steps.make_operands(w);
      products.push_back({{{dy[0], w[0].t()}, {dy[1], w[1].t()}, {dy[2], w[2].t()}}, dx});
    }
    for (std::span<const gemm::LinearArgs> left = products; !left.empty();) {
      const size_t size = steps.next_batch(left, false);
      steps.linear(left.first(size));
      left = left.subspan(size);
    }
    steps.finish();
  });
  return results;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(xops, CUDA, m) {
  m.impl("qkv_forward", TORCH_BOX(&forward));
  m.impl("qkv_backward", TORCH_BOX(&backward));
}

}  // namespace xops
