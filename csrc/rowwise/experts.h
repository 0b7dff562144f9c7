// The row kernels of routed experts. A choice is one of a token's K experts, and has one row in the
// order by expert. All matrices but the scores are in 16 bits, with rows of whole 16-byte chunks.
#pragma once

#include "common/device.h"
#include "common/expert_gate.h"
#include "common/matrix.h"
#include "common/row_groups.h"

namespace xops::rowwise {

inline constexpr int kMaxExperts = 1024;  // the sort has a thread for each

// Both arrays are dense [T, K].
struct Choices {
  const void* experts;
  bool are_64_bit;
  Matrix scores;
  int expert_count;  // a choice of this or a later expert is skipped

  XOPS_HOST_DEVICE int per_token() const { return scores.cols; }
  XOPS_HOST_DEVICE int count() const { return scores.rows * scores.cols; }

  Choices of_tokens(int64_t first, int64_t tokens) const {
    const char* start =
        static_cast<const char*>(experts) + first * scores.cols * (are_64_bit ? 8 : 4);
    return {start, are_64_bit, scores.slice_rows(first, tokens), expert_count};
  }
};

struct Routing {
  Choices choices;
  RowGroups groups;
  int* rows;      // of each choice, or -1 if it is skipped
  int* tokens;    // of each row
  float* scores;  // of each row
};

// Fills the routing from its choices. Each expert's rows are in the order of their tokens.
// `counts` is scratch memory for expert_count times sort_blocks() numbers.
void sort_choices(const Routing& routing, int* counts, const Stream& stream);
int sort_blocks(int choices);

// Each choice's row gets its token's. With `scored`, that is multiplied by its score.
void spread_tokens(const Routing& routing, const Matrix& tokens, bool scored, const Matrix& rows,
                   const Stream& stream);

// Each token gets the sum of its choices' rows, in any dtype. With `scored`, each is multiplied by
// its score.
void collect_tokens(const Routing& routing, const Matrix& rows, bool scored, const Matrix& tokens,
                    const Stream& stream);

// A score's gradient is the dot product of its token's dy with its row's result, or 0 if it is
// skipped.
struct ScoreGradients {
  Routing routing;
  Matrix dy, results;
  // In place of the results: each row's dot product without the bias, and any biases.
  const float* sums;
  Matrix biases;
  Matrix dscores;  // dense, in any dtype
};
void score_gradients(const ScoreGradients& args, const Stream& stream);

// Adds to each row its group's row of `biases`.
void add_biases(const RowGroups& groups, const Matrix& biases, const Matrix& rows,
                const Stream& stream);

// Each expert's row of `sums`, in any dtype, gets the sum of its rows. With `of_tokens`, `values`
// has a row for each token, and a choice's row is that times its score.
void sum_by_expert(const Routing& routing, const Matrix& values, bool of_tokens, const Matrix& sums,
                   const Stream& stream);

// An ExpertGate, for the gates that no epilogue has. Every matrix but `gate_up` is optional.
struct ExpertGateArgs {
  ExpertGate gate;
  const int* rows_in_use;
  Matrix gate_up;
  Matrix hidden;
  // The rest is for a backward, and does what gemm::GateGrad does.
  const float* scores;
  Matrix dhidden, dgate_up;  // these may be the very memory of `hidden` and of `gate_up`
  float* score_gradients;
};
void expert_gate(const ExpertGateArgs& args, const Stream& stream);

// Each expert's weight [outputs, inputs] and bias.
struct StackedLinear {
  Matrix weight;  // the first expert's
  int64_t weight_stride;
  Matrix bias;  // optional, with a row for each expert
};

// A whole forward for a few tokens, without a sort: each choice reads its expert's weights.
struct StreamedExperts {
  Choices choices;
  ExpertGate gate;
  StackedLinear gate_up, down;
  Matrix x, y;
  Matrix hidden;  // scratch, with a row for each choice
};
void stream_experts(const StreamedExperts& args, const Stream& stream);

}  // namespace xops::rowwise
