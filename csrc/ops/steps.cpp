#include "ops/steps.h"

#include <torch/csrc/stable/ops.h>

#include <utility>

#include "gemm/tensor_map.h"

namespace xops {

Matrix Steps::operand(const Matrix& m) {
  if (!m || can_read(m)) return m;
  const bool transposed = m.row_stride == 1 && m.col_stride > 1;
  return transposed ? padded_copy(m.t(), m.cols, m.rows).t() : padded_copy(m, m.rows, m.cols);
}

Matrix Steps::row_operand(const Matrix& m) {
  return m && call_.hopper() && !gemm::row_major(m) ? padded_copy(m, m.rows, m.cols) : operand(m);
}

void Steps::make_operands(std::span<Matrix> matrices) {
  const auto by_columns = [](const Matrix& m) {
    return !gemm::row_major(m) && gemm::addressable(m);
  };
  const bool all_by_columns = std::ranges::all_of(matrices, by_columns);
  for (Matrix& m : matrices) m = all_by_columns ? operand(m) : row_operand(m);
}

Matrix Steps::widened(const Matrix& m, int64_t rows, int64_t cols) {
  return !m || (m.rows == rows && m.cols == cols) ? m : padded_copy(m, rows, cols);
}

Matrix Steps::padded_copy(const Matrix& m, int64_t rows, int64_t cols) {
  const Matrix to = call_.scratch(rows, cols, m.dtype);
  copy(m, to);
  return to;
}

bool Steps::is_row_major(const Matrix& operand) const {
  return call_.hopper() ? gemm::row_major(operand) : operand.col_stride == 1;
}

void Steps::copy(const Matrix& from, const Matrix& to, float factor) {
  if (to.rows == 0 || to.cols == 0) return;
  // The kernel goes along the source's rows.
  if (const Matrix& lead = from ? from : to; lead.row_stride == 1 && lead.col_stride > 1)
    return copy(from.t(), to.t(), factor);
  if (!from) return copies_.push_back({{}, to});
  const Matrix top = to.slice_rows(0, from.rows);
  copies_.push_back({from, top.slice_cols(0, from.cols), factor});
  zero(top.slice_cols(from.cols, to.cols - from.cols));
  zero(to.slice_rows(from.rows, to.rows - from.rows));
}

void Steps::flush() {
  if (!copies_.empty()) rowwise::copy(std::exchange(copies_, {}), call_.stream());
  if (!draws_.empty()) rowwise::draw(std::exchange(draws_, {}), call_.stream());
}

void Steps::in_batches(std::span<const gemm::LinearArgs> problems) {
  while (!problems.empty()) {
    const size_t most = std::min<size_t>(problems.size(), gemm::kMaxProblems);
    const size_t size = next_batch(problems.first(most), false);
    linear(problems.first(size));
    problems = problems.subspan(size);
  }
}

void Steps::sum_columns(const Matrix& matrix, const Matrix& sums) {
  flush();
  Tensor out = call_.borrow(sums, true);
  const Tensor from = call_.borrow(matrix);
  const int64_t rows = 0;
  try {
    torch::stable::sum_out(out, from, torch::headeronly::IntHeaderOnlyArrayRef(&rows, 1), false,
                           scalar_type(sums.dtype));
  } catch (const std::runtime_error&) {
    // PyTorch's partial sums take no more room than the matrix would in fp32.
    call_.check_torch(AOTI_TORCH_FAILURE, "summing columns", 4 * matrix.rows * matrix.cols);
  }
}

}  // namespace xops
