// Which implementation a call on a GPU gets.
#pragma once

#include <optional>

#include "common/matrix.h"

namespace xops {

enum class Tier { kHopper, kPortable, kReference };  // fastest first

struct TierChoice {
  Tier tier;
  const char* reason;
};

// `dtype` is empty for a type that no kernel takes.
TierChoice choose_tier(int capability, std::optional<DType> dtype);

// Makes `fastest` the best tier that any thread's calls may get, and returns the limit before.
Tier limit_tier(Tier fastest);

// How many calls on a GPU each tier has run, so that a test can tell which one it has tested.
void count_call(Tier tier);
int64_t calls_on(Tier tier);

}  // namespace xops
