#include "gemm/instance.cuh"

namespace xops::gemm {
XOPS_GEMM_INSTANCE(LiveArgs, bf16, void);
XOPS_GEMM_INSTANCE(SoftmaxArgs, bf16, void);
}  // namespace xops::gemm
