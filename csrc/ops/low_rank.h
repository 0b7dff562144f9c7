// The steps of the adapters on projections that share an input x.
//
// Their factors are stacked, so that x is read once:
//   forward   u = dropout(x) A'    y += u B'     as one more term of the projection's product
//   backward  v = dy B             dx += v A     likewise, with dropout on that product
//             dB = dy' u           dA = v' dropout(x)
// The products of the left column and the last row are thin, and take the time of reading x or dy.
//
// An adapter's scale goes into the copies of its B. But B begins near zero, and a scale below 1
// would push it out of fp16's range. There it is a "late" scale, which goes into u and v.
#pragma once

#include "ops/adapters.h"
#include "ops/steps.h"

namespace xops {

// With no adapters, every method does nothing or returns an absent term.
class LowRankSteps {
 public:
  // `inputs` is the width of x, and `outputs` those of the projections, from `projection` on. They
  // may exceed those of the factors, which are then padded.
  LowRankSteps(Call& call, Steps& steps, const Adapters& adapters, int projection, int64_t inputs,
               std::span<const int64_t> outputs);

  // An x or a dy, as the products of these projections can read it.
  Matrix operand(const Matrix& rows) const;

  // Once for each call: copies of the factors in the call's dtype, laid out like the weights.
  void prepare_reduce();
  // With `together`, each term spans all adapters, as the gated forward's one K loop needs.
  void prepare_terms(std::span<const Matrix> weights, bool together);
  // `dx_weight` is any of the weights if dx is wanted, and absent otherwise.
  void prepare_backward(const Matrix& dx_weight);

  // For each chunk of tokens, with its rows of the whole call's u, and whether reduce() fills them.
  void begin_chunk(int64_t first_token, const Matrix& u, bool reduces);
  void reduce(const Matrix& x);
  gemm::LowRank term(int index) const;
  // Returns dx's term.
  gemm::LowRank backward(std::span<const Matrix> dys);
  // After backward(), what is left to do for the chunk's dA and dB.
  void add_other_products(const Matrix& x, std::vector<gemm::LinearArgs>& products);

  // After the last chunk's products, appends the wanted gradients. Steps::flush() fills them: best
  // before the wide products push their sums out of L2.
  void collect(Tensors& results);

 private:
  struct Projection {
    std::span<const Adapter> adapters;
    int64_t outputs;
    Matrix b, deep_b;  // the second is contiguous along the outputs
    Matrix db_sum;     // fp32
  };

  // The columns that belong to some of the adapters, in a matrix that has those of `among`.
  static Matrix columns(const Matrix& matrix, std::span<const Adapter> some,
                        std::span<const Adapter> among);
  Matrix columns(const Matrix& matrix, std::span<const Adapter> some) const {
    return columns(matrix, some, adapters_);
  }
  // Adds the products of dropout(x), or its transpose, with the columns of `factor`.
  void add_products(const Matrix& x, bool transposed, const Matrix& factor, const Matrix& out,
                    std::vector<gemm::LinearArgs>& products) const;
  // Scratch memory with the columns of some adapters.
  Matrix narrow(int64_t rows, std::span<const Adapter> some, bool row_major, DType dtype);
  Matrix stack_a(const Matrix& to, float factor);
  bool has_late_scale(const Adapter& adapter) const;
  void copy_b(const Adapter& adapter, const Matrix& to);
  // A copy of u or v in the call's dtype, times each adapter's late scale and this factor.
  Matrix scaled_late(const Matrix& from, float factor = 1);
  void prepare_term_u();

  Call& call_;
  Steps& steps_;
  const std::span<const Adapter> adapters_;
  const int64_t* const seed_;
  const int64_t inputs_;
  const bool drops_;
  const bool scales_late_;  // some scale, or the factor of dx's masked term
  std::vector<Projection> projections_;
  bool together_ = false;
  Matrix a_, dx_a_, da_sum_;  // all transposed, and the last in fp32

  int64_t first_token_ = 0;
  Matrix u_, term_u_, v_;
  std::vector<gemm::LinearArgs> postponed_;
  gemm::TermMasks masks_;
};

}  // namespace xops
