// A back end says which products it supports, and runs them.
#pragma once

#include <span>

#include "gemm/problem.h"

namespace xops {
class Queue;
}

namespace xops::gemm {

struct BackendTraits {
  int64_t max_extent;
  const char* max_extent_text;
  // Whether a product's terms and its result may each lie by rows or by columns. If not, all As lie
  // alike, and so do all Bs, and the result lies by rows.
  bool mixes_layouts;
  // A dynamic K is read up to the next multiple of this, or whole if this is 0.
  int64_t k_granule;
  // Whether a result with a bias, a dynamic extent and gaps between its rows takes twice its
  // memory.
  bool copies_biased_result;
  // Whether a grouped product can gather an operand and have a gate. If not, it is PyTorch's own,
  // which allocates its result.
  bool fuses_groups;
};

class Backend : public BackendTraits {
 public:
  constexpr explicit Backend(const BackendTraits& traits) : BackendTraits(traits) {}

  virtual bool supports(Parts parts, DType dtype) const = 0;
  // An operand has to satisfy this, or its transpose has to.
  virtual bool reads_by_rows(const Matrix& matrix) const = 0;

  // The H to compute an MLP with: its own, or a few units more whose weights are zero.
  virtual int64_t hidden_width(int64_t tokens, int64_t d, int64_t h, DType) const { return h; }

  // How many of these independent, plain products should run together next, from the first on.
  // Their results need no memory yet. `frees_memory` says that an operand is freed after them.
  virtual size_t batch_size(const Queue&, std::span<const Gemm>, bool frees_memory) const {
    return 1;
  }

  virtual void run(Queue& queue, std::span<const Gemm> batch) const = 0;
};

const Backend& sm90_backend();    // the fused GEMM
const Backend& cublas_backend();  // cuBLAS, and a row kernel for each part of the epilogue

// Whether this build has the fused GEMM.
bool has_sm90_kernels();

}  // namespace xops::gemm
