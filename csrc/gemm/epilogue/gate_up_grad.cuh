// The gated backward. The accumulator is the gradient of the hidden values; gate and up come in two
// steps ahead of their use, and their gradients and the hidden values go out.
#pragma once

#include "common/activation.cuh"
#include "gemm/epilogue/parts.cuh"
#include "gemm/epilogue/staging.cuh"
#include "gemm/sm90/mainloop.cuh"
#include "gemm/sm90/operands.cuh"

namespace xops::gemm {

// Sums the columns of a warp's 16 x 64 values, over the rows that the tile owns in `matrix`. Lane l
// gets columns 8(l % 8) + 2(l / 8) and the next.
template <class T>
__device__ __forceinline__ float2 sum_columns(const Slot<128>& slot, const Slot<128>::Lines& lines,
                                              const GlobalMatrix& matrix, const WarpTile& tile) {
  float sums[8] = {};
  slot.for_each_own_chunk<2>(matrix, tile, [&](int row, const char*) {
    const uint4& chunk = lines.chunks[row];
    const uint32_t pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = unpack<T>(pairs[i]);
      sums[2 * i] += pair.x;
      sums[2 * i + 1] += pair.y;
    }
  });
  // Four lanes hold the same columns. Each exchange halves what one of them is responsible for.
  const auto exchange = [&](int count, int distance) {
    const bool upper = lane_index() & distance;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const float low = sums[i], high = sums[i + count];
      sums[i] = (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, distance);
    }
  };
  exchange(4, 16);
  exchange(2, 8);
  return {sums[0], sums[1]};
}

template <class T, class Config, class Activations>
class GateUpGradEpilogue {
  using Box = Slot<128>;
  static constexpr bool kScored = Config::kGrouped;
  static constexpr int kPanels = Config::kN / 64;
  static constexpr int kSteps = kPanels * Config::kBlocksM;  // of 16 x 64 each
  // Two values of the accumulator. Rounded as eager PyTorch rounds them, they leave a large tile
  // room to work in. But eager rounds them only after any score, whose gradient needs them whole.
  using Pair = std::conditional_t<kScored, float2, uint32_t>;

 public:
  static constexpr int kProblems = 1;
  static constexpr int kStagingBytes = 4 * Box::kBytes;  // gate and up, for two steps
  static constexpr bool kCanSumA = false;
  static constexpr bool kDefers = false;
  static constexpr bool kDynamic = false;

  struct Params {
    Operands<Config, 2, 1> operands;
    GlobalMatrix gate, up, dgate, dup, hidden;
    Matrix column_sums[2];
    bool sums_columns;
    Activation activation;
    Scores::Params scores;

    void set(const Gemm& gemm, Setup& setup) {
      const GateGrad& part = *gemm.gate_grad;
      operands.add_lora(gemm.lora, setup);
      operands.add(gemm.terms[0], setup);
      gate = GlobalMatrix::of_padded(part.gate);
      up = GlobalMatrix::of_padded(part.up);
      dgate = GlobalMatrix::of_padded(gemm.out);
      dup = GlobalMatrix::of_padded(part.dup);
      hidden = GlobalMatrix::of_padded(part.hidden);
      for (int i = 0; i < 2; ++i) column_sums[i] = part.column_sums[i];
      sums_columns = column_sums[0] || column_sums[1];
      activation = part.activation;
      scores.set(gemm);
    }
  };

  __device__ explicit GateUpGradEpilogue(char* staging) : staging_(staging) {}

  __device__ __forceinline__ void begin(const Params& p, const WarpTile& tile) {
    const Box slots(staging_);
    request(p, tile, slots, 0);
    request(p, tile, slots, 1);
    if (kScored) scores_.begin(p.scores, tile);
  }

  __device__ __forceinline__ void finish(const Params& p, const WarpTile& tile,
                                         Accumulator<Config>& acc) {
    const Box slots(staging_);
    float2 totals[kPanels][2] = {};
    Pair pairs[kSteps][16];
#pragma unroll
    for (int i = 0; i < 16 * kSteps; ++i) {
      const float* sums = &acc.values[i / 16 / kPanels][2 * i % (32 * kPanels)];
      if constexpr (kScored)
        pairs[i / 16][i % 16] = {sums[0], sums[1]};
      else
        pairs[i / 16][i % 16] = pack<T>(sums[0], sums[1]);
    }
    // Unrolled, this loop would push the K loop out of the instruction cache.
#pragma unroll 1
    for (unsigned step = 0; step < kSteps; ++step) {
      Pair dhidden[16];
      with_constant<kSteps>(step, [&](auto s) {
#pragma unroll
        for (int i = 0; i < 16; ++i) dhidden[i] = pairs[s][i];
        asm volatile("");  // keeps this a branch, where selects would cost more
      });
      run_step(p, tile, slots, step, dhidden, totals);
    }
    if (sums_columns(p)) store_column_sums(p, tile, totals);
  }

 private:
  static __device__ __forceinline__ float2 widen(float2 pair) { return pair; }
  static __device__ __forceinline__ float2 widen(uint32_t pair) { return unpack<T>(pair); }

  static __device__ __forceinline__ bool sums_columns(const Params& p) {
    return !kScored && p.sums_columns;
  }

  static __device__ __forceinline__ WarpTile part_of(const WarpTile& tile, unsigned step) {
    return tile.moved(step / kPanels, step % kPanels * 64);
  }

  // Gate and up have arrived in two of the slots, where their gradients take their place.
  template <class Act>
  static __device__ __forceinline__ void differentiate(const Box& gate, const Box& up,
                                                       const Pair (&dhidden)[16],
                                                       Fragment<64>& hidden, Scores::Rows& rows,
                                                       Range own_cols) {
    Fragment<16> gates[2], ups[2];
    gate.read(0, gates[0]);
    up.read(0, ups[0]);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j < 3) {
        gate.read(j + 1, gates[(j + 1) % 2]);
        up.read(j + 1, ups[(j + 1) % 2]);
      }
      Fragment<16> dgate, dup;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 g = unpack<T>(gates[j % 2][i]), u = unpack<T>(ups[j % 2][i]);
        const float2 dh = widen(dhidden[4 * j + i]);
        const float score = kScored ? rows.scores[i % 2] : 1;
        const GatedGrad x = gated_grad<T, Act>(dh.x * score, g.x, u.x);
        const GatedGrad y = gated_grad<T, Act>(dh.y * score, g.y, u.y);
        if (kScored && own_cols.has(16 * j + i / 2 * 8))
          rows.sums[i % 2] = fmaf(dh.x, x.hidden, fmaf(dh.y, y.hidden, rows.sums[i % 2]));
        dgate[i] = pack<T>(x.dgate, y.dgate);
        dup[i] = pack<T>(x.dup, y.dup);
        hidden[4 * j + i] = pack<T>(x.hidden * score, y.hidden * score);
      }
      gate.write(j, dgate);
      up.write(j, dup);
    }
  }

  __device__ __forceinline__ void run_step(const Params& p, const WarpTile& tile, const Box& slots,
                                           unsigned step, const Pair (&dhidden)[16],
                                           float2 (&totals)[kPanels][2]) const {
    asm volatile("cp.async.wait_group 1;" ::: "memory");
    __syncwarp();
    const Box gate = slots + step % 2 * 2, up = gate + 1;
    Fragment<64> hidden;
    const WarpTile part = part_of(tile, step);
    Scores::Rows rows = kScored ? scores_.rows_of(step / kPanels) : Scores::Rows{};
    const Range own_cols{tile.first_col - part.col, max(0, p.gate.cols - tile.first_col)};
    Activations::with(p.activation, [&]<class Act>(Act) {
      differentiate<Act>(gate, up, dhidden, hidden, rows, own_cols);
    });
    if (kScored) Scores::store(p.scores, part, tile.first_col / 64 + step % kPanels, rows);
    const Box::Lines lines[] = {gate.lines(), up.lines(), gate.to_lines(hidden)};
    slots.put(p.dgate, part, lines[0]);
    slots.put(p.dup, part, lines[1]);
    slots.put(p.hidden, part, lines[2]);
    request(p, tile, slots, step + 2);
    if (!sums_columns(p)) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float2 sums = sum_columns<T>(slots, lines[i], p.dgate, part);
#pragma unroll
      for (int g = 0; g < kPanels; ++g) {
        if (g == step % kPanels) totals[g][i] = {totals[g][i].x + sums.x, totals[g][i].y + sums.y};
      }
    }
  }

  // Always one group of copies, so that a step can wait for all groups but the last.
  static __device__ __forceinline__ void request(const Params& p, const WarpTile& tile,
                                                 const Box& slots, int step) {
    if (step < kSteps) {
      __syncwarp();
      (slots + step % 2 * 2).request(p.gate, part_of(tile, step));
      (slots + (step % 2 * 2 + 1)).request(p.up, part_of(tile, step));
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // The four warps meet in their slots, which are idle until the next tile begins.
  __device__ __forceinline__ void store_column_sums(const Params& p, const WarpTile& tile,
                                                    const float2 (&totals)[kPanels][2]) {
    __syncwarp();
    float2* own = reinterpret_cast<float2*>(staging_) + lane_index() % 8 * 4 + lane_index() / 8;
#pragma unroll
    for (int i = 0; i < 2 * kPanels; ++i) own[32 * i] = totals[i % kPanels][i / kPanels];
    sync_warpgroup();
    const char* first_warp = staging_ - threadIdx.x / 32 % 4 * kStagingBytes;
    const int row =
        tile.first_row / Config::kWarpgroupRows + (Config::kPingpong ? 0 : threadIdx.x / 128 - 1);
    for (int i = threadIdx.x % 128; i < 2 * Config::kN; i += 128) {
      float sum = 0;
#pragma unroll
      for (int w = 0; w < 4; ++w)
        sum += reinterpret_cast<const float*>(first_warp + w * kStagingBytes)[i];
      const Matrix& sums = p.column_sums[i / Config::kN];
      const int col = tile.col + i % Config::kN;
      if (row < sums.rows && col >= tile.first_col && col < sums.cols)
        *sums.at<float>(row, col) = sum;
    }
    sync_warpgroup();
  }

  char* const staging_;
  Scores scores_;
};

}  // namespace xops::gemm
