#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <tuple>

#include "common/check.h"
#include "gemm/planner.h"

namespace xops::gemm {
namespace {

constexpr size_t kCapacity = 4096;  // about 2 MB

struct Cache {
  using Key = std::tuple<Kind, int, std::array<Shape, kMaxProblems>>;
  std::mutex mutex;
  std::map<Key, Plan> plans;
  Constraints constraints[kKindCount];
} cache;

}  // namespace

Plan cached_plan(Kind kind, std::span<const Shape> shapes, int sm_count) {
  check(shapes.size() <= kMaxProblems, "too many products for one launch");
  Cache::Key key{kind, sm_count, {}};
  std::ranges::copy(shapes, std::get<2>(key).begin());
  const std::lock_guard lock(cache.mutex);
  if (const auto found = cache.plans.find(key); found != cache.plans.end()) return found->second;
  if (cache.plans.size() == kCapacity) cache.plans.clear();
  const Plan made = plan(kind, shapes, sm_count, cache.constraints[static_cast<int>(kind)]);
  return cache.plans[key] = made;
}

void constrain(Kind kind, const Constraints& constraints) {
  const std::lock_guard lock(cache.mutex);
  cache.constraints[static_cast<int>(kind)] = constraints;
  cache.plans.clear();
}

}  // namespace xops::gemm
