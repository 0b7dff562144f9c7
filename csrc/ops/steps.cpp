#include "ops/steps.h"

#include <torch/csrc/stable/ops.h>

#include "gemm/tensor_map.h"

namespace xops {

Matrix Steps::operand(const Matrix& m) {
  if (!m || can_read(m)) return m;
  const bool transposed = m.row_stride == 1 && m.col_stride > 1;
  return transposed ? padded_copy(m.t(), m.cols, m.rows).t() : padded_copy(m, m.rows, m.cols);
}

void Steps::make_operands(std::span<Matrix> matrices) {
  const auto by_columns = [](const Matrix& m) {
    return !gemm::row_major(m) && gemm::addressable(m);
  };
  const bool any_layout =
      !matrices[0] || !call_.hopper() || std::ranges::all_of(matrices, by_columns);
  for (Matrix& m : matrices) {
    m = any_layout ? operand(m) : gemm::row_major(m) ? m : padded_copy(m, m.rows, m.cols);
  }
}

Matrix Steps::widened(const Matrix& m, int64_t rows, int64_t cols) {
  return !m || (m.rows == rows && m.cols == cols) ? m : padded_copy(m, rows, cols);
}

Matrix Steps::padded_copy(const Matrix& m, int64_t rows, int64_t cols) {
  const Matrix copy = call_.scratch(rows, cols, m.dtype);
  copies_.push_back({m, copy.slice_rows(0, m.rows).slice_cols(0, m.cols)});
  zero(copy.slice_rows(m.rows, rows - m.rows));
  zero(copy.slice_cols(m.cols, cols - m.cols));
  return copy;
}

void Steps::zero(const Matrix& m) {
  if (m.rows > 0 && m.cols > 0) copies_.push_back({{}, m});
}

void Steps::flush_copies() {
  rowwise::copy(copies_, call_.stream());
  copies_.clear();
}

void Steps::sum_columns(const Matrix& matrix, const Matrix& sums) {
  flush_copies();
  Tensor out = call_.borrow(sums, true);
  const int64_t rows = 0;
  torch::stable::sum_out(out, call_.borrow(matrix),
                         torch::headeronly::IntHeaderOnlyArrayRef(&rows, 1), false,
                         scalar_type(sums.dtype));
}

}  // namespace xops
