#include "gemm/instance.cuh"

namespace xops::gemm {
XOPS_GEMM_INSTANCE(LinearArgs, fp16, void);
}
