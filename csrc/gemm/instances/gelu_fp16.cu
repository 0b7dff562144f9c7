#include "gemm/instance.cuh"

namespace xops::gemm {
XOPS_GEMM_INSTANCE(GateUpArgs, fp16, Gelu);
XOPS_GEMM_INSTANCE(GateUpGradArgs, fp16, Gelu);
}  // namespace xops::gemm
