// The Hopper GEMM as the rest of xops sees it: one argument struct for each epilogue.
//
// A product is A [M, K] times the transpose of B [N, K]. Operands are bf16 or fp16 and satisfy
// addressable(); results have contiguous rows, and those of width H are aligned and padded to 16
// bytes. Biases have the operands' dtype and any stride.
#pragma once

#include <span>

#include "common/activation.h"
#include "common/device.h"
#include "common/mask.h"
#include "common/matrix.h"
#include "common/softmax.h"
#include "gemm/live_schedule.h"
#include "gemm/planner.h"

namespace xops::gemm {

inline constexpr int kMaxTerms = 3;

struct Term {
  Matrix a, b;
};

inline constexpr int kRankStep = 16;  // the K of one WGMMA
inline constexpr int kMaxMasks = 12;

// A mask of the result for each part of a term's K.
struct TermMasks : Mask {
  int count = 0;
  int ends[kMaxMasks];  // of the parts, in steps of kRankStep
};

// An optional term that is laid out like the others. With masks, the kept elements of its products
// count kMaskedFactor times; A is then row-major and is not summed, and the problem runs alone.
struct LowRank : Term {
  TermMasks masks;
};
inline constexpr float kMaskedFactor = 2;

// Dropout on a row-major matrix that is A, or A's transpose.
struct OperandMask : Mask {
  bool transposed = false;
};

// out = the sum of the terms' products + bias, and a_sum = the sums of A's rows.
//
// Where the plan splits K, each part writes a result of its own, and `out` holds them one below the
// other. `a_sum` likewise has a row for each part of K and each column of tiles, to be added up.
struct LinearArgs {
  static constexpr Kind kKind = Kind::kLinear;
  Term terms[kMaxTerms];    // the later ones are optional, and laid out like the first
  Matrix out;               // the operands' dtype or fp32
  Matrix bias;              // optional
  Matrix a_sum;             // optional; the operands' dtype or fp32
  bool accumulate = false;  // adds to what `out` holds, which is then fp32
  LowRank low_rank;
  OperandMask a_mask;  // optional, for a single term
};

// One term, with no operand sum, low-rank term or mask, whose M or K is the live rows of a chunk.
// With M, the other rows of `out` are undefined. With K, both operands hold zeros from there to a
// multiple of kTileK. It can also accumulate in 16 bits.
struct LiveArgs : LinearArgs {
  static constexpr Kind kKind = Kind::kLive;
  LiveExtent extent;
};

// The softmax over the logits of x weight' + bias, for the live rows and without each row's label.
//
// Exponentials are taken from a base that is known beforehand, the label's logit, so that all tiles
// of a row agree on it and nothing has to go over them again. Only a tile with a far larger logit
// takes that as its base.
struct SoftmaxArgs {
  static constexpr Kind kKind = Kind::kSoftmax;
  Live live;
  Matrix x, weight;
  Matrix bias;  // optional
  LogitMap map;
  const int* labels;
  const float* label_logits;
  Matrix exponentials;       // optional, padded; each times the cap's slope
  PartialSoftmax* partials;  // [columns of tiles, rows]
  // At most one of these two, each of which has a kernel of its own.
  PartialStatistics* statistics;  // laid out like the partials
  const Tilt* tilts;              // for each row, to multiply its exponentials; bf16 only
};
struct WithStatistics;
struct WithTilt;

// gate = x w1' + b1 + u lift1', up = x w2' + b2 + u lift2', hidden = act(gate) * up.
struct GateUpArgs {
  static constexpr Kind kKind = Kind::kGateUp;
  Matrix x, w1, w2;  // the weights are laid out alike
  Matrix b1, b2;     // each optional
  Matrix gate, up;   // both or neither
  Matrix hidden;
  Matrix u, lift1, lift2;  // all or none, laid out like x and the weights
};

// The gradients of gate and up, from dhidden = dy w3 + the low-rank term.
struct GateUpGradArgs {
  static constexpr Kind kKind = Kind::kGateUpGrad;
  Matrix dy, w3;  // [T, O] and [O, H]
  Matrix gate, up;
  Matrix dgate, dup;  // may be the very memory of gate and up
  Matrix hidden;      // optional: the forward's result again
  // Optional, fp32: the column sums of dgate and of dup, a row for each warpgroup's rows.
  Matrix column_sums[2];
  LowRank low_rank;
};

Shape shape_of(const LinearArgs& args);
Shape shape_of(const LiveArgs& args);
Shape shape_of(const SoftmaxArgs& args);
Shape shape_of(const GateUpArgs& args);
Shape shape_of(const GateUpGradArgs& args);

void run(std::span<const LinearArgs> problems, const Plan& plan, const Stream& stream);
void run(std::span<const LiveArgs> problems, const Plan& plan, const Stream& stream);
void run(const SoftmaxArgs& args, const Plan& plan, const Stream& stream);
void run(const GateUpArgs& args, Activation activation, const Plan& plan, const Stream& stream);
void run(const GateUpGradArgs& args, Activation activation, const Plan& plan, const Stream& stream);

// Launches the kernel of the plan's tile. Each file in instances/ compiles it for one element type.
template <class T, class Act, class Args>
void launch_instance(std::span<const Args> problems, const Plan& plan, const Stream& stream);

}  // namespace xops::gemm
