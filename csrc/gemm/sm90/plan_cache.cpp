#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <tuple>

#include "common/check.h"
#include "gemm/sm90/cost.h"

namespace xops::gemm {
namespace {

constexpr size_t kCapacity = 4096;  // about 2 MB

struct Cache {
  using Key = std::tuple<Kind, int, std::array<Shape, kMaxProblems>>;
  std::mutex mutex;
  std::map<Key, Plan> plans;
  Constraints constraints[kKindCount];
} cache;

// Batches whose numbers of tokens differ by less than any tile's height share their plans.
Shape with_whole_blocks(Shape shape) {
  if (shape.m > 1024) shape.m = round_up(shape.m, 64);
  return shape;
}

std::optional<int> forced_launch_size() {
  const std::lock_guard lock(cache.mutex);
  return cache.constraints[static_cast<int>(Kind::kLinear)].products;
}

}  // namespace

Plan cached_plan(Kind kind, std::span<const Shape> shapes, int sm_count) {
  check(shapes.size() <= kMaxProblems, "too many products for one launch");
  Cache::Key key{kind, sm_count, {}};
  const std::span rounded(std::get<2>(key).data(), shapes.size());
  std::ranges::transform(shapes, rounded.begin(), with_whole_blocks);
  const std::lock_guard lock(cache.mutex);
  if (const auto found = cache.plans.find(key); found != cache.plans.end()) return found->second;
  if (cache.plans.size() == kCapacity) cache.plans.clear();
  const Plan made =
      plan(kind, rounded, sm_count, cache.constraints[static_cast<int>(kind)], Costs{});
  return cache.plans[key] = made;
}

size_t next_launch_size(std::span<const Shape> shapes, int sm_count, bool frees_memory) {
  const auto masked = std::ranges::find(shapes, Masking::kTerm, &Shape::masking);
  shapes = shapes.first(std::max<size_t>(!shapes.empty(), masked - shapes.begin()));
  if (const auto size = forced_launch_size()) return std::min<size_t>(*size, shapes.size());
  const auto time = [&](size_t first, size_t end) {
    return cached_plan(Kind::kLinear, shapes.subspan(first, end - first), sm_count).microseconds;
  };
  const size_t count = shapes.size();
  // One more launch costs the host more than it could gain a short one.
  if (count <= 1 || time(0, count) < 200) return count;
  // Freeing memory before large results need it is worth a little time.
  double result_bytes = 0;
  for (const Shape& shape : shapes) result_bytes += shape.result_bytes();
  const double single_launch_penalty = frees_memory && result_bytes > (100 << 20) ? 1.04 : 1;

  double least[kMaxProblems + 1] = {};  // for the products from this one on
  size_t size = 0;
  for (size_t first = count; first-- > 0;) {
    for (size_t end = first + 1; end <= count; ++end) {
      const double total =
          time(first, end) * (end - first == count ? single_launch_penalty : 1) + least[end];
      if (end > first + 1 && total > least[first]) continue;
      least[first] = total;
      size = end - first;
    }
  }
  return size;
}

void constrain(Kind kind, const Constraints& c) {
  check(c.splits.value_or(1) > 0 && c.products.value_or(1) > 0 && c.group != 0,
        "invalid constraints");
  const std::lock_guard lock(cache.mutex);
  cache.constraints[static_cast<int>(kind)] = c;
  cache.plans.clear();
}

}  // namespace xops::gemm
