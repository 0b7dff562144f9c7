// The work of one call on one stream. A queue owns the scratch memory, and holds small jobs back so
// that they share launches. It launches each of them before anything reads its result.
#pragma once

#include <algorithm>
#include <vector>

#include "common/device.h"
#include "gemm/backend.h"
#include "rowwise/dropout.h"
#include "rowwise/rowwise.h"

namespace xops {

namespace gemm {
struct Launch;
}

struct Result;

// What a queue needs from PyTorch.
class Runtime {
 public:
  virtual void* allocate(int64_t bytes) = 0;
  virtual void release(void* memory) = 0;
  // The memory of one of the op's results, which is allocated on first use.
  virtual void* result(int index) = 0;
  // out = a b' + addend, through cuBLAS. The addend is absent, a bias or `out` itself.
  virtual void multiply(const Matrix& a, const Matrix& b, const Matrix& addend,
                        const Matrix& out) = 0;
  // Each group's a b', through PyTorch. It becomes `result` if that is wanted, and else scratch.
  virtual Matrix multiply_groups(const gemm::Term& term, const gemm::Grouping& grouping,
                                 const Result& result) = 0;
  virtual void sum_columns(const Matrix& matrix, const Matrix& sums) = 0;
};

// A dense part of one of the op's results. It takes no memory until it is placed.
struct Result {
  const char* name = nullptr;  // null for a result that is not wanted
  int index = 0;
  int64_t rows = 0, cols = 0;
  DType dtype = DType::kFloat32;
  int64_t first_element = 0;

  explicit operator bool() const { return name; }
};

// Some of a call's tokens.
struct Chunk {
  int64_t index, first, count;
  bool is_last;

  Matrix of(const Matrix& all) const { return all.slice_rows(first, count); }
};

// The length of equal chunks of about `most` tokens or fewer, in whole clusters of tiles.
inline int64_t chunk_length(int64_t tokens, int64_t most) {
  return std::min(tokens, round_up(ceil_div(tokens, ceil_div(tokens, most)), 256));
}

class Queue {
 public:
  // With a `record`, the fused GEMM's launches are appended to it, and no kernel is launched.
  Queue(Runtime& runtime, const gemm::Backend& backend, const Stream& stream, DType dtype,
        std::vector<gemm::Launch>* record = nullptr)
      : runtime(runtime), backend(backend), stream(stream), dtype(dtype), record(record) {}

  Runtime& runtime;
  const gemm::Backend& backend;
  const Stream& stream;
  const DType dtype;  // of the operands
  std::vector<gemm::Launch>* const record;

  // Memory. Scratch lives until its release, the end of its chunk or the end of the call.

  Matrix scratch(int64_t rows, int64_t cols, DType type);  // with padded rows
  Matrix scratch(int64_t rows, int64_t cols) { return scratch(rows, cols, dtype); }
  Matrix dense_scratch(int64_t rows, int64_t cols, DType type) {
    return {scratch(1, rows * cols, type).data, rows, cols, cols, 1, type};
  }
  template <class T>
  T* array(int64_t count) {
    return static_cast<T*>(scratch(1, ceil_div(count * sizeof(T), 4), DType::kFloat32).data);
  }
  // From here on, small scratch matrices share one allocation, which lives to the end of the call.
  void pool_scratch();
  // Does nothing for a matrix that is not scratch.
  void release(const Matrix& matrix);
  Matrix place(const Result& result);

  // Operands. Each of these returns the matrix itself if that will do, and else a copy.

  Matrix operand(const Matrix& matrix);
  // For a product whose other terms lie by rows.
  Matrix row_operand(const Matrix& matrix);
  // For the same side of one product's terms.
  void make_operands(std::span<Matrix> matrices);
  // With zeros after its rows or its columns, up to this size.
  Matrix widened(const Matrix& matrix, int64_t rows, int64_t cols);
  Matrix padded_copy(const Matrix& matrix, int64_t rows, int64_t cols);  // always a copy

  // Work.

  // `to` may be larger than `from`, and gets zeros for the rest.
  void copy(const Matrix& from, const Matrix& to, float factor = 1);
  void zero(const Matrix& matrix) { copy({}, matrix); }
  void draw(const rowwise::Draw& job) { draws_.push_back(job); }
  void sum(const rowwise::Sum& job) { sums_.push_back(job); }
  // Room for `count` fp32 terms, one below the other, whose sum goes to `total` if that is there.
  Matrix partial_sums(int64_t count, const Matrix& total, bool accumulate = false);
  void add(const Matrix& from, const Matrix& to);
  void sum_columns(const Matrix& matrix, const Matrix& sums);

  void run(const gemm::Gemm& product) { run_together({&product, 1}); }
  // For a plain product of one term, whose `out` is a result that has not been placed yet.
  void run(gemm::Gemm product, const Result& result);
  void run_together(std::span<const gemm::Gemm> batch);
  // A list to collect products in, until the next call of this. Each thread has one, so that it
  // allocates nothing on the host.
  static std::vector<gemm::Gemm>& empty_list() {
    thread_local std::vector<gemm::Gemm> list;
    list.clear();
    return list;
  }
  // Runs independent products in as few launches as pays.
  void run_in_batches(std::span<const gemm::Gemm> products);
  size_t batch_size(std::span<const gemm::Gemm> products, bool frees_memory) const;

  // Calls kernel(args..., stream), after all work so far.
  template <class Kernel, class... Args>
  void launch(Kernel kernel, const Args&... args) {
    settle();
    if (!record) kernel(args..., stream);
  }

  // Calls body(Chunk) for each chunk of the tokens.
  template <class Body>
  void in_chunks(int64_t tokens, int64_t length, Body&& body) {
    const size_t before = scratch_.size();
    for (int64_t first = 0; first < tokens; first += length) {
      body(
          Chunk{first / length, first, std::min(length, tokens - first), first + length >= tokens});
      settle();
      for (; scratch_.size() > before; scratch_.pop_back()) release_block(scratch_.back());
    }
  }

  // Launches all that has been held back.
  void settle();

 private:
  void launch_copies();
  void launch_sums();
  void await_sums(const Matrix& read);
  void release_block(void*& block);

  std::vector<void*> scratch_;  // null once released
  char* pool_ = nullptr;
  int64_t pool_left_ = 0;
  std::vector<rowwise::Copy> copies_;
  std::vector<rowwise::Draw> draws_;
  std::vector<rowwise::Sum> sums_;
  std::vector<Matrix> partials_;  // that sums_ read
};

}  // namespace xops
