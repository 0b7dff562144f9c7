// The adapters of linear layers that share an input x.
//
// Their factors are stacked, so that x is read once:
//   forward   u = dropout(x) A'    y += u B'     as one more term of the layer's product
//   backward  v = dy B             dx += v A     likewise, with dropout on that product
//             dB = dy' u           dA = v' dropout(x)
// The products of the left column and the last row are thin, and take the time of reading x or dy.
//
// An adapter's scale goes into the copies of its B. But B begins near zero, and a scale below 1
// would push it out of fp16's range. There it is a "late" scale, which goes into u and v.
#pragma once

#include "layers/linear.h"

namespace xops {

class Lora {
 public:
  // Copies the factors into the call's dtype, laid out like the weights, which are operands.
  Lora(Queue& queue, std::span<const Linear> layers, const LayerWork& work);

  // `u` has the chunk's rows, and the columns of all the call's adapters.
  void begin_chunk(const Chunk& chunk, const Matrix& u);
  void fill_u(const Matrix& x);
  gemm::LoraTerm forward_term(int layer) const;

  // Computes v, and returns dx's term.
  gemm::LoraTerm backward(std::span<const Matrix> dys);
  // Appends the products for dA and dB that backward() has left.
  void add_gradient_products(const Matrix& x, std::vector<gemm::Gemm>& products);
  void deliver_gradients();

 private:
  using Adapters = std::span<const Adapter>;

  struct Factors {  // of one layer
    Adapters adapters;
    Matrix b, deep_b;  // the second is contiguous along the outputs
    Matrix db_sum;     // fp32
  };

  // The columns that belong to some adapters, in a matrix that has those of `among`.
  static Matrix columns(const Matrix& matrix, Adapters some, Adapters among);
  Matrix columns(const Matrix& matrix, Adapters some) const { return columns(matrix, some, all_); }
  // Scratch memory with the columns of some adapters.
  Matrix narrow(int64_t rows, Adapters some, bool by_rows, DType dtype);
  Matrix stacked_a(bool by_rows, float factor);
  // The Bs of `some`, and zeros for the others of `among`.
  Matrix stacked_b(int64_t outputs, Adapters some, Adapters among, bool by_rows);
  bool has_late_scale(const Adapter& adapter) const;
  // A copy of u or v in the call's dtype, times each adapter's late scale and this factor.
  Matrix scaled_late(const Matrix& from, float factor = 1);
  void prepare_term_u();
  // Appends the products of dropout(x), or its transpose, with the columns of `factor`.
  void add_products(const Matrix& x, bool transposed, const Matrix& factor, const Matrix& out,
                    std::vector<gemm::Gemm>& products) const;

  Queue& queue_;
  const LayerWork work_;
  const int64_t inputs_;
  const size_t count_;  // of layers
  const Adapters all_;
  const bool drops_;
  const bool scales_late_;  // some scale, or the factor of dx's masked term
  Factors layers_[kMaxLayers];
  Matrix a_, dx_a_, da_sum_;  // all transposed, and the last in fp32

  bool accumulates_ = false;  // this is not the first chunk
  Matrix u_, term_u_, v_;
  std::vector<gemm::Gemm> postponed_;
  gemm::TermMasks masks_;
};

}  // namespace xops
