#include "gemm/instance.cuh"

namespace xops::gemm {
XOPS_GEMM_INSTANCE(GateUpArgs, bf16, GeluTanh);
XOPS_GEMM_INSTANCE(GateUpGradArgs, bf16, GeluTanh);
}  // namespace xops::gemm
