// How many rows of a chunk are in use. Only the device knows, so the host never waits for it.
#pragma once

#include "common/math.h"

namespace xops {

struct RowsInUse {
  const int* total;  // over all chunks, which fill up in order
  int first, size;   // of this chunk

  XOPS_HOST_DEVICE int count() const {
    const int left = *total - first;
    return left < 0 ? 0 : left < size ? left : size;
  }
};

}  // namespace xops
