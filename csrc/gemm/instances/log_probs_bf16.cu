#include "gemm/instance.cuh"

namespace xops::gemm {
XOPS_GEMM_INSTANCE(SoftmaxArgs, bf16, WithStatistics);
XOPS_GEMM_INSTANCE(SoftmaxArgs, bf16, WithTilt);
}  // namespace xops::gemm
