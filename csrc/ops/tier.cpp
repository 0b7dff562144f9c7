#include "ops/tier.h"

#include <algorithm>
#include <atomic>

#include "gemm/backend.h"

namespace xops {
namespace {

std::atomic<Tier> limit = Tier::kHopper;
std::atomic<int64_t> calls[3];

// setup.py defines both: the GPUs that the row kernels have machine code for, and the first that
// can compile their PTX.
bool has_row_kernels(int capability) {
  const auto fits = [&](int compiled) {
    const bool is_tegra = capability == 87 || capability == 88;  // which runs only its own
    return compiled == capability ||
           (compiled / 10 == capability / 10 && compiled < capability && !is_tegra);
  };
  return capability >= XOPS_OLDEST_PTX ||
         std::ranges::any_of(std::initializer_list<int>{XOPS_MACHINE_CODE}, fits);
}

TierChoice best_tier(int capability, std::optional<DType> dtype) {
  if (!dtype) return {Tier::kReference, "the kernels take bfloat16, float16 and float32"};
  if (capability < 80) return {Tier::kReference, "the kernels need sm_80 or later"};
  if (!has_row_kernels(capability))
    return {Tier::kReference,
            "the kernels are not compiled for this GPU: see TORCH_CUDA_ARCH_LIST"};
  if (capability != 90) return {Tier::kPortable, "the fused GEMMs need sm_90"};
  if (!gemm::has_sm90_kernels())
    return {Tier::kPortable, "the fused GEMMs are not compiled: see TORCH_CUDA_ARCH_LIST"};
  if (!gemm::sm90_backend().supports({}, *dtype))
    return {Tier::kPortable, "the fused GEMMs take bfloat16 and float16"};
  return {Tier::kHopper, "16-bit tensors on an sm_90 GPU"};
}

}  // namespace

TierChoice choose_tier(int capability, std::optional<DType> dtype) {
  const TierChoice best = best_tier(capability, dtype);
  const Tier fastest = limit;
  return best.tier >= fastest ? best : TierChoice{fastest, "xops.testing.limit_tier is in force"};
}

Tier limit_tier(Tier fastest) { return limit.exchange(fastest); }

void count_call(Tier tier) { ++calls[static_cast<int>(tier)]; }
int64_t calls_on(Tier tier) { return calls[static_cast<int>(tier)]; }

}  // namespace xops
