// A wanted gradient, and where each chunk of tokens writes its share of it.
#pragma once

#include "gemm/queue.h"

namespace xops {

// Its memory is allocated when a product first needs it, to keep the peak low.
//
// It takes a detour through fp32 if there are several chunks, or if it is computed at a larger size
// than its own. There a matrix is a running total, and a vector has a row for each chunk.
class Gradient {
 public:
  Gradient() = default;

  static Gradient of_matrix(Queue& queue, const Result& result, int64_t rows, int64_t cols,
                            int64_t chunks) {
    const bool is_wider = rows != result.rows || cols != result.cols;
    const bool detours = is_wider || (chunks > 1 && result.dtype != DType::kFloat32);
    return Gradient(queue, result, detours ? rows : 0, cols, 1);
  }

  static Gradient of_vector(Queue& queue, const Result& result, int64_t cols, int64_t chunks) {
    return Gradient(queue, result, cols != result.cols || chunks > 1 ? chunks : 0, cols, chunks);
  }

  explicit operator bool() const { return bool(result_); }
  const char* name() const { return result_.name; }
  DType dtype() const { return detour_ ? detour_.dtype : result_.dtype; }

  Matrix target(Queue& queue, const Chunk& chunk) const {
    if (!detour_) return queue.place(result_);
    return terms_ > 1 ? detour_.slice_rows(chunk.index, 1) : detour_;
  }

  // After the last chunk.
  void deliver(Queue& queue) const {
    if (!detour_) return;
    const Matrix to = queue.place(result_);
    queue.sum(
        {detour_.slice_rows(0, to.rows).slice_cols(0, to.cols), terms_, detour_.row_stride, to});
  }

 private:
  Gradient(Queue& queue, const Result& result, int64_t detour_rows, int64_t cols, int64_t terms)
      : result_(result), terms_(terms) {
    if (result && detour_rows) detour_ = queue.scratch(detour_rows, cols, DType::kFloat32);
  }

  Result result_;
  int64_t terms_ = 1;
  Matrix detour_;
};

}  // namespace xops
