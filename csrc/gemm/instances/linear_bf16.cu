#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // for a width of 160
#include "gemm/instance.cuh"

namespace xops::gemm {
XOPS_GEMM_INSTANCE(LinearArgs, bf16, void);
}
