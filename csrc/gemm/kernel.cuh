// The one Hopper GEMM: persistent and warp-specialised. One thread of the first warpgroup feeds
// the stages by TMA; the other two warpgroups multiply them and run the epilogue.
//
// An Epilogue<Args, T, Act, Config> provides
//   Params, kProblems           what the device reads of the Args, and how many one launch takes
//   Params::operands            where the operand tiles come from
//   kStagingBytes               shared memory for each consumer warp
//   kCanSumA, sums_a()          whether a tile also sums the rows of A
//   begin(), finish()           each warp's work before and after the products of a tile
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "common/launch.cuh"
#include "gemm/epilogues/staging.cuh"
#include "gemm/mainloop.cuh"
#include "gemm/operands.cuh"

namespace xops::gemm {

inline constexpr int kThreads = 128 + 32 * kConsumerWarps;

template <class Epilogue>
struct KernelParams {
  Schedule schedule;
  typename Epilogue::Params problems[Epilogue::kProblems];
};

template <class Storage, class Epilogue>
__device__ __forceinline__ void produce(Storage& storage, const KernelParams<Epilogue>& params) {
  Cursor<Storage::kStages> cursor{0, 1};  // phase 1: the first lap finds every stage empty
  params.schedule.for_each_tile(blockIdx.x, [&](const TileIndex& tile) {
    const auto& operands = params.problems[Epilogue::kProblems > 1 ? tile.problem : 0].operands;
    const Shared shared = params.schedule.grids[tile.problem].shared;
#pragma unroll 1
    for (int k = tile.k_begin; k < tile.k_end; ++k, cursor.step()) {
      storage.empty[cursor.stage].wait(cursor.phase);
      operands.load(storage.stages[cursor.stage], storage.full[cursor.stage], tile, k, shared);
    }
  });
  // The other block arrives on this one's barriers, which must outlive its last arrival.
  if (params.schedule.cluster == 1) return;
  for (int s = 0; s < Storage::kStages; ++s, cursor.step()) {
    storage.empty[cursor.stage].wait(cursor.phase);
  }
}

template <class T, class Config, class Storage, class Epilogue>
__device__ __forceinline__ void consume(Storage& storage, const KernelParams<Epilogue>& params,
                                        int warp) {
  const int warpgroup = warp / 4;
  const int first_row =
      (Config::kPingpong ? 0 : warpgroup * Config::kWarpgroupRows) + warp % 4 * 16;
  Mainloop<T, Config, Storage> mainloop(storage, warpgroup, params.schedule.cluster);
  Epilogue epilogue(WarpContext{warp, storage.staging[warp], storage.staged[warp]});
  int owner = 1;
  params.schedule.for_each_tile(blockIdx.x, [&](const TileIndex& tile) {
    const int k_blocks = tile.k_end - tile.k_begin;
    owner ^= 1;
    if (Config::kPingpong && owner != warpgroup) return mainloop.skip(k_blocks);

    const auto& problem = params.problems[Epilogue::kProblems > 1 ? tile.problem : 0];
    const auto& operands = problem.operands;
    const WarpTile place{tile.m * Config::kM + first_row, tile.n * operands.kCols, tile.split};
    Accumulator<Config> acc;
    epilogue.begin(problem, place);
    if constexpr (Epilogue::kCanSumA) {
      if (epilogue.sums_a(problem, place)) {
        mainloop.template run<true>(acc, k_blocks, operands.transposed_a, operands.transposed_b);
        epilogue.store_a_sums(problem, place, acc);
      } else {
        mainloop.template run<false>(acc, k_blocks, operands.transposed_a, operands.transposed_b);
      }
    } else {
      mainloop.template run<false>(acc, k_blocks, operands.transposed_a, operands.transposed_b);
    }
    epilogue.finish(problem, place, acc);
  });
  cute::tma_store_wait<0>();  // the stores read shared memory, which ends with the block
}

template <class T, class Config, class Epilogue>
__global__ void __launch_bounds__(kThreads, 1)
    gemm_kernel(const __grid_constant__ KernelParams<Epilogue> params) {
  using Storage = SharedStorage<Config, Epilogue::kStagingBytes>;
  extern __shared__ __align__(1024) char shared_memory[];
  auto& storage = *reinterpret_cast<Storage*>(shared_memory);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that it is uniform

  if (warp == 0 && cute::elect_one_sync()) storage.init_barriers(params.schedule.cluster);
  if (warp == 1 && lane_index() < params.schedule.problem_count) {
    params.problems[lane_index()].operands.prefetch_descriptors();
  }
  if (Epilogue::kCanSumA && warp / 2 == 1) {
    storage.ones[threadIdx.x % 64] = pack<T>(1.0f, 1.0f);
    cute::tma_store_fence();
  }
  if (params.schedule.cluster == 1)
    __syncthreads();
  else
    cute::cluster_sync();

  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == 0 && cute::elect_one_sync()) {
      await_previous_kernel();
      produce(storage, params);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    await_previous_kernel();
    consume<T, Config>(storage, params, warp - 4);
  }
}

}  // namespace xops::gemm
