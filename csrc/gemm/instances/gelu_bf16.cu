#include "gemm/instance.cuh"

namespace xops::gemm {
XOPS_GEMM_INSTANCE(GateUpArgs, bf16, Gelu);
XOPS_GEMM_INSTANCE(GateUpGradArgs, bf16, Gelu);
}  // namespace xops::gemm
