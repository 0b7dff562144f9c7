// The parts that epilogues are put together from.
//
// A part has Params, which set() fills from the Gemm on the host. Each warp then calls
//   begin()             before a tile's products, which hide the latency of what it fetches;
//   change_sums()       on the accumulator, after them;
//   change_rounded()    on each 16 x 64 values once they are in 16 bits, with the warp's free slot.
#pragma once

#include "gemm/epilogue/staging.cuh"
#include "gemm/problem.h"
#include "gemm/sm90/mainloop.cuh"

namespace xops::gemm {

// The steps of a part that has none of its own.
struct IdlePart {
  __device__ __forceinline__ void change_sums(const auto&, auto&) const {}
  __device__ __forceinline__ void change_rounded(const auto&, const WarpTile&, const Slot<128>&,
                                                 Fragment<64>&) const {}
};

// Applies its parts from left to right.
template <class... Each>
class Chain : Each... {
 public:
  struct Params : Each::Params... {
    void set(const Gemm& gemm) { (Each::Params::set(gemm), ...); }
  };

  __device__ __forceinline__ void begin(const Params& p, const WarpTile& tile) {
    (Each::begin(p, tile), ...);
  }

  __device__ __forceinline__ void change_sums(const Params& p, auto& acc) const {
    (Each::change_sums(p, acc), ...);
  }

  __device__ __forceinline__ void change_rounded(const Params& p, const WarpTile& place,
                                                 const Slot<128>& slot,
                                                 Fragment<64>& values) const {
    (Each::change_rounded(p, place, slot, values), ...);
  }
};

// For `Cols` columns of the accumulator: its first ones, or with `Up` those after them. The bias
// waits in two registers for each 64 columns, spread over the lanes.
template <class T, int Cols, bool Up = false>
class Bias : public IdlePart {
 public:
  struct Params {
    Matrix bias;
    void set(const Gemm& gemm) { bias = Up ? gemm.gate->up_bias : gemm.bias; }
  };

  __device__ __forceinline__ void begin(const Params& p, const WarpTile& tile) {
    if (!p.bias) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int col = tile.col + i / 2 * 64 + 2 * lane_index() + i % 2;
      bits_[i] = col < p.bias.cols ? *p.bias.template at<uint16_t>(tile.group, col) : 0;
    }
  }

  template <class Config>
  __device__ __forceinline__ void change_sums(const Params& p, Accumulator<Config>& acc) const {
    if (!p.bias) return;
#pragma unroll
    for (int g = 0; g < Cols / 8; ++g) {
      const uint32_t own = bits_[g / 8 * 2] | uint32_t{bits_[g / 8 * 2 + 1]} << 16;
      const float2 pair = unpack<T>(__shfl_sync(~0u, own, g % 8 * 4 + lane_index() % 4));
#pragma unroll
      for (int i = 0; i < 4 * Config::kBlocksM; ++i)
        acc.values[i / 4][Up * Cols / 2 + 4 * g + i % 4] += i % 2 ? pair.y : pair.x;
    }
  }

 private:
  static constexpr int kCount = 2 * ceil_div(Cols, 64);
  uint16_t bits_[kCount];
};

// The scores of a grouped gate's rows, and the sums that their gradients are made of. Each 64
// columns give a row of such sums.
class Scores {
 public:
  struct Params {
    const float* scores;
    Matrix gradients;
    void set(const Gemm& gemm) {
      scores = gemm.gate_grad->scores;
      gradients = gemm.gate_grad->score_gradients;
    }
  };

  // For this thread's two rows of a block.
  struct Rows {
    float scores[2], sums[2];
  };

  // Lane l keeps row l % 16 of block l / 16.
  __device__ __forceinline__ void begin(const Params& p, const WarpTile& tile) {
    const int row = tile.row + lane_index() / 16 * 64 + lane_index() % 16;
    score_ = p.scores && row < tile.end_row ? p.scores[row] : 1;
  }

  __device__ __forceinline__ Rows rows_of(int block) const {
    const int lane = 16 * block + lane_index() / 4;
    return {{__shfl_sync(~0u, score_, lane), __shfl_sync(~0u, score_, lane + 8)}};
  }

  static __device__ __forceinline__ void store(const Params& p, const WarpTile& place, int part,
                                               const Rows& rows) {
    // The four lanes of two rows end up with one row's sum each.
    const bool lower = lane_index() & 1;
    float sum = (lower ? rows.sums[1] : rows.sums[0]) +
                __shfl_xor_sync(~0u, lower ? rows.sums[0] : rows.sums[1], 1);
    sum += __shfl_xor_sync(~0u, sum, 2);
    const int row = place.row + 8 * lower + lane_index() / 4;
    if (part < p.gradients.rows && lane_index() % 4 < 2 && row < place.end_row)
      *p.gradients.at<float>(part, row) = sum;
  }

 private:
  float score_;
};

template <class T, class Config>
struct Residual : IdlePart {
  struct Params {
    GlobalMatrix residual;
    void set(const Gemm& gemm) { residual = GlobalMatrix::of_padded(gemm.residual); }
  };

  // Each lane sends one of the warp's rows on its way to L2.
  __device__ __forceinline__ void begin(const Params& p, const WarpTile& tile) {
    const int row = tile.row + lane_index() / 16 * 64 + lane_index() % 16;
    if (row >= p.residual.rows || lane_index() >= 16 * Config::kBlocksM) return;
    for (int col = tile.col; col < min(tile.col + Config::kN, p.residual.cols); col += 64)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(p.residual.at(row, 2 * col)));
  }

  __device__ __forceinline__ void change_rounded(const Params& p, const WarpTile& place,
                                                 const Slot<128>& slot,
                                                 Fragment<64>& values) const {
    slot.load(p.residual, place);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      Fragment<16> added;
      slot.read(j, added);
#pragma unroll
      for (int i = 0; i < 4; ++i) values[4 * j + i] = add_pairs<T>(values[4 * j + i], added[i]);
    }
  }
};

}  // namespace xops::gemm
