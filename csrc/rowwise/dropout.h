// Dropout's masks. xops/_ops/dropout.py draws the same bits in PyTorch.
#pragma once

#include <span>

#include "common/device.h"
#include "common/mask.h"
#include "common/matrix.h"

namespace xops::rowwise {

// Fills the mask with a pure function of the seed, the stream and each element's place.
struct Draw {
  Mask mask;
  const int64_t* seed;
  uint32_t stream;
  uint32_t threshold;    // an element is dropped with a probability of threshold / 2^16
  uint32_t first_block;  // of rows, where the mask is for a chunk of the tokens
};
void draw(std::span<const Draw> jobs, const Stream& stream);

// to = the kept elements of `from`. With a factor, they are multiplied by it and added to `to`.
struct Drop {
  Matrix from, to;
  Mask mask;  // optional
  float factor = 0;
};
void drop(const Drop& job, const Stream& stream);

}  // namespace xops::rowwise
