// Routed experts: each token's y is the sum of its chosen gated MLPs, each times its score.
//
// The choices are sorted by expert, so that each product is one grouped Gemm. All widths are
// multiples of 8, and every operand can be read where it lies.
#pragma once

#include "gemm/queue.h"
#include "rowwise/experts.h"

namespace xops {

// Each expert's x weight' + bias + scale x a' b'.
struct ExpertLinear {
  gemm::Operand weight;  // [outputs, inputs]
  Matrix bias;           // a row for each expert
  gemm::Operand a, b;    // [rank, inputs] and [outputs, rank], which lie as the weight does
  float scale;
  bool transposed;  // the three lie by columns, and so do their gradients
  Result dweight, dbias, da, db;

  bool needs_input() const { return dweight || da || db; }
  bool has_gradients() const { return needs_input() || dbias; }
};

struct Experts {
  ExpertLinear gate_up, down;
  ExpertGate gate;
  rowwise::Choices choices;
};

// Without x it begins at the hidden values, and without y it ends at them.
struct ExpertsForward {
  Matrix x, y;
  Matrix hidden, kept;  // optional: each sorted choice's hidden values, and its gate and up
};
void experts_forward(Queue& queue, const Experts& experts, const ExpertsForward& pass);

// The same without a sort or a Gemm, for a few tokens, weights that lie by rows and no adapters.
void stream_experts(Queue& queue, const Experts& experts, const Matrix& x, const Matrix& y);

struct ExpertsBackward {
  Matrix dy, x;
  Matrix kept;         // without it, gate and up are computed again
  bool may_overwrite;  // that
  Result dx, dscores;
};
void experts_backward(Queue& queue, const Experts& experts, const ExpertsBackward& pass);

}  // namespace xops
