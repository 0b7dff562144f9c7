// The row kernels of the linear cross-entropy. Tokens are sorted into slots, those with a label
// first, and the products then work on chunks of slots.
#pragma once

#include "common/device.h"
#include "common/matrix.h"
#include "common/rows_in_use.h"
#include "common/softmax.h"

namespace xops::rowwise {

// As in xops/_ops/cross_entropy.py.
enum class Reduction { kNone, kMean, kSum };

// What log_probs_forward returns for each token. xops/_ops/log_probs.py describes it.
struct TokenStatistics {
  enum Field { kLogProb, kLogSumExp, kEntropy, kMeanLogit, kTopLogit, kDepth, kFields };
  float* fields[kFields];
  int64_t* top_tokens;

  XOPS_HOST_DEVICE explicit operator bool() const { return top_tokens; }
};

// The gradients of each token's results. Without any, each loss has a gradient of 1.
struct TokenGradients {
  const float* dlosses;
  // All or none of these. The last two are the forward's statistics.
  const float *dlogsumexps, *dentropies, *top_logits, *depths;

  XOPS_HOST_DEVICE bool are_tilted() const { return dlogsumexps; }
};

struct Tokens {
  int count;
  const int64_t* targets;
  int* in_slot;                // the token in each slot
  int* labelled;               // how many have a label
  float* losses;               // of each token
  TokenStatistics statistics;  // optional
};

// Fills in_slot and labelled, and gives the other tokens results of 0. A label outside the
// vocabulary fails a device-side assertion, as it does in PyTorch.
void sort_tokens(const Tokens& tokens, int64_t ignore_index, int vocabulary, const Stream& stream);

// loss = the sum or mean of the tokens' losses, and factor = `pending`, over their count for a
// mean.
struct TotalArgs {
  Tokens tokens;
  bool mean;
  float pending;  // or 0 for a factor of 1
  float *loss, *factor;
};
void total_loss(const TotalArgs& args, const Stream& stream);

// One chunk of slots. All matrices but the first three are padded, and have a row for each slot.
struct LossChunk {
  Tokens tokens;
  RowsInUse in_use;
  Matrix all_x, weight, bias;
  LogitMap map;
  float smoothing;

  TokenGradients upstream;
  float multiplier;  // of all gradients
  bool mean;         // divides them by the number of labelled tokens

  Matrix x;
  Matrix logits;  // becomes their gradient, up to the row's scale
  int* labels;
  float* label_logits;  // optional
  Tilt* tilts;          // optional
  bool wants_gradient;
  // For a gradient: each row's scale, also as a row vector of the operands' dtype. The rows of x
  // are multiplied by it. Unused rows are zeroed as far as a multiple of `granule`.
  float* scales;
  Matrix narrow_scales;
  int granule;
};

// Fills x, labels, label_logits and tilts.
void gather_tokens(const LossChunk& chunk, const Stream& stream);

// The losses, the statistics and the gradient, from logits that hold the products plus the bias.
void finish_logits(const LossChunk& chunk, const Stream& stream);

// The same from what the softmax epilogue left.
void finish_exponentials(const LossChunk& chunk, const SoftmaxTiles& tiles, const Stream& stream);

// Each slot's row of the fp32 `rows`, scaled, to its token's row of dx; zeros for an unused slot.
void scatter_tokens(const LossChunk& chunk, const Matrix& rows, const Matrix& dx,
                    const Stream& stream);

}  // namespace xops::rowwise
