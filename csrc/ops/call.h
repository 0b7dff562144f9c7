// One call of an op: its device and stream, its tier, its allocations, and the step from PyTorch's
// tensors to the plain matrices that the kernels take.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/stableivalue_conversions.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

#include "common/rows.h"
#include "gemm/queue.h"
#include "ops/tier.h"

namespace xops {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;
using Sizes = std::vector<int64_t>;
using torch::headeronly::ScalarType;

using SizesView = torch::headeronly::IntHeaderOnlyArrayRef;

// The number that the stable ABI's C functions know a dtype by. A ScalarType takes a dozen calls.
using TypeCode = int32_t;
TypeCode type_code(const Tensor& tensor);
TypeCode type_code(DType dtype);
inline TypeCode type_code(ScalarType type) {
  return torch::stable::detail::to<TypeCode>(torch::stable::detail::from(type));
}

std::optional<DType> kernel_dtype(TypeCode type);
DType dtype_of(const Tensor& tensor);  // which has to be one of those
Tier tier_for(const Tensor& tensor);

cudaStream_t current_stream(int device);

// The product of all sizes but the last.
int64_t token_count(const Tensor& tensor);

template <class T>
T* data(const Tensor& tensor) {
  return static_cast<T*>(tensor.data_ptr());
}

// The tensor's sizes with the last one replaced.
Sizes with_width(const Tensor& tensor, int64_t width);

class Call final : public Runtime {
 public:
  // `first` is a CUDA tensor outside the reference tier, and gives the device and the dtype.
  explicit Call(const Tensor& first);

  const Stream& stream() const { return stream_; }
  DType dtype() const { return queue.dtype; }

  // Refuses sizes that this tier's matrix products cannot have.
  void require_product_sizes(std::initializer_list<int64_t> sizes) const;

  // Each of these appends a tensor to the results.
  Matrix new_result(SizesView sizes, DType dtype);
  Matrix new_result(SizesView sizes) { return new_result(sizes, dtype()); }
  const Tensor& new_strided_result(SizesView sizes, SizesView strides);
  // Every row has room for padded() elements, the last one too.
  const Tensor& new_padded_result(SizesView sizes);
  template <class T>
  T* new_array(SizesView sizes) {
    return data<T>(results_.emplace_back(
        empty(sizes, type_code(torch::headeronly::CppTypeToScalarType<T>::value))));
  }
  // A result that is allocated when it is placed. These come last, in the order of their indices.
  Result declare(int index, const char* name, SizesView sizes, DType dtype);

  // Launches what the queue has held back, and returns the results.
  Tensors finish();

  // The last dimension as columns and all others as rows. Copies only if no one stride spans them.
  Matrix view(const Tensor& tensor);
  Matrix view(const OptionalTensor& tensor) { return tensor ? view(*tensor) : Matrix{}; }

  // The same with up to three strides for the rows.
  NumberedRows rows(const Tensor& tensor);
  NumberedRows rows(const OptionalTensor& tensor) {
    return tensor ? rows(*tensor) : NumberedRows{};
  }

  // A contiguous copy that lives to the end of the call.
  Tensor copy(const Tensor& tensor);
  Tensor contiguous(const Tensor& tensor) { return tensor.is_contiguous() ? tensor : copy(tensor); }

  // Notes a tensor whose memory a matrix may lie in, as view() does.
  void note_owner(const Tensor& tensor) { owners_.push_back(tensor); }

 private:
  struct Declared {
    int index;
    Sizes sizes;
    DType dtype;
    OptionalTensor tensor;
  };

  Declared& declared(int index);
  void* allocate(int64_t bytes) override;
  void release(void* memory) override;
  void* result(int index) override;
  // These are in blas.cpp.
  void multiply(const Matrix& a, const Matrix& b, const Matrix& addend, const Matrix& out) override;
  void multiply_into_float(const Matrix& a, const Matrix& b, const Matrix& out, bool accumulate);
  Matrix multiply_groups(const gemm::Term& term, const gemm::Grouping& grouping,
                         const Result& result) override;
  void sum_columns(const Matrix& matrix, const Matrix& sums) override;
  // A tensor over the matrix's memory, for PyTorch's own kernels. A vector drops its one row.
  Tensor borrow(const Matrix& matrix, bool as_vector = false) const;
  Tensor borrow(const void* start, SizesView sizes, const int64_t* strides, TypeCode type) const;

  // For the status of a call into PyTorch that needs up to `bytes` of memory of its own.
  void check_torch(int status, const char* action, int64_t bytes = 0) const;
  Tensor empty(SizesView sizes, TypeCode type) const;
  Tensor empty(SizesView sizes, SizesView strides, TypeCode type) const;

  const torch::stable::accelerator::DeviceGuard guard_;
  Stream stream_;
  Tensors scratch_, owners_, results_;
  std::vector<Declared> declared_;

 public:
  Queue queue;
};

}  // namespace xops
