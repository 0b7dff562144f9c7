#include "ops/widening.h"

#include <dlfcn.h>
#include <library_types.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <climits>

#include "common/check.h"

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

}  // namespace

void widening_product(const Call& call, const Matrix& a, const Matrix& b, const Matrix& out,
                      bool accumulate) {
  static const auto gemm = reinterpret_cast<GemmEx>(dlsym(RTLD_DEFAULT, "cublasGemmEx"));
  check(gemm, "this PyTorch has no cuBLAS library");
  check(std::max({pitch(a), pitch(b), pitch(out)}) <= INT_MAX, "a stride is too long for cuBLAS");
  void* handle;
  call.check_torch(torch_get_current_cuda_blas_handle(&handle), "setting up cuBLAS");

  const Matrix left = by_rows(out) ? b : a, right = (by_rows(out) ? a : b).t();
  const cudaDataType type = a.dtype == DType::kFloat16 ? CUDA_R_16F : CUDA_R_16BF;
  const float alpha = 1, beta = accumulate;
  const int status =
      gemm(handle, by_rows(left), by_rows(right), left.rows, right.cols, left.cols, &alpha,
           left.data, type, pitch(left), right.data, type, pitch(right), &beta, out.data,
           CUDA_R_32F, pitch(out), kComputeFloat32, kDefaultAlgorithm);
  call.check_torch(status, "multiplying matrices");
}

}  // namespace xops
