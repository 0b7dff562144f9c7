#include "ops/adapters.h"

#include "gemm/gemm.h"
#include "ops/arguments.h"

namespace xops {
namespace {

enum Setting { kProjection, kStream, kThreshold, kScale, kSettings };
constexpr int kMostInProjection = gemm::kMaxMasks / kProjections;

}  // namespace

Adapters::Adapters(const Tensor& first, const Floats& settings, const OptionalTensor& seed,
                   const Tensors& factors, int64_t wanted) {
  const size_t count = factors.size() / 2;
  require(factors.size() == 2 * count && settings.size() == kSettings * count);
  if (seed) {
    require_beside(first, *seed, {});
    require(seed->scalar_type() == ScalarType::Long);
    seed_ = data<int64_t>(*seed);
  }
  all_.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const Tensor &a = factors[2 * i], &b = factors[2 * i + 1];
    const double* own = &settings[kSettings * i];
    require(a.dim() == 2 && b.dim() == 2 && a.size(0) > 0);
    const int64_t rank = a.size(0);
    require_beside(first, a, sizes_of(a));
    require_beside(first, b, {b.size(0), rank});
    require(!kernel_dtype(first.scalar_type()) ||
            (kernel_dtype(a.scalar_type()) && kernel_dtype(b.scalar_type())));
    const int projection = own[kProjection];
    require(projection >= (i ? all_.back().projection : 0) && projection < kProjections);
    require(of(projection).size() < kMostInProjection && (seed || own[kThreshold] == 0));
    const int64_t bits = wanted >> (kFirstFactorBit + 2 * i);
    all_.push_back({a, b, projection, uint32_t(own[kStream]), uint32_t(own[kThreshold]),
                    float(own[kScale]), rank, width(), width() + round_up(rank, gemm::kRankStep),
                    bool(bits & 1), bool(bits & 2)});
  }
}

std::span<const Adapter> Adapters::of(int projection, int count) const {
  const auto from = [&](int p) {
    return std::ranges::lower_bound(all_, p, {}, &Adapter::projection);
  };
  return {from(projection), from(projection + count)};
}

void Adapters::require_fit(int projection, int64_t outputs, int64_t inputs) const {
  for (const Adapter& adapter : of(projection)) {
    require(outputs == kUnused || adapter.b.size(0) == outputs);
    require(inputs == kUnused || adapter.a.size(1) == inputs);
  }
}

int Adapters::needs() const {
  int bits = 0;
  for (const Adapter& adapter : all_)
    bits |= (adapter.wants_a | adapter.wants_b << kProjections) << (1 + adapter.projection);
  return bits;
}

}  // namespace xops
