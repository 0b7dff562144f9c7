#include "gemm/queue.h"

#include <cstdlib>
#include <utility>

#include "common/check.h"

namespace xops {
namespace {

constexpr int64_t kPoolBytes = 2 << 20;

// Whether the ranges of addresses that they span meet.
bool overlap(const Matrix& a, const Matrix& b) {
  const auto end = [](const Matrix& m) {
    const int64_t last = (m.rows - 1) * m.row_stride + (m.cols - 1) * m.col_stride;
    return static_cast<char*>(m.data) + (last + 1) * size_of(m.dtype);
  };
  return a && b && a.data < end(b) && b.data < end(a);
}

bool lies_by_columns(const Matrix& m) { return m.row_stride == 1 && m.col_stride > 1; }

}  // namespace

Matrix Queue::scratch(int64_t rows, int64_t cols, DType type) {
  const int64_t bytes = rows * padded(cols) * size_of(type), aligned = round_up(bytes, 256);
  void* start = pool_ && aligned <= std::min(pool_left_, kPoolBytes / 4)
                    ? pool_ + (pool_left_ -= aligned)
                    : scratch_.emplace_back(runtime.allocate(bytes));
  return {start, rows, cols, padded(cols), 1, type};
}

void Queue::pool_scratch() {
  // This is how a memory checker gets to see each allocation.
  if (pool_ || std::getenv("PYTORCH_NO_CUDA_MEMORY_CACHING")) return;
  pool_ = static_cast<char*>(runtime.allocate(pool_left_ = kPoolBytes));
}

void Queue::release(const Matrix& matrix) {
  const auto block = std::ranges::find(scratch_, matrix.data);
  if (!matrix || block == scratch_.end()) return;
  launch_copies();
  await_sums(matrix);
  release_block(*block);
}

void Queue::release_block(void*& block) {
  if (block) runtime.release(std::exchange(block, nullptr));
}

Matrix Queue::place(const Result& r) {
  if (!r) return {};
  char* start = static_cast<char*>(runtime.result(r.index)) + r.first_element * size_of(r.dtype);
  return {start, r.rows, r.cols, r.cols, 1, r.dtype};
}

Matrix Queue::operand(const Matrix& m) {
  if (!m || backend.reads_by_rows(m) || backend.reads_by_rows(m.t())) return m;
  return lies_by_columns(m) ? padded_copy(m.t(), m.cols, m.rows).t()
                            : padded_copy(m, m.rows, m.cols);
}

Matrix Queue::row_operand(const Matrix& m) {
  if (backend.mixes_layouts) return operand(m);
  return !m || backend.reads_by_rows(m) ? m : padded_copy(m, m.rows, m.cols);
}

void Queue::make_operands(std::span<Matrix> matrices) {
  const auto by_columns = [&](const Matrix& m) {
    return !backend.reads_by_rows(m) && backend.reads_by_rows(m.t());
  };
  const bool are_alike = matrices.size() == 1 || std::ranges::all_of(matrices, by_columns);
  for (Matrix& m : matrices) m = are_alike ? operand(m) : row_operand(m);
}

Matrix Queue::widened(const Matrix& m, int64_t rows, int64_t cols) {
  return !m || (m.rows == rows && m.cols == cols) ? m : padded_copy(m, rows, cols);
}

Matrix Queue::padded_copy(const Matrix& m, int64_t rows, int64_t cols) {
  const Matrix to = scratch(rows, cols, m.dtype);
  copy(m, to);
  return to;
}

void Queue::copy(const Matrix& from, const Matrix& to, float factor) {
  if (to.rows == 0 || to.cols == 0) return;
  // The kernel goes along the source's rows.
  if (lies_by_columns(from ? from : to)) return copy(from.t(), to.t(), factor);
  if (!from) return copies_.push_back({{}, to});
  if (std::ranges::any_of(copies_, [&](const auto& job) { return overlap(job.to, from); }))
    launch_copies();
  await_sums(from);
  const Matrix top = to.slice_rows(0, from.rows);
  copies_.push_back({from, top.slice_cols(0, from.cols), factor});
  zero(top.slice_cols(from.cols, to.cols - from.cols));
  zero(to.slice_rows(from.rows, to.rows - from.rows));
}

Matrix Queue::partial_sums(int64_t count, const Matrix& total, bool accumulate) {
  if (!total) return {};
  const Matrix parts = scratch(count * total.rows, total.cols, DType::kFloat32);
  sum({parts.slice_rows(0, total.rows), count, total.rows * parts.row_stride, total, accumulate});
  return partials_.emplace_back(parts);
}

void Queue::add(const Matrix& from, const Matrix& to) {
  launch(rowwise::drop, rowwise::Drop{.from = from, .to = to, .factor = 1});
}

void Queue::sum_columns(const Matrix& matrix, const Matrix& sums) {
  launch_copies();
  await_sums(matrix);
  if (!record) runtime.sum_columns(matrix, sums);
}

void Queue::run(gemm::Gemm product, const Result& result) {
  // PyTorch's own memory can be the result, which spares a copy of every expert's gradient.
  if (product.grouping && !backend.fuses_groups && result.dtype == dtype) {
    settle();
    runtime.multiply_groups(product.terms[0], product.grouping, result);
    return;
  }
  product.name = result.name;
  product.out = place(result);
  run(product);
}

void Queue::run_together(std::span<const gemm::Gemm> batch) {
  launch_copies();
  for (const gemm::Gemm& g : batch) {
    if (!backend.supports(gemm::parts_of(g), g.dtype())) fail("no kernel takes " + describe(g));
    if (sums_.empty()) continue;
    for (const gemm::Term* term : {g.terms, g.terms + 1, g.terms + 2, {&g.lora}}) {
      for (const Matrix* operand : {&term->a, &term->b, &term->up_b}) await_sums(*operand);
    }
    await_sums(g.residual);
    if (g.accumulate) await_sums(g.out);
  }
  backend.run(*this, batch);
}

size_t Queue::batch_size(std::span<const gemm::Gemm> products, bool frees_memory) const {
  const size_t most = std::min<size_t>(products.size(), gemm::kMaxProblems);
  return backend.batch_size(*this, products.first(most), frees_memory);
}

void Queue::run_in_batches(std::span<const gemm::Gemm> products) {
  for (size_t size; !products.empty(); products = products.subspan(size))
    run_together(products.first(size = batch_size(products, false)));
}

void Queue::settle() {
  launch_copies();
  launch_sums();
}

void Queue::launch_copies() {
  if (!record && !copies_.empty()) rowwise::copy(copies_, stream);
  if (!record && !draws_.empty()) rowwise::draw(draws_, stream);
  copies_.clear();
  draws_.clear();
}

void Queue::launch_sums() {
  if (!record && !sums_.empty()) rowwise::sum(sums_, stream);
  sums_.clear();
  for (const Matrix& parts : std::exchange(partials_, {})) {
    const auto block = std::ranges::find(scratch_, parts.data);
    if (block != scratch_.end()) release_block(*block);
  }
}

void Queue::await_sums(const Matrix& read) {
  if (std::ranges::any_of(sums_, [&](const auto& job) { return overlap(job.to, read); }))
    launch_sums();
}

}  // namespace xops
