// The one Hopper GEMM: persistent and warp-specialised. Two threads of the first warpgroup feed
// the stages by TMA, and its last two warps copy a gathered A. The other two warpgroups
// multiply the stages and run the epilogue.
//
// An epilogue provides
//   Params, kProblems           what the device reads of a Gemm, and how many one launch takes
//   Params::operands            where the operand tiles come from
//   kStagingBytes               shared memory for each consumer warp
//   kCanSumA, summed_blocks()   over which blocks of K a tile also sums the rows of A
//   begin(), finish()           each warp's work before and after the products of a tile
//   kDefers, resume()           a step of what finish() left for later, or false if there is none
//   kDynamic, Params::shrinkage the size that only the device knows, if there is one
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "common/launch.cuh"
#include "gemm/epilogue/staging.cuh"
#include "gemm/sm90/gather.cuh"
#include "gemm/sm90/mainloop.cuh"
#include "gemm/sm90/producer.cuh"

namespace xops::gemm {

inline constexpr int kThreads = 128 + 32 * kConsumerWarps;

template <class Epilogue>
struct KernelParams {
  using Problem = typename Epilogue::Params;
  static constexpr int kProblems = Epilogue::kProblems;

  Schedule schedule;
  Problem problems[kProblems];
  // As many as one problem with all its terms needs, and the others with one each.
  CUtensorMap maps[decltype(Problem::operands)::kMaps + 2 * (kProblems - 1)];

  __device__ __forceinline__ const Problem& problem(const TileIndex& tile) const {
    return problems[kProblems > 1 ? tile.problem : 0];
  }
};

// nvcc can lay out a struct otherwise for the device than for the host, which static_assert does
// not see. Where the two agree, the optimiser drops this text, and else ptxas refuses it.
template <class Params>
__device__ __forceinline__ void require_hosts_layout(const Params& params) {
#ifdef XOPS_CHECK_LAYOUT
#pragma nv_diag_suppress 1427  // offsetof in a class whose bases have members
  const auto* start = reinterpret_cast<const char*>(&params);
  if (reinterpret_cast<const char*>(params.maps) - start != offsetof(Params, maps))
    asm volatile("the_parameters_have_another_layout_on_the_host;");
#endif
}

// For a value that all lanes have. After a shuffle, the compiler keeps it in a uniform register.
template <class Value>
__device__ __forceinline__ Value uniform(Value value) {
  return __shfl_sync(~0u, value, 0);
}

template <class T, class Config, class Storage, class AnySchedule, class Epilogue>
__device__ __forceinline__ void consume(Storage& storage, const AnySchedule& schedule,
                                        const KernelParams<Epilogue>& params, int warp) {
  const int warpgroup = warp / 4;
  const int warp_row = (Config::kPingpong ? 0 : warpgroup * Config::kWarpgroupRows) + warp % 4 * 16;
  Mainloop<T, Config, Storage, Epilogue::kCanSumA> mainloop(storage, warpgroup,
                                                            params.schedule.cluster);
  Epilogue epilogue(storage.staging[warp]);
  const auto resume = [&] {
    if constexpr (Epilogue::kDefers) return epilogue.resume();
    return false;
  };
  int owner = 1;
  schedule.for_each_tile(blockIdx.x, [&](const auto& tile) {
    const int k_blocks = tile.k_end - tile.k_begin;
    owner ^= 1;
    if (Config::kPingpong && owner != warpgroup) return mainloop.skip(k_blocks);

    const auto& problem = params.problem(tile);
    const auto& operands = problem.operands;
    WarpTile place{operands.template origin<false>(tile).row + warp_row, operands.b.origin(tile.n),
                   tile.m * Config::kM, tile.n * operands.kCols, tile.split};
    bool is_short = false;
    if constexpr (Config::kGrouped) {
      if (tile.divides_m) {
        place.group = tile.rows.group;
        place.first_row = tile.rows.first;
        place.end_row = tile.rows.end;
        is_short = tile.rows.end - tile.rows.first <= 64;
      }
      // In ordinary registers, these would not fit beside the largest accumulator.
      for (int* field : {&place.row, &place.col, &place.first_row, &place.first_col, &place.split,
                         &place.end_row})
        *field = uniform(*field);
    }
    Accumulator<Config> acc;
    epilogue.begin(problem, place);
    Range summed;
    if constexpr (Epilogue::kCanSumA) summed = epilogue.summed_blocks(problem, tile.n, k_blocks);
    Masker<Config> masker(operands, tile, place.row, place.col, storage.staging[warp]);
    mainloop.run(acc, k_blocks, is_short, summed, operands.a.transposed, operands.b.transposed,
                 masker, resume);
    while (resume()) {
    }
    epilogue.finish(problem, place, acc);
  });
  while (resume()) {
  }
}

template <class T, class Config, class Epilogue>
__global__ void __launch_bounds__(kThreads, 1)
    gemm_kernel(const __grid_constant__ KernelParams<Epilogue> params) {
  using Storage = SharedStorage<Config, Epilogue::kStagingBytes>;
  require_hosts_layout(params);
  extern __shared__ __align__(1024) char shared_memory[];
  // The compiler would take the warp's index for divergent, and derive the address anew in each lap
  // of each loop.
  const uint32_t address = uniform(cute::cast_smem_ptr_to_uint(shared_memory));
  auto& storage = *static_cast<Storage*>(__cvta_shared_to_generic(address));
  const int warp = uniform(threadIdx.x / 32);
  const bool gathers = params.problems[0].operands.gathers();

  if (warp == 0 && cute::elect_one_sync()) storage.init_barriers(params.schedule.cluster, gathers);
  if (Epilogue::kCanSumA && warp / 2 == 1) {
    storage.ones[threadIdx.x % 64] = pack<T>(1.0f, 1.0f);
    cute::tma_store_fence();
  }
  constexpr bool kRedraws = Epilogue::kDynamic || Config::kGrouped;
  if constexpr (kRedraws) {
    if (warp == 1 && cute::elect_one_sync()) {
      static_cast<Schedule&>(storage.schedule) = params.schedule;
      await_previous_kernel();
      if constexpr (Config::kGrouped)
        params.problems[0].operands.groups.shrink(storage.schedule);
      else
        storage.schedule.shrink(params.problems[0].shrinkage, Config::kM);
    }
  }
  const auto& schedule = [&]() -> decltype(auto) {
    if constexpr (Config::kGrouped)
      return GroupedSchedule{storage.schedule, params.problems[0].operands.groups};
    else if constexpr (Epilogue::kDynamic)
      return (storage.schedule);
    else
      return (params.schedule);
  }();
  if (params.schedule.cluster == 1)
    __syncthreads();
  else
    cute::cluster_sync();

  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if constexpr (decltype(params.problems[0].operands)::kCanGather) {
      if (gathers && warp >= 2)
        return gather<Config>(storage, schedule, params.problems[0].operands.gathered);
    }
    if (warp == 0 && !gathers && cute::elect_one_sync())
      produce<false, Config>(storage, schedule, params);
    if (warp == 1 && cute::elect_one_sync()) produce<true, Config>(storage, schedule, params);
    if (!kRedraws && warp == 2 && cute::elect_one_sync()) prefetch_first_tile(params);
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    await_previous_kernel();
    consume<T, Config>(storage, schedule, params, warp - 4);
  }
}

}  // namespace xops::gemm
