// The output projection and the softmax over its logits, in chunks of tokens.
#pragma once

#include "gemm/queue.h"
#include "rowwise/loss.h"

namespace xops {

struct Loss {
  Matrix x, weight, bias;
  const int64_t* targets;
  int64_t ignore_index;
  rowwise::Reduction reduction;
  LogitMap map;
  float smoothing;
  int64_t workspace;                 // in bytes, for a chunk
  rowwise::TokenGradients upstream;  // optional

  // The results. All but the first two are optional.
  float* loss;    // one, or one for each token
  float* factor;  // that the gradients still have to be multiplied by
  rowwise::TokenStatistics statistics;
  Matrix dx, dweight, dbias;
  // In the place of dweight, for loss_weight_gradient(): the logits' gradient, the tokens' x, and
  // how many rows of these are in use.
  Matrix dlogits, rows;
  int* rows_in_use;
};

void compute_loss(Queue& queue, const Loss& loss);

// The weight's gradient from the rows of x, or the bias's from the rows' scales.
void loss_weight_gradient(Queue& queue, const Matrix& dlogits, const Matrix& rows,
                          const RowsInUse& in_use, const Matrix& total);

}  // namespace xops
