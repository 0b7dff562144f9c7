#include "ops/steps.h"

#include <torch/csrc/stable/ops.h>

#include "gemm/tensor_map.h"

namespace xops {

Matrix Steps::aligned_copy(const Matrix& matrix) {
  const rowwise::Copy job{matrix, call_.scratch(matrix.rows, matrix.cols, matrix.dtype)};
  rowwise::copy({&job, 1}, call_.stream());
  return job.to;
}

Matrix Steps::operand(const Matrix& matrix) {
  if (!matrix || gemm::addressable(matrix)) return matrix;
  const bool transposed = matrix.row_stride == 1 && matrix.col_stride > 1;
  return transposed ? aligned_copy(matrix.t()).t() : aligned_copy(matrix);
}

std::pair<Matrix, Matrix> Steps::operands(const Matrix& first, const Matrix& second) {
  if (!first || (gemm::row_major(first.t()) && gemm::row_major(second.t()))) return {first, second};
  const auto by_rows = [&](const Matrix& m) { return gemm::row_major(m) ? m : aligned_copy(m); };
  return {by_rows(first), by_rows(second)};
}

void Steps::sum_columns(const Matrix& matrix, const Matrix& sums) {
  Tensor out = call_.borrow(sums, true);
  const int64_t rows = 0;
  torch::stable::sum_out(out, call_.borrow(matrix),
                         torch::headeronly::IntHeaderOnlyArrayRef(&rows, 1), false,
                         scalar_type(sums.dtype));
}

}  // namespace xops
