#include "gemm/instance.cuh"

namespace xops::gemm {
XOPS_GEMM_INSTANCE(SoftmaxArgs, fp16, WithStatistics);
}  // namespace xops::gemm
