// Which elements of a [tokens, width] matrix dropout removes, one bit each.
//
// A block of 64 x 64 elements is 128 words, in the order of a warpgroup's accumulator: bit i of
// word t stands for thread t's i-th value. A GEMM thus reads one word for each thread and block.
#pragma once

#include "common/math.h"

namespace xops {

struct Mask {
  static constexpr int kSide = 64, kWords = 128;  // of a block

  uint32_t* words = nullptr;
  int row_blocks = 0, col_blocks = 0;

  XOPS_HOST_DEVICE explicit operator bool() const { return words != nullptr; }

  XOPS_HOST_DEVICE int64_t size() const { return int64_t{row_blocks} * col_blocks * kWords; }

  // Of several masks that follow one another.
  XOPS_HOST_DEVICE Mask nth(int n) const { return {words + n * size(), row_blocks, col_blocks}; }

  // A tile may reach a block below the matrix and three beside it, and read what lies there.
  int64_t slack() const { return (col_blocks + 3) * kWords; }

  XOPS_HOST_DEVICE const uint32_t* block(int row, int col) const {
    return words + (int64_t{row} * col_blocks + col) * kWords;
  }

  XOPS_HOST_DEVICE bool drops(uint32_t row, uint32_t col) const {
    const uint32_t thread = row % kSide / 16 * 32 + row % 8 * 4 + col % 8 / 2;
    const uint32_t bit = col % kSide / 8 * 4 + row % 16 / 8 * 2 + col % 2;
    return block(row / kSide, col / kSide)[thread] >> bit & 1;
  }
};

}  // namespace xops
