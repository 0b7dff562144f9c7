// The arithmetic of one token's softmax, which the loss's row kernels share.
#pragma once

#include "common/softmax.cuh"
#include "rowwise/loss.h"

namespace xops::rowwise {

// The label is kept apart from the other words, so that a probability near 1 loses no digits.
struct RowSoftmax {
  float base, label_logit;
  float others, label;  // the sums of exp(logit - base)

  __device__ RowSoftmax(PartialSoftmax others, float label_logit)
      : base(others.base),
        label_logit(label_logit),
        others(others.sum),
        label(expf(label_logit - others.base)) {}

  __device__ __forceinline__ float sum() const { return others + label; }

  __device__ __forceinline__ float loss() const {
    return base == label_logit ? log1pf(others) : (base - label_logit) + logf(sum());
  }
};

// A row's largest logit, and how far below it the softmax expects a logit to lie.
struct Peak {
  float top, depth;

  // From the other words' sum of exp(logit - base) (top - logit).
  static __device__ __forceinline__ Peak of(const RowSoftmax& softmax, float top, float moment) {
    return {top, (moment + softmax.label * below(top, softmax.label_logit)) / softmax.sum()};
  }
};

// The gradients of a token's results, as a size and each one's share of it.
struct Upstream {
  float size, loss = 1, logsumexp = 0, entropy = 0;

  __device__ Upstream(const TokenGradients& all, int token)
      : size(all.dlosses ? all.dlosses[token] : 1) {
    if (!all.are_tilted()) return;
    const float dloss = size, dlogsumexp = all.dlogsumexps[token], dentropy = all.dentropies[token];
    size = fabsf(dloss) + fabsf(dlogsumexp) + fabsf(dentropy);
    if (size == 0) return;
    loss = dloss / size, logsumexp = dlogsumexp / size, entropy = dentropy / size;
  }

  // For every word but the label.
  __device__ __forceinline__ Tilt tilt(const Peak& peak) const {
    return {loss + logsumexp - entropy * peak.depth, -entropy, peak.top};
  }

  // The gradient of the label's logit, times the softmax's sum and over the size.
  __device__ __forceinline__ float at_label(const RowSoftmax& softmax, const Peak& peak) const {
    const float own = logsumexp + entropy * (below(peak.top, softmax.label_logit) - peak.depth);
    return softmax.label * own - loss * softmax.others;
  }
};

// What the forward found, if the gradients need it.
__device__ __forceinline__ Peak saved_peak(const TokenGradients& all, int token) {
  return all.are_tilted() ? Peak{all.top_logits[token], all.depths[token]} : Peak{};
}

}  // namespace xops::rowwise
