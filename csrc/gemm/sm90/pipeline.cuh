// The ring of operand stages in shared memory, and the barriers that hand them from the producer
// to the consumers and back.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_desc.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "gemm/sm90/dynamic_schedule.h"
#include "gemm/sm90/tiles.h"

namespace xops::gemm {

using CacheHint = cute::TMA::CacheHintSm90;
using Barrier = cutlass::arch::ClusterBarrier;
using LoadBarrier = cutlass::arch::ClusterTransactionBarrier;

inline constexpr int kConsumerWarps = 8;
inline constexpr int kGatherThreads = 64;
inline constexpr int kRowBytes = 2 * kTileK;        // one row of a stage, in either orientation
inline constexpr int kPanelBytes = 64 * kRowBytes;  // 64 rows of A or B, for all kTileK

// A Tile as a type.
template <int M, int N, bool Pingpong, bool Grouped, Masking Masks = Masking::kNone>
struct TileConfig {
  static constexpr Tile kTile = {M, N, Pingpong};
  static constexpr int kM = M, kN = N;
  static constexpr bool kPingpong = Pingpong, kGrouped = Grouped;
  static constexpr Masking kMasking = Masks;
  static constexpr int kWarpgroupRows = Pingpong ? M : M / 2;
  static constexpr int kBlocksM = kWarpgroupRows / 64;  // one WGMMA covers 64 rows
  static constexpr int kStageBytes = (M + N) * kRowBytes;
};

// A position in the ring. The phase flips with each lap.
template <int Stages>
struct Cursor {
  int stage = 0;
  uint32_t phase = 0;

  __device__ __forceinline__ void step() {
    if (++stage < Stages) return;
    stage = 0;
    phase ^= 1;
  }

  __device__ __forceinline__ void skip(unsigned count) {
    count += stage;
    phase ^= count / Stages % 2;
    stage = count % Stages;
  }
};

template <class Config, int StagingBytes>
struct SharedStorage {
  // A block may have 227 KiB; 3 KiB of it are kept for the small members below.
  static constexpr int kFit = (224 * 1024 - kConsumerWarps * StagingBytes) / Config::kStageBytes;
  static constexpr int kStages = kFit < 12 ? kFit : 12;

  // The swizzle repeats every 1024 bytes, and both of these keep that alignment.
  char stages[kStages][Config::kStageBytes];   // A, then B
  char staging[kConsumerWarps][StagingBytes];  // each warp's own, for its epilogue
  uint32_t ones[64];                           // an 8 x 16 B operand, for the operand sum

  LoadBarrier full[kStages];  // the stage's bytes have landed
  Barrier empty[kStages];     // each warp of the cluster that reads the stage is done with it
  Barrier order[2];           // ping-pong: this warpgroup may start its products

  DynamicSchedule schedule;

  __device__ void init_barriers(int cluster, bool gathers) {
    for (int s = 0; s < kStages; ++s) {
      full[s].init(1 + (gathers ? kGatherThreads : 1));
      empty[s].init(cluster * (Config::kPingpong ? 4 : 8));
    }
    for (Barrier& barrier : order) barrier.init(4);
    cutlass::arch::fence_barrier_init();
  }
};

__device__ __forceinline__ uint64_t* raw(LoadBarrier& barrier) {
  return reinterpret_cast<uint64_t*>(&barrier);
}

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

__device__ __forceinline__ void sync_warpgroup() {
  cutlass::arch::NamedBarrier::sync(128, threadIdx.x / 128);
}

}  // namespace xops::gemm
