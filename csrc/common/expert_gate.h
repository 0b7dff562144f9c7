// The gate of a routed expert, which may be clamped.
#pragma once

#include <cmath>

#include "common/activation.h"

namespace xops {

// hidden = act(slope * g) / slope * (u + up_offset), for g = min(gate, limit) and for u = up
// clamped to +-limit.
struct ExpertGate {
  Activation activation;
  float limit, slope, up_offset;
  bool interleaved;  // gate and up take turns by column, and are not the two halves of a row
  bool limit_has_gradient = false;  // for a value that is exactly on it

  // Whether it is a gemm::Gate.
  bool is_plain() const {
    return std::isinf(limit) && slope == 1 && up_offset == 0 && !interleaved;
  }
};

}  // namespace xops
