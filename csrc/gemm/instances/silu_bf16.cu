#include "gemm/instance.cuh"

namespace xops::gemm {
XOPS_GEMM_INSTANCE(GateUpArgs, bf16, Silu);
XOPS_GEMM_INSTANCE(GateUpGradArgs, bf16, Silu);
}  // namespace xops::gemm
