// The work that a queue hands to cuBLAS and to PyTorch's own kernels.
#include <dlfcn.h>
#include <library_types.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cuda.h>
#include <torch/csrc/stable/c/shim.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <climits>

#include "common/check.h"
#include "ops/call.h"

namespace xops {
namespace {

// cublasGemmEx, from the cuBLAS that PyTorch has loaded. So the build needs no cuBLAS of its own.
using GemmEx = int (*)(void* handle, int transposes_a, int transposes_b, int m, int n, int k,
                       const void* alpha, const void* a, cudaDataType a_type, int a_pitch,
                       const void* b, cudaDataType b_type, int b_pitch, const void* beta, void* c,
                       cudaDataType c_type, int c_pitch, int compute_type, int algorithm);
constexpr int kComputeFloat32 = 68, kDefaultAlgorithm = -1;  // as in cublas_api.h

// cuBLAS takes a matrix by columns, and one that lies by rows as its transpose.
bool by_rows(const Matrix& m) { return m.col_stride == 1 && m.row_stride >= m.cols; }
int64_t pitch(const Matrix& m) { return by_rows(m) ? m.row_stride : m.col_stride; }

cudaDataType cublas_type(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return CUDA_R_16BF;
    case DType::kFloat16:
      return CUDA_R_16F;
    case DType::kFloat32:
      return CUDA_R_32F;
  }
  __builtin_unreachable();
}

// How many bytes after the tensor's first element `address` lies, if it is in the same storage.
std::optional<int64_t> offset_in(const Tensor& tensor, const void* address) {
  const int64_t offset = static_cast<const char*>(address) - data<char>(tensor);
  if (offset < 0) return std::nullopt;
  int64_t bytes;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  bytes -= tensor.storage_offset() * tensor.element_size();
  return offset < bytes ? std::optional(offset) : std::nullopt;
}

}  // namespace

Tensor Call::borrow(const Matrix& m, bool as_vector) const {
  const int64_t sizes[] = {m.rows, m.cols}, strides[] = {m.row_stride, m.col_stride};
  return borrow(m.data, SizesView(sizes + as_vector, 2 - as_vector), strides + as_vector,
                type_code(m.dtype));
}

// A tensor over a bare address would make PyTorch ask the driver which device that is on. During
// the capture of a graph, memory from cudaMallocAsync is on none yet.
Tensor Call::borrow(const void* start, SizesView all_sizes, const int64_t* strides,
                    TypeCode type) const {
  const int64_t dim = all_sizes.size(), *sizes = all_sizes.data();
  AtenTensorHandle handle;
  for (const Tensor& block : scratch_) {
    const auto offset = offset_in(block, start);
    if (!offset) continue;
    TORCH_ERROR_CODE_CHECK(
        aoti_torch__alloc_from_pool(block.get(), *offset, type, dim, sizes, strides, &handle));
    return Tensor(handle);
  }
  for (const Tensors* tensors : {&owners_, &results_}) {
    for (const Tensor& owner : *tensors) {
      const auto offset = offset_in(owner, start);
      if (!offset || type_code(owner) != type) continue;
      TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(
          owner.get(), dim, sizes, strides, *offset / owner.element_size(), &handle));
      return Tensor(handle);
    }
  }
  fail("a matrix lies in no tensor of this call");
}

void Call::sum_columns(const Matrix& matrix, const Matrix& sums) {
  Tensor out = borrow(sums, true);
  const Tensor from = borrow(matrix);
  const int64_t rows = 0;
  try {
    torch::stable::sum_out(out, from, SizesView(&rows, 1), false, out.scalar_type());
  } catch (const std::runtime_error&) {
    // PyTorch's partial sums take no more room than the matrix would in fp32.
    check_torch(AOTI_TORCH_FAILURE, "summing columns", 4 * matrix.rows * matrix.cols);
  }
}

void Call::multiply(const Matrix& a, const Matrix& b, const Matrix& addend, const Matrix& out) {
  if (out.dtype != a.dtype) return multiply_into_float(a, b, out, bool(addend));
  const Tensor left = borrow(a), right = borrow(b.t()), to = borrow(out);
  const Tensor added = addend && addend.data != out.data ? borrow(addend, true) : to;
  check_torch(addend
                  ? aoti_torch_cuda_addmm_out(to.get(), added.get(), left.get(), right.get(), 1, 1)
                  : aoti_torch_cuda_mm_out(to.get(), left.get(), right.get()),
              "multiplying matrices");
}

Matrix Call::multiply_groups(const gemm::Term& term, const gemm::Grouping& grouping,
                             const Result& result) {
  const gemm::Operand &a = term.a, &b = term.b;
  const int64_t groups = grouping.rows->count, unit = 1;
  const int64_t sizes[] = {groups, b.cols, b.rows},
                strides[] = {b.group_stride, b.col_stride, b.row_stride};
  const Tensor right =
      grouping.is_k ? borrow(b.t()) : borrow(b.data, sizes, strides, type_code(b.dtype));
  const OptionalTensor ends =
      borrow(grouping.rows->offsets + 1, SizesView(groups), &unit, aoti_torch_dtype_int32());
  using torch::stable::detail::from;
  StableIValue stack[] = {from(borrow(a)), from(right), from(ends), from(std::nullopt),
                          from(std::nullopt)};
  const int64_t rows = a.rows * (grouping.is_k ? groups : 1);
  check_torch(torch_call_dispatcher("aten::_grouped_mm", "", stack, TORCH_ABI_VERSION),
              "multiplying groups of rows", rows * b.rows * size_of(a.dtype));
  const Tensor product = torch::stable::detail::to<Tensor>(stack[0]);
  if (result)
    declared(result.index).tensor = product;
  else
    scratch_.push_back(product);
  return {product.data_ptr(), rows, b.rows, b.rows, 1, a.dtype};
}

// PyTorch's own form of this cannot add to its result, and fails under allow_fp16_accumulation.
void Call::multiply_into_float(const Matrix& a, const Matrix& b, const Matrix& out,
                               bool accumulate) {
  static const auto gemm = reinterpret_cast<GemmEx>(dlsym(RTLD_DEFAULT, "cublasGemmEx"));
  check(gemm, "this PyTorch has no cuBLAS library");
  check(std::max({pitch(a), pitch(b), pitch(out)}) <= INT_MAX, "a stride is too long for cuBLAS");
  void* handle;
  check_torch(torch_get_current_cuda_blas_handle(&handle), "setting up cuBLAS");

  const Matrix left = by_rows(out) ? b : a, right = (by_rows(out) ? a : b).t();
  const cudaDataType type = cublas_type(a.dtype);
  const float alpha = 1, beta = accumulate;
  const int status =
      gemm(handle, by_rows(left), by_rows(right), left.rows, right.cols, left.cols, &alpha,
           left.data, type, pitch(left), right.data, type, pitch(right), &beta, out.data,
           CUDA_R_32F, pitch(out), kComputeFloat32, kDefaultAlgorithm);
  check_torch(status, "multiplying matrices");
}

}  // namespace xops
