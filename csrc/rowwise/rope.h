// Rotary position embedding of q and k, which are [B, heads, S, head].
#pragma once

#include "common/device.h"
#include "common/rows.h"

namespace xops::rowwise {

// Each Rows is indexed by position, head and sample. A result may be the very memory of its input.
struct RopeArgs {
  Rows from[2], to[2];  // q and k
  int heads[2];         // either may be 0
  Rows cos, sin;        // both of any one dtype
  int batch, length, width, rotary;
  bool interleaved;  // pairs are neighbours, and not half the rotary width apart
  bool backward;     // applies the transpose of the rotation
};
void rope(const RopeArgs& args, const Stream& stream);

}  // namespace xops::rowwise
