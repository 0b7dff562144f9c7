#include "gemm/instance.cuh"

namespace xops::gemm {
XOPS_GEMM_INSTANCE(LiveArgs, fp16, void);
XOPS_GEMM_INSTANCE(SoftmaxArgs, fp16, void);
}  // namespace xops::gemm
