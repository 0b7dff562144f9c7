// The linear cross-entropy and log-probabilities. xops/_ops/cross_entropy.py and log_probs.py
// document the ops.
#include "ops/arguments.h"
#include "ops/steps.h"
#include "rowwise/loss.h"

namespace xops {
namespace {

using rowwise::LossChunk;
using rowwise::Reduction;
using rowwise::TokenStatistics;

enum Wanted { kX = 1, kWeight = 2, kBias = 4, kWeightLater = 8 };

// A few roundings of a running total stay within the accuracy rule, and spare an fp32 copy of it.
constexpr int64_t kMostNarrowChunks = 4;
// Lifts the probabilities of a large vocabulary into fp16's normal range.
constexpr float kHalfLift = 1 << 15;
// Each chunk makes a pass over the weight and its gradient, and a short chunk cannot hide that. So
// a larger vocabulary than this gets more memory, and not shorter chunks.
constexpr int64_t kMostCountedWords = 200'000, kMostCountedFrozenWords = 800'000;

// As many slots as the workspace has room for, in equal chunks.
int64_t chunk_slots(int64_t tokens, int64_t bytes_for_each, int64_t workspace) {
  const int64_t most = std::clamp<int64_t>(workspace / bytes_for_each, 1, gemm::kMaxExtent);
  return most < 256 ? std::min(tokens, most) : chunk_length(tokens, most / 256 * 256);
}

// PyTorch gives cuBLAS a bias as an epilogue only if the result is dense. Any other result can get
// a kernel with twice the error of eager's, which the softmax magnifies.
bool needs_dense_logits(const Call& call, bool has_bias, int64_t v) {
  return !call.hopper() && has_bias && padded(v) != v;
}

void store_logits(Call& call, Steps& steps, const LossChunk& c, const Matrix& weight) {
  const bool dense = needs_dense_logits(call, bool(c.bias), weight.rows);
  const Matrix out = dense ? call.dense_scratch(c.x.rows, weight.rows, call.dtype()) : c.logits;
  steps.live_linear({{{{c.x, weight}}, out, c.bias}, {c.live}});
  if (!dense) return;
  const rowwise::Copy pad{out, c.logits};
  rowwise::copy({&pad, 1}, call.stream());
  call.release(out);
}

// Fills the chunk's losses and, for a gradient, its logits' matrix and scales.
void through_softmax(Call& call, Steps& steps, LossChunk& c, const Matrix& weight, bool fused) {
  const int size = c.live.size;
  const bool is_kept = bool(c.logits);
  if (!is_kept) {
    c.x = call.scratch(size, weight.cols, call.dtype());
    if (c.wants_gradient || !fused) c.logits = call.scratch(size, weight.rows, call.dtype());
  }
  c.labels = call.array<int>(size);
  if (fused) c.label_logits = call.array<float>(size);
  if (fused && c.upstream.are_tilted()) c.tilts = call.array<Tilt>(size);
  if (c.wants_gradient) {
    c.scales = call.array<float>(size);
    c.narrow_scales = call.scratch(1, size, call.dtype());
    c.granule = call.hopper() && !is_kept ? gemm::kTileK : size;
  }
  rowwise::gather_tokens(c, call.stream());
  if (fused) {
    const SoftmaxTiles tiles = static_cast<HopperSteps&>(steps).softmax(
        {c.live, c.x, weight, c.bias, c.map, c.labels, c.label_logits, c.logits, nullptr, nullptr,
         c.tilts},
        bool(c.tokens.statistics));
    rowwise::finish_exponentials(c, tiles, call.stream());
  } else {
    store_logits(call, steps, c, weight);
    rowwise::finish_logits(c, call.stream());
  }
}

// The weight's gradient from the rows of x, or the bias's from the scales.
void sum_over_tokens(Steps& steps, const Matrix& dlogits, const Matrix& rows, const Live& live,
                     const Matrix& total) {
  steps.live_linear(
      {{.terms = {{dlogits.t(), rows.t()}}, .out = total, .accumulate = live.first > 0},
       {live, true}});
}

// The arguments that the ops share.
struct Problem {
  const Tensor &x, &weight;
  const OptionalTensor& bias;
  const Tensor& target;
  int64_t ignore_index;
  Reduction reduction;
  double smoothing, scale, cap;
  int64_t wanted, in_float, workspace;

  Sizes token_sizes() const { return {x.sizes().begin(), x.sizes().end() - 1}; }

  // Refuses bad arguments, and says whether the kernels take these.
  bool has_kernel() const {
    require(x.dim() >= 1 && weight.dim() == 2 && target.scalar_type() == ScalarType::Long);
    const int64_t d = x.sizes().back(), v = weight.size(0);
    require_like(x, weight, {v, d});
    require_like(x, bias, {v});
    require_beside(x, target, token_sizes());
    require(bias || !(wanted & kBias));
    return tier_for(x) != Tier::kReference && std::min({target.numel(), d, v}) > 0;
  }

  // A number for each token, which `kept` keeps alive.
  const float* for_each_token(const Call& call, const Tensor& values, Tensors& kept) const {
    require_beside(x, values, token_sizes());
    require(values.scalar_type() == ScalarType::Float);
    return data<float>(kept.emplace_back(call.contiguous(values)));
  }
};

// Returns what cross_entropy_forward does.
Tensors solve(Call& call, const Problem& problem, const rowwise::TokenGradients& upstream,
              const TokenStatistics& statistics = {}) {
  const Tensor &x = problem.x, &weight = problem.weight;
  const int64_t d = x.sizes().back(), v = weight.size(0), t = problem.target.numel();
  const int64_t wanted = problem.wanted;
  check_limit(std::max({t, d, v}), gemm::kMaxExtent, "T, D or V", "2^28");
  const Tensor target = call.contiguous(problem.target);
  const DType dtype = call.dtype();
  const bool half = dtype == DType::kFloat16, reduces = problem.reduction != Reduction::kNone;
  const bool mean = problem.reduction == Reduction::kMean;
  // The epilogue's exponentials need bf16's range, and cannot take in the smoothing's constant.
  const bool fused = call.hopper() && problem.smoothing == 0 && !(half && wanted);
  const bool lifted = half && reduces && wanted;
  const int logit_copies =
      (wanted || !fused) + needs_dense_logits(call, problem.bias.has_value(), v);
  const int64_t words = std::min(v, wanted & kWeight ? kMostCountedWords : kMostCountedFrozenWords);
  const int64_t partial_bytes = words / 16 + (statistics ? words / 8 : 0);
  const int64_t token_bytes = logit_copies * size_of(dtype) * padded(words) + partial_bytes +
                              (size_of(dtype) + 4) * padded(d);
  const int64_t chunk = wanted & kWeightLater ? t : chunk_slots(t, token_bytes, problem.workspace);

  Tensors results{call.empty(reduces ? Sizes{} : problem.token_sizes(), DType::kFloat32),
                  call.empty({}, DType::kFloat32)};
  const auto result = [&](Wanted input, const Sizes& sizes) {
    const DType type = half || problem.in_float & input ? DType::kFloat32 : dtype;
    return wanted & input ? call.result(results, sizes, type) : Matrix{};
  };
  const Matrix dx = result(kX, sizes_of(x));
  Matrix totals[] = {result(kWeight, {v, d}), result(kBias, {v}).t()};
  std::vector<rowwise::Copy> narrowings;
  for (Matrix& total : totals) {
    if (!total || total.dtype == DType::kFloat32 || t <= kMostNarrowChunks * chunk) continue;
    const Matrix wide = call.dense_scratch(v, total.cols, DType::kFloat32);
    narrowings.push_back({wide, std::exchange(total, wide)});
  }

  Matrix kept_logits, kept_x;
  if (wanted & kWeightLater) {
    kept_logits = call.view(results.emplace_back(call.empty_padded({t, v}, dtype)));
    kept_x = call.view(results.emplace_back(call.empty_padded({t, d}, dtype)));
    results.push_back(call.empty_int32());
  }

  int* const slots = call.array<int>(t + 1);
  const rowwise::Tokens tokens{int(t),
                               data<int64_t>(target),
                               slots,
                               kept_x ? data<int>(results.back()) : slots + t,
                               reduces ? call.array<float>(t) : data<float>(results[0]),
                               statistics};
  const LossChunk common{
      .tokens = tokens,
      .all_x = call.view(x),
      .weight = call.view(weight),
      .bias = call.view(problem.bias),
      .map = {float(problem.scale), float(problem.cap)},
      .smoothing = float(problem.smoothing),
      .upstream = upstream,
      .multiplier = lifted ? kHalfLift / std::max<float>(1e-20, std::abs(problem.scale)) : 1,
      .mean = mean && !lifted,
      .x = kept_x,
      .logits = kept_logits,
      .wants_gradient = wanted != 0};
  rowwise::sort_tokens(tokens, problem.ignore_index, v, call.stream());

  with_steps(call, [&](Steps& steps) {
    const Matrix w = steps.operand(common.weight);
    steps.in_chunks(t, chunk, [&](int64_t first, int64_t count) {
      LossChunk c = common;
      c.live = {tokens.labelled, int(first), int(count)};
      through_softmax(call, steps, c, w, fused);
      if (dx) {
        const Matrix rows = call.scratch(count, d, DType::kFloat32);
        steps.live_linear({{{{c.logits, w.t()}}, rows}, {c.live}});
        rowwise::scatter_tokens(c, rows, dx, call.stream());
      }
      if (totals[0]) sum_over_tokens(steps, c.logits, c.x, c.live, totals[0]);
      if (totals[1]) sum_over_tokens(steps, c.logits, c.narrow_scales.t(), c.live, totals[1]);
    });
  });
  rowwise::copy(narrowings, call.stream());
  rowwise::total_loss({tokens, mean, lifted ? 1 / common.multiplier : 0,
                       reduces ? data<float>(results[0]) : nullptr, data<float>(results[1])},
                      call.stream());
  return results;
}

Tensors forward(Tensor x, Tensor weight, OptionalTensor bias, Tensor target, OptionalTensor dlosses,
                int64_t ignore_index, int64_t reduction, double smoothing, double scale, double cap,
                int64_t wanted, int64_t in_float, int64_t workspace) {
  require(reduction >= 0 && reduction <= 2);
  const Problem problem{x,         weight, bias, target, ignore_index, Reduction(reduction),
                        smoothing, scale,  cap,  wanted, in_float,     workspace};
  if (!problem.has_kernel()) {
    return run_reference<Tensors>("cross_entropy_forward", x, weight, bias, target, dlosses,
                                  ignore_index, reduction, smoothing, scale, cap, wanted, in_float,
                                  workspace);
  }
  Call call(x);
  Tensors kept;
  return solve(call, problem, {dlosses ? problem.for_each_token(call, *dlosses, kept) : nullptr});
}

Tensors log_probs_forward(Tensor x, Tensor weight, OptionalTensor bias, Tensor target,
                          int64_t ignore_index, double scale, double cap, int64_t wanted,
                          int64_t in_float, int64_t workspace) {
  const Problem problem{x, weight, bias, target, ignore_index, Reduction::kSum,
                        0, scale,  cap,  wanted, in_float,     workspace};
  if (!problem.has_kernel()) {
    return run_reference<Tensors>("log_probs_forward", x, weight, bias, target, ignore_index, scale,
                                  cap, wanted, in_float, workspace);
  }
  Call call(x);
  const Sizes sizes = problem.token_sizes();
  Tensors results;
  TokenStatistics statistics;
  for (float*& field : statistics.fields)
    field = data<float>(results.emplace_back(call.empty(sizes, DType::kFloat32)));
  statistics.top_tokens = data<int64_t>(results.emplace_back(call.empty_int64(sizes)));
  const Tensors of_loss = solve(call, problem, {}, statistics);
  results.insert(results.end(), of_loss.begin() + 1, of_loss.end());
  return results;
}

Tensors log_probs_backward(Tensor x, Tensor weight, OptionalTensor bias, Tensor target,
                           Tensor dlosses, Tensor dlogsumexp, Tensor dentropy, Tensor top_logit,
                           Tensor depth, int64_t ignore_index, double scale, double cap,
                           int64_t wanted, int64_t in_float, int64_t workspace) {
  require(wanted > 0 && wanted < kWeightLater);
  const Problem problem{x, weight, bias, target, ignore_index, Reduction::kNone,
                        0, scale,  cap,  wanted, in_float,     workspace};
  if (!problem.has_kernel()) {
    return run_reference<Tensors>("log_probs_backward", x, weight, bias, target, dlosses,
                                  dlogsumexp, dentropy, top_logit, depth, ignore_index, scale, cap,
                                  wanted, in_float, workspace);
  }
  Call call(x);
  Tensors kept;
  const auto each = [&](const Tensor& values) {
    return problem.for_each_token(call, values, kept);
  };
  const Tensors results =
      solve(call, problem,
            {each(dlosses), each(dlogsumexp), each(dentropy), each(top_logit), each(depth)});
  return {results.begin() + 2, results.end()};
}

Tensor weight_gradient(Tensor dlogits, Tensor rows, Tensor count, bool in_float) {
  require(dlogits.dim() == 2 && rows.dim() == 2 && count.scalar_type() == ScalarType::Int);
  const int64_t t = dlogits.size(0), v = dlogits.size(1), d = rows.size(1);
  require_like(dlogits, rows, {t, d});
  require_beside(dlogits, count, {});
  if (tier_for(rows) == Tier::kReference || std::min({t, d, v}) == 0)
    return run_reference<Tensor>("cross_entropy_weight_gradient", dlogits, rows, count, in_float);
  Call call(rows);
  const bool widens = in_float || call.dtype() == DType::kFloat16;
  const Tensor result = call.empty({v, d}, widens ? DType::kFloat32 : call.dtype());
  with_steps(call, [&](Steps& steps) {
    sum_over_tokens(steps, steps.operand(call.view(dlogits)), steps.operand(call.view(rows)),
                    {data<int>(count), 0, int(t)}, call.view(result));
  });
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(xops, CUDA, m) {
  m.impl("cross_entropy_forward", TORCH_BOX(&forward));
  m.impl("cross_entropy_weight_gradient", TORCH_BOX(&weight_gradient));
  m.impl("log_probs_forward", TORCH_BOX(&log_probs_forward));
  m.impl("log_probs_backward", TORCH_BOX(&log_probs_backward));
}

}  // namespace xops
