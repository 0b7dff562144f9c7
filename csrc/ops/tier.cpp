#include "ops/tier.h"

#include <atomic>

namespace xops {
namespace {

std::atomic<Tier> limit = Tier::kHopper;
std::atomic<int64_t> calls[3];

TierChoice best_tier(int capability, std::optional<DType> dtype) {
  if (!dtype) return {Tier::kReference, "the kernels take bfloat16, float16 and float32"};
  if (capability < 80) return {Tier::kReference, "the kernels need sm_80 or later"};
  // These are Tegra chips, which run neither sm_80's machine code nor sm_90's PTX.
  if (capability == 87 || capability == 88)
    return {Tier::kReference, "the kernels are not compiled for this GPU"};
  if (capability != 90) return {Tier::kPortable, "the fused GEMMs need sm_90"};
  if (dtype == DType::kFloat32)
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
