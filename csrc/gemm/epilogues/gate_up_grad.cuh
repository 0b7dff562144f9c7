// The gated backward. The accumulator is the gradient of the hidden values; gate and up come in by
// TMA, one step ahead of their use, and their gradients and the hidden values go out.
#pragma once

#include "common/activation.cuh"
#include "gemm/epilogues/staging.cuh"
#include "gemm/mainloop.cuh"
#include "gemm/operands.cuh"

namespace xops::gemm {

// Sums the columns of a warp's 16 x 64 values, given each thread's sums over its two rows. Each
// exchange halves what a lane is responsible for; lane l ends with columns 2l and 2l + 1.
template <int Half = 8>
__device__ __forceinline__ float2 sum_over_lanes(float (&sums)[16]) {
  const bool upper = lane_index() & 2 * Half;
#pragma unroll
  for (int i = 0; i < Half; ++i) {
    const float low = sums[i], high = sums[i + Half];
    sums[i] = (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, 2 * Half);
  }
  if constexpr (Half == 2)
    return {sums[0], sums[1]};
  else
    return sum_over_lanes<Half / 2>(sums);
}

template <class T, class Act, class Config>
class Epilogue<GateUpGradArgs, T, Act, Config> {
  using Out = Outbox<128, 2>;
  using Box = Out::Box;
  static constexpr int kGroups = Config::kN / 64;
  static constexpr int kSteps = kGroups * Config::kBlocksM;  // of 16 x 64 each

 public:
  static constexpr int kProblems = 1;
  static constexpr int kStagingBytes = 2 * Box::kBytes + Out::kBytes;
  static constexpr bool kCanSumA = false;

  struct Params {
    Operands<Config, 1, 1> operands;
    CUtensorMap gate, up, dgate, dup, hidden;
    Matrix column_sums[2];
    bool stores_hidden;

    void set(const GateUpGradArgs& args, const Grid&) {
      operands.set_term(0, args.dy, {args.w3.t()});
      gate = Box::describe(args.gate);
      up = Box::describe(args.up);
      dgate = Box::describe(args.dgate);
      dup = Box::describe(args.dup);
      stores_hidden = bool(args.hidden);
      if (stores_hidden) hidden = Box::describe(args.hidden);
      for (int i = 0; i < 2; ++i) column_sums[i] = args.column_sums[i];
    }
  };

  __device__ explicit Epilogue(const WarpContext& context)
      : context_(context), out_(context.staging + 2 * Box::kBytes) {}

  __device__ __forceinline__ void begin(const Params& p, const WarpTile& tile) {
    request(p, tile, 0);
  }

  __device__ __forceinline__ void finish(const Params& p, const WarpTile& tile,
                                         Accumulator<Config>& acc) {
    const bool summing = p.column_sums[0] || p.column_sums[1];
    float2 totals[2][kGroups] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Fragment<64> gate, up, hidden;
      context_.staged.wait(phase_);
      phase_ ^= 1;
      inbox(0).read(gate);
      inbox(1).read(up);
      if (step + 1 < kSteps) request(p, tile, step + 1);

      // The gradients replace gate and up in their registers.
      const float* dhidden = &acc.values[step / kGroups][step % kGroups * 32];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float2 g = unpack<T>(gate[i]), u = unpack<T>(up[i]);
        const GatedGrad x = gated_grad<T, Act>(dhidden[2 * i], g.x, u.x);
        const GatedGrad y = gated_grad<T, Act>(dhidden[2 * i + 1], g.y, u.y);
        gate[i] = pack<T>(x.dgate, y.dgate);
        up[i] = pack<T>(x.dup, y.dup);
        hidden[i] = pack<T>(x.hidden, y.hidden);
      }
      const int row = row_of(tile, step), col = col_of(tile, step);
      if (p.stores_hidden) out_.store(p.hidden, row, col, hidden);
      out_.store(p.dgate, row, col, gate);
      if (summing) add_columns(gate, totals[0][step % kGroups]);
      out_.store(p.dup, row, col, up);
      if (summing) add_columns(up, totals[1][step % kGroups]);
    }
    if (summing) store_column_sums(p, tile, totals);
  }

 private:
  static __device__ int row_of(const WarpTile& tile, int step) {
    return tile.row + step / kGroups * 64;
  }
  static __device__ int col_of(const WarpTile& tile, int step) {
    return tile.col + step % kGroups * 64;
  }

  __device__ __forceinline__ Box inbox(int i) const { return {context_.staging + i * Box::kBytes}; }

  __device__ __forceinline__ void request(const Params& p, const WarpTile& tile, int step) {
    cute::tma_store_fence();  // every lane's reads of the inbox come before TMA's writes
    __syncwarp();
    if (!cute::elect_one_sync()) return;
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST);
    const int row = row_of(tile, step), col = col_of(tile, step);
    context_.staged.arrive_and_expect_tx(2 * Box::kBytes);
    cute::SM90_TMA_LOAD_2D::copy(&p.gate, raw(context_.staged), kHint, inbox(0).data, col, row);
    cute::SM90_TMA_LOAD_2D::copy(&p.up, raw(context_.staged), kHint, inbox(1).data, col, row);
  }

  static __device__ __forceinline__ void add_columns(const Fragment<64>& values, float2& total) {
    float sums[16];
#pragma unroll
    for (int g = 0; g < 8; ++g) {
      const float2 top = unpack<T>(values[2 * g]), bottom = unpack<T>(values[2 * g + 1]);
      sums[2 * g] = top.x + bottom.x;
      sums[2 * g + 1] = top.y + bottom.y;
    }
    const float2 sum = sum_over_lanes(sums);
    total = {total.x + sum.x, total.y + sum.y};
  }

  // The four warps meet in their inboxes, which are idle until the next tile begins.
  __device__ __forceinline__ void store_column_sums(const Params& p, const WarpTile& tile,
                                                    const float2 (&totals)[2][kGroups]) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      reinterpret_cast<float2*>(context_.staging)[32 * i + lane_index()] =
          totals[i / kGroups][i % kGroups];
    }
    sync_warpgroup();
    const char* first_warp = context_.staging - context_.warp % 4 * kStagingBytes;
    const int row = tile.row / Config::kWarpgroupRows;
    for (int i = threadIdx.x % 128; i < 2 * Config::kN; i += 128) {
      float sum = 0;
#pragma unroll
      for (int w = 0; w < 4; ++w)
        sum += reinterpret_cast<const float*>(first_warp + w * kStagingBytes)[i];
      const Matrix& sums = p.column_sums[i / Config::kN];
      const int col = tile.col + i % Config::kN;
      if (row < sums.rows && col < sums.cols) *sums.at<float>(row, col) = sum;
    }
    sync_warpgroup();
  }

  __device__ __forceinline__ void sync_warpgroup() const {
    cutlass::arch::NamedBarrier::sync(128, context_.warp / 4);
  }

  const WarpContext context_;
  Out out_;
  uint32_t phase_ = 0;
};

}  // namespace xops::gemm
