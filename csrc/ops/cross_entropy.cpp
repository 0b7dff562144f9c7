// The linear cross-entropy and log-probabilities. xops/_ops/cross_entropy.py and log_probs.py
// document the ops.
#include "gemm/sm90/planner.h"
#include "layers/loss.h"
#include "ops/arguments.h"

namespace xops {
namespace {

using rowwise::Reduction;

// Saved programs hold these flags as one number.
struct Gradients {
  bool x, weight, bias, weight_later;
  Gradients(int64_t flags)
      : x(flags & 1), weight(flags & 2), bias(flags & 4), weight_later(flags & 8) {}
};

// The arguments that the ops share.
struct Arguments {
  const Tensor &x, &weight;
  const OptionalTensor& bias;
  const Tensor& target;
  int64_t ignore_index;
  Reduction reduction;
  double smoothing, scale, cap;
  Gradients wanted, in_float;
  int64_t workspace;

  Sizes token_sizes() const { return {x.sizes().begin(), x.sizes().end() - 1}; }

  // Refuses bad arguments, and says whether the kernels take these.
  bool has_kernel() const {
    XOPS_REQUIRE(x.dim() >= 1 && weight.dim() == 2 && (bias || !wanted.bias));
    const int64_t d = x.size(-1), v = weight.size(0), t = target.numel();
    require_like("weight", x, weight, {v, d});
    require_like("bias", x, bias, {v});
    require_beside("target", x, target, token_sizes(), type_code(ScalarType::Long));
    if (tier_for(x) == Tier::kReference || std::min({t, d, v}) == 0) return false;
    check_limit(std::max({t, d, v}), gemm::kMaxExtent, "T, D or V", "2^28");
    return true;
  }

  const float* for_each_token(Call& call, const char* name, const Tensor& values) const {
    require_beside(name, x, values, token_sizes(), type_code(ScalarType::Float));
    return data<float>(call.contiguous(values));
  }

  // Appends what cross_entropy_forward returns to the call's results.
  Tensors solve(Call& call, const rowwise::TokenGradients& upstream,
                const rowwise::TokenStatistics& statistics = {}) const {
    const int64_t d = x.size(-1), v = weight.size(0), t = target.numel();
    const auto gradient = [&](bool Gradients::* input, SizesView sizes) {
      const bool widens = in_float.*input || call.dtype() == DType::kFloat16;
      return wanted.*input ? call.new_result(sizes, widens ? DType::kFloat32 : call.dtype())
                           : Matrix{};
    };
    Loss loss{
        .x = call.view(x),
        .weight = call.view(weight),
        .bias = call.view(bias),
        .targets = data<int64_t>(call.contiguous(target)),
        .ignore_index = ignore_index,
        .reduction = reduction,
        .map = {float(scale), float(cap)},
        .smoothing = float(smoothing),
        .workspace = workspace,
        .upstream = upstream,
        .loss = call.new_array<float>(reduction == Reduction::kNone ? token_sizes() : Sizes{}),
        .factor = call.new_array<float>({}),
        .statistics = statistics,
        .dx = gradient(&Gradients::x, x.sizes()),
        .dweight = gradient(&Gradients::weight, {v, d}),
        .dbias = gradient(&Gradients::bias, {v})};
    if (wanted.weight_later) {
      loss.dlogits = call.view(call.new_padded_result({t, v}));
      loss.rows = call.view(call.new_padded_result({t, d}));
      loss.rows_in_use = call.new_array<int>({});
    }
    compute_loss(call.queue, loss);
    return call.finish();
  }
};

Tensors forward(Tensor x, Tensor weight, OptionalTensor bias, Tensor target, OptionalTensor dlosses,
                int64_t ignore_index, int64_t reduction, double smoothing, double scale, double cap,
                int64_t wanted, int64_t in_float, int64_t workspace) {
  XOPS_REQUIRE(reduction >= 0 && reduction <= 2);
  const Arguments arguments{x,         weight, bias, target, ignore_index, Reduction(reduction),
                            smoothing, scale,  cap,  wanted, in_float,     workspace};
  if (!arguments.has_kernel()) {
    return run_reference<Tensors>("cross_entropy_forward", x, weight, bias, target, dlosses,
                                  ignore_index, reduction, smoothing, scale, cap, wanted, in_float,
                                  workspace);
  }
  Call call(x);
  return arguments.solve(call,
                         {dlosses ? arguments.for_each_token(call, "dlosses", *dlosses) : nullptr});
}

Tensors log_probs_forward(Tensor x, Tensor weight, OptionalTensor bias, Tensor target,
                          int64_t ignore_index, double scale, double cap, int64_t wanted,
                          int64_t in_float, int64_t workspace) {
  const Arguments arguments{x, weight, bias, target, ignore_index, Reduction::kSum,
                            0, scale,  cap,  wanted, in_float,     workspace};
  if (!arguments.has_kernel()) {
    return run_reference<Tensors>("log_probs_forward", x, weight, bias, target, ignore_index, scale,
                                  cap, wanted, in_float, workspace);
  }
  Call call(x);
  const Sizes sizes = arguments.token_sizes();
  rowwise::TokenStatistics statistics;
  for (float*& field : statistics.fields) field = call.new_array<float>(sizes);
  statistics.top_tokens = call.new_array<int64_t>(sizes);
  Tensors results = arguments.solve(call, {}, statistics);
  results.erase(results.begin() + std::size(statistics.fields) + 1);  // the sum of the losses
  return results;
}

Tensors log_probs_backward(Tensor x, Tensor weight, OptionalTensor bias, Tensor target,
                           Tensor dlosses, Tensor dlogsumexp, Tensor dentropy, Tensor top_logit,
                           Tensor depth, int64_t ignore_index, double scale, double cap,
                           int64_t wanted, int64_t in_float, int64_t workspace) {
  const Arguments arguments{x, weight, bias, target, ignore_index, Reduction::kNone,
                            0, scale,  cap,  wanted, in_float,     workspace};
  XOPS_REQUIRE(wanted > 0 && !arguments.wanted.weight_later);
  if (!arguments.has_kernel()) {
    return run_reference<Tensors>("log_probs_backward", x, weight, bias, target, dlosses,
                                  dlogsumexp, dentropy, top_logit, depth, ignore_index, scale, cap,
                                  wanted, in_float, workspace);
  }
  Call call(x);
  const Tensors results =
      arguments.solve(call, {arguments.for_each_token(call, "dlosses", dlosses),
                             arguments.for_each_token(call, "dlogsumexp", dlogsumexp),
                             arguments.for_each_token(call, "dentropy", dentropy),
                             arguments.for_each_token(call, "top_logit", top_logit),
                             arguments.for_each_token(call, "depth", depth)});
  return {results.begin() + 2, results.end()};  // without the losses and the factor
}

Tensor weight_gradient(Tensor dlogits, Tensor rows, Tensor count, bool in_float) {
  XOPS_REQUIRE(dlogits.dim() == 2 && rows.dim() == 2);
  const int64_t t = dlogits.size(0), v = dlogits.size(1), d = rows.size(1);
  require_like("rows", dlogits, rows, {t, d});
  require_beside("count", dlogits, count, {}, type_code(ScalarType::Int));
  if (tier_for(rows) == Tier::kReference || std::min({t, d, v}) == 0)
    return run_reference<Tensor>("cross_entropy_weight_gradient", dlogits, rows, count, in_float);
  Call call(rows);
  Queue& queue = call.queue;
  const bool widens = in_float || call.dtype() == DType::kFloat16;
  loss_weight_gradient(queue, queue.operand(call.view(dlogits)), queue.operand(call.view(rows)),
                       {data<int>(count), 0, int(t)},
                       call.new_result({v, d}, widens ? DType::kFloat32 : call.dtype()));
  return call.finish()[0];
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(xops, CUDA, m) {
  m.impl("cross_entropy_forward", TORCH_BOX(&forward));
  m.impl("cross_entropy_weight_gradient", TORCH_BOX(&weight_gradient));
  m.impl("log_probs_forward", TORCH_BOX(&log_probs_forward));
  m.impl("log_probs_backward", TORCH_BOX(&log_probs_backward));
}

}  // namespace xops
