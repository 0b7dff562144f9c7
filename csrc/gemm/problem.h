// The description of a matrix product, which every back end takes.
//
// A product is A [M, K] times the transpose of B [N, K], summed in fp32. An epilogue then turns the
// sums into results. Every matrix is optional unless it says otherwise.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>

#include "common/activation.h"
#include "common/mask.h"
#include "common/matrix.h"
#include "common/row_groups.h"
#include "common/rows_in_use.h"
#include "common/softmax.h"

namespace xops::gemm {

inline constexpr int kMaxTerms = 3;
inline constexpr int64_t kMaxGatheredStride = 1 << 29;
inline constexpr int kMaxProblems = 4;  // independent products in one launch

// A mask over a row-major matrix that is the operand, or the operand's transpose.
struct OperandMask : Mask {
  bool transposed = false;
};

// A matrix, and what happens to its elements on their way into a product.
struct Operand : Matrix {
  Operand(const Matrix& values = {}, const OperandMask& dropout = {})
      : Matrix(values), dropout(dropout) {}

  Operand t() const {
    Operand transposed = Matrix::t();
    transposed.group_stride = group_stride;
    return transposed;
  }

  OperandMask dropout;
  int64_t group_stride = 0;  // from this matrix to the next group's, where each has its own
  // Gathers the rows of a lone term's A: for each, the row of memory that holds it.
  const int* sources = nullptr;
};

struct Term {
  Operand a, b;
  Operand up_b;  // for a Gate, which takes A's product with each of two Bs
};

inline constexpr int kRankStep = 16;  // the K of one WGMMA
inline constexpr int kMaxMasks = 12;

// A mask of the result for each part of a term's K.
struct TermMasks : Mask {
  int count = 0;
  int ends[kMaxMasks];  // of the parts, in steps of kRankStep
};

// With masks, A is row-major, and the elements that they keep count kMaskedFactor times.
struct LoraTerm : Term {
  TermMasks masks;
};
inline constexpr float kMaskedFactor = 2;

// Shrinks M or K to a number of rows that only the device knows. With M, the other rows of the
// result are undefined. With K, both operands hold zeros up to a multiple of Backend::k_granule.
struct DynamicExtent {
  RowsInUse in_use;
  bool is_k = false;

  explicit operator bool() const { return in_use.total; }
};

// Makes the product one for each group of rows, which divide M or K.
//
// With M, each group has its own B and its own row of the bias, and rows that are in no group stay
// as they are. With K, both operands are contiguous across it, and the groups' results lie one
// below the other.
struct Grouping {
  const RowGroups* rows = nullptr;
  bool is_k = false;

  explicit operator bool() const { return rows; }
};

// out = act(gate) * up. The gate comes from `b` and `bias`, and up from `up_b` and `up_bias`.
struct Gate {
  Activation activation;
  Matrix up_bias;
  Matrix gate, up;  // both or neither, to keep them for a backward
};

// The sums are the gradient of a Gate's result, and `out` gets that of its gate.
struct GateGrad {
  Activation activation;
  Matrix gate, up;        // required; `out` and `dup` may be their very memory
  Matrix dup;             // required
  Matrix hidden;          // gets the Gate's result again
  Matrix column_sums[2];  // of `out` and of `dup`, one row each
  // In place of those sums, a grouped product can have a score for each row, which multiplies all
  // three of its results.
  const float* scores;
  Matrix score_gradients;  // one row, in fp32
};

// Each tile's share of the softmax over a row, without the row's label. `out` gets the
// exponentials, each times the cap's slope.
//
// Exponentials are taken from a base that is known beforehand, the label's logit, so that all tiles
// of a row agree on it and nothing has to go over them again. Only a tile with a far larger logit
// takes that as its base.
struct Softmax {
  LogitMap map;
  const int* labels;
  const float* label_logits;
  const Tilt* tilts;  // optional: for each row, to multiply its exponentials
  bool with_statistics;
  SoftmaxTiles* tiles;  // the back end allocates these, since it chooses their width
};

struct Gemm {
  const char* name = "";  // of what it computes

  Term terms[kMaxTerms];  // the first is required
  LoraTerm lora;
  DynamicExtent extent;
  Grouping grouping;

  // The epilogue's parts, in the order in which they apply.
  Matrix a_sums;    // gets the sums of the first A's rows
  Matrix bias;      // a row, with any stride
  Matrix residual;  // is added once the result is rounded, so the bits are those of a separate add
  std::optional<Gate> gate;
  std::optional<GateGrad> gate_grad;
  std::optional<Softmax> softmax;
  // In the operands' dtype or fp32. With one of the three parts above, its rows and those of the
  // part's own matrices are aligned and padded to 16 bytes.
  Matrix out;
  bool accumulate = false;  // adds to what `out` holds

  DType dtype() const { return terms[0].a.dtype; }
};

// What a Gemm can have beyond one plain term. A back end lists the combinations that it takes.
enum class Part {
  kMoreTerms,
  kLora,
  kLoraDropout,
  kDropout,
  kDynamicExtent,
  kGroups,
  kGather,
  kOperandSums,
  kBias,
  kResidual,
  kGate,
  kGateGrad,
  kSilu,
  kGelu,
  kGeluTanh,
  kSoftmax,
  kStatistics,
  kTilt,
  kFloatResult,
  kAccumulate,
  kAccumulateIn16Bits,
  kMalformed,  // it breaks a rule of this file, so nobody takes it
};

class Parts {
 public:
  constexpr Parts(std::initializer_list<Part> parts = {}) {
    for (const Part part : parts) add(part);
  }
  constexpr void add(Part part, bool if_so = true) { members_ |= uint32_t{if_so} << int(part); }
  constexpr bool has(Part part) const { return members_ >> int(part) & 1; }

  // Whether these are all of `required`, and beyond that only some of `optional`.
  constexpr bool match(Parts required, Parts optional) const {
    return (members_ & ~optional.members_) == required.members_;
  }

 private:
  uint32_t members_ = 0;
};

Parts parts_of(const Gemm& gemm);
std::string describe(const Gemm& gemm);

}  // namespace xops::gemm
