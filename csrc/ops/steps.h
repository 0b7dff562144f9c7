// The steps that ops are made of. Each tier has its own way to run them.
#pragma once

#include <span>
#include <vector>

#include "gemm/gemm.h"
#include "ops/call.h"
#include "rowwise/dropout.h"
#include "rowwise/rowwise.h"

namespace xops {

// The length of equal chunks of about `most` tokens or fewer, in whole pairs of tiles.
inline int64_t chunk_length(int64_t tokens, int64_t most) {
  return std::min(tokens, round_up(ceil_div(tokens, ceil_div(tokens, most)), 256));
}

// The arguments are those of gemm.h, except that a linear step's results are never split.
// Operands come from operand() or Call::scratch().
class Steps {
 public:
  explicit Steps(Call& call) : call_(call) {}
  virtual ~Steps() = default;

  // The matrix itself if the GEMMs can read it where it lies, and else an aligned copy.
  Matrix operand(const Matrix& matrix);
  // The same, and row-major for the fused GEMMs.
  Matrix row_operand(const Matrix& matrix);
  // The same for matrices that have to be laid out alike.
  void make_operands(std::span<Matrix> matrices);
  // The matrix itself if it has this size, and else a padded copy.
  Matrix widened(const Matrix& matrix, int64_t rows, int64_t cols);
  // An aligned copy, with zeros after its rows or its columns up to this size.
  Matrix padded_copy(const Matrix& matrix, int64_t rows, int64_t cols);
  bool is_row_major(const Matrix& operand) const;

  // These three wait for flush() or the next step, so that they share launches.
  // `to` may be larger than `from`, and gets zeros for the rest.
  void copy(const Matrix& from, const Matrix& to, float factor = 1);
  void zero(const Matrix& matrix) { copy({}, matrix); }
  void draw(const rowwise::Draw& job) { draws_.push_back(job); }
  void flush();

  // The H to compute an MLP with: its own, or a few units more whose weights are zero.
  virtual int64_t hidden_width(int64_t tokens, int64_t d, int64_t h) const { return h; }

  virtual void gate_up(const gemm::GateUpArgs& args, Activation activation) = 0;
  // Here args.column_sums are the finished bias gradients, one row each.
  virtual void gate_up_grad(const gemm::GateUpGradArgs& args, Activation activation) = 0;
  virtual void linear(std::span<const gemm::LinearArgs> problems) = 0;
  // Its result is complete without finish().
  virtual void live_linear(const gemm::LiveArgs& args) = 0;
  // How many of these problems, from the first on, linear() should be given next.
  // `frees_memory` says that the caller can free an operand after them.
  virtual size_t next_batch(std::span<const gemm::LinearArgs> problems,
                            bool frees_memory) const = 0;
  // Completes the results of the steps so far.
  virtual void finish() {}
  // At least those that lie in this row-major matrix.
  virtual void complete(const Matrix&) {}

  void in_batches(std::span<const gemm::LinearArgs> problems);

  void sum_columns(const Matrix& matrix, const Matrix& sums);

  // Calls body(first, count) for each chunk of the rows, and frees its scratch memory after it.
  template <class Body>
  void in_chunks(int64_t rows, int64_t length, Body&& body) {
    const size_t before = call_.scratch_count();
    for (int64_t first = 0; first < rows; first += length) {
      body(first, std::min(length, rows - first));
      finish();
      call_.release_since(before);
    }
  }

 protected:
  virtual bool can_read(const Matrix& matrix) const = 0;

  Call& call_;

 private:
  std::vector<rowwise::Copy> copies_;
  std::vector<rowwise::Draw> draws_;
};

// The fused GEMMs.
class HopperSteps final : public Steps {
 public:
  using Steps::Steps;
  void gate_up(const gemm::GateUpArgs& args, Activation activation) override;
  void gate_up_grad(const gemm::GateUpGradArgs& args, Activation activation) override;
  void linear(std::span<const gemm::LinearArgs> problems) override;
  void live_linear(const gemm::LiveArgs& args) override;
  size_t next_batch(std::span<const gemm::LinearArgs> problems, bool frees_memory) const override;
  void finish() override;
  void complete(const Matrix& matrix) override;
  // Allocates the partial results.
  SoftmaxTiles softmax(gemm::SoftmaxArgs args, bool with_statistics);

 private:
  bool can_read(const Matrix& matrix) const override;
  template <class Args>
  void products(std::span<const Args> wanted);
  Matrix partial_sums(int64_t count, const Matrix& total, bool accumulate = false);

  std::vector<rowwise::Sum> sums_;
};

// cuBLAS and the row kernels.
class PortableSteps final : public Steps {
 public:
  using Steps::Steps;
  void gate_up(const gemm::GateUpArgs& args, Activation activation) override;
  void gate_up_grad(const gemm::GateUpGradArgs& args, Activation activation) override;
  void linear(std::span<const gemm::LinearArgs> problems) override;
  void live_linear(const gemm::LiveArgs& args) override;
  size_t next_batch(std::span<const gemm::LinearArgs>, bool) const override { return 1; }
  int64_t hidden_width(int64_t tokens, int64_t d, int64_t h) const override;

 private:
  bool can_read(const Matrix& matrix) const override;
  void in_slices(const gemm::LinearArgs& args);
  void product(const gemm::LinearArgs& args);
  void multiply(const gemm::Term& term, const Matrix& addend, const Matrix& out);
  Matrix dropped(const Matrix& a, const gemm::OperandMask& mask);
  void add_apart(const gemm::LowRank& term, const Matrix& out);
};

// Returns body(Steps&) on the call's tier.
template <class Body>
auto with_steps(Call& call, Body&& body) {
  HopperSteps hopper(call);
  PortableSteps portable(call);
  return body(call.hopper() ? static_cast<Steps&>(hopper) : portable);
}

}  // namespace xops
