// One call of an op: its device and stream, its tier, its allocations, and the step from PyTorch's
// tensors to the plain matrices that the kernels take.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

#include "common/device.h"
#include "common/matrix.h"
#include "common/rows.h"
#include "ops/tier.h"

namespace xops {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;
using Sizes = std::vector<int64_t>;
using torch::headeronly::ScalarType;

std::optional<DType> kernel_dtype(ScalarType type);
ScalarType scalar_type(DType dtype);
Tier tier_for(const Tensor& tensor);

Sizes sizes_of(const Tensor& tensor);

// The product of all sizes but the last.
int64_t token_count(const Tensor& tensor);

template <class T>
T* data(const Tensor& tensor) {
  return static_cast<T*>(tensor.data_ptr());
}

// The tensor's sizes with the last one replaced.
Sizes with_width(const Tensor& tensor, int64_t width);

// The row stride of the matrices that xops lays out itself: rows begin on 128-byte lines.
inline int64_t padded(int64_t cols) { return round_up(cols, 64); }

class Call {
 public:
  // `first` is a CUDA tensor outside the reference tier, and gives the device and the dtype.
  explicit Call(const Tensor& first);

  const Stream& stream() const { return stream_; }
  DType dtype() const { return dtype_; }
  bool hopper() const { return hopper_; }

  // Refuses sizes that this tier's matrix products cannot have.
  void require_product_sizes(std::initializer_list<int64_t> sizes) const;

  // For the status of a call into PyTorch that needs up to `bytes` of memory of its own.
  void check_torch(int status, const char* action, int64_t bytes = 0) const;

  Tensor empty(const Sizes& sizes, DType dtype) const;
  Tensor empty(const Sizes& sizes, const Sizes& strides, DType dtype) const;
  // Every row has room for padded() elements, the last one too.
  Tensor empty_padded(const Sizes& sizes, DType dtype) const;
  Tensor empty_int32() const;  // a scalar
  Tensor empty_int64(const Sizes& sizes) const;

  // A new tensor at the end of `results`, as a matrix.
  Matrix result(Tensors& results, const Sizes& sizes, DType dtype) {
    return view(results.emplace_back(empty(sizes, dtype)));
  }

  // A padded matrix that lives until release() or the end of the call.
  Matrix scratch(int64_t rows, int64_t cols, DType dtype);
  template <class T>
  T* array(int64_t count) {  // likewise
    return static_cast<T*>(scratch(1, ceil_div(count * sizeof(T), 4), DType::kFloat32).data);
  }
  Matrix dense_scratch(int64_t rows, int64_t cols, DType dtype) {
    return {scratch(1, rows * cols, dtype).data, rows, cols, cols, 1, dtype};
  }
  // From here on, small scratch matrices share one allocation, which lives to the end of the call.
  void pool_scratch();
  void release(const Matrix& scratch);
  size_t scratch_count() const { return kept_.size(); }
  void release_since(size_t count) { kept_.erase(kept_.begin() + count, kept_.end()); }

  // The last dimension as columns and all others as rows. Copies only if no one stride spans them.
  Matrix view(const Tensor& tensor);
  Matrix view(const OptionalTensor& tensor) { return tensor ? view(*tensor) : Matrix{}; }

  // The same with up to three strides for the rows.
  NumberedRows rows(const Tensor& tensor);
  NumberedRows rows(const OptionalTensor& tensor) {
    return tensor ? rows(*tensor) : NumberedRows{};
  }

  // The tensor itself if it is contiguous, and else a copy. It may have any dtype.
  Tensor contiguous(const Tensor& tensor) const;

  // Notes a tensor whose memory a matrix may lie in, as view() does.
  void note_owner(const Tensor& tensor) { owners_.push_back(tensor); }
  // A tensor over the matrix's memory, for PyTorch's own kernels. A vector drops its one row.
  Tensor borrow(const Matrix& matrix, bool as_vector = false) const;

 private:
  Tensor allocate(const Sizes& sizes, const Sizes& strides, int32_t shim_dtype) const;
  const Tensor& dense_copy(const Tensor& tensor);

  const torch::stable::accelerator::DeviceGuard guard_;
  Stream stream_;
  DType dtype_;
  bool hopper_;
  Tensors kept_, owners_;
  OptionalTensor pool_;
  int64_t pool_left_ = 0;
};

}  // namespace xops
