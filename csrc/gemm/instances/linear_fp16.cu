#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // widths of 160 and 224
#include "gemm/instance.cuh"

namespace xops::gemm {
XOPS_GEMM_INSTANCE(LinearArgs, fp16, void);
}
