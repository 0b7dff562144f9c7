#include "gemm/instance.cuh"

namespace xops::gemm {
XOPS_GEMM_INSTANCE(GateUpArgs, fp16, GeluTanh);
XOPS_GEMM_INSTANCE(GateUpGradArgs, fp16, GeluTanh);
}  // namespace xops::gemm
