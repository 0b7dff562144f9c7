#include "gemm/instance.cuh"

namespace xops::gemm {
XOPS_GEMM_INSTANCE(GateUpArgs, fp16, Silu);
XOPS_GEMM_INSTANCE(GateUpGradArgs, fp16, Silu);
}  // namespace xops::gemm
