// A producer thread's loop: it fills one operand's part of each stage, tile after tile.
#pragma once

#include "common/launch.cuh"
#include "gemm/sm90/operands.cuh"

namespace xops::gemm {

template <bool IsB, class Operands>
__device__ __forceinline__ const auto& pick(const Operands& operands) {
  if constexpr (IsB)
    return operands.b;
  else
    return operands.a;
}

// B is mostly a weight, which can set out for L2 while the kernel before is still draining. L2 is
// coherent, so this does no harm even if that kernel is writing it.
template <class Params>
__device__ __forceinline__ void prefetch_first_tile(const Params& params) {
  const Schedule& schedule = params.schedule;
  constexpr int kBlocks = 3;
  schedule.for_each_tile<true>(blockIdx.x, [&](const TileIndex& tile) {
    if (schedule.grids[tile.problem].units_m > 2) return;  // other blocks want the same rows
    const auto& b = params.problem(tile).operands.b;
    b.walk(params.maps, {b.origin(tile.n)}, tile.k_begin, min(tile.k_end, tile.k_begin + kBlocks),
           [&](int k_blocks, auto&& boxes) {
#pragma unroll 1
             for (int k = 0; k < k_blocks; ++k) {
               boxes(k, [](bool, const CUtensorMap* map, int, int inner, int outer) {
                 cute::SM90_TMA_LOAD_2D::PREFETCH::copy(map, inner, outer);
               });
             }
           });
  });
}

// Whether no other row of tiles reads this tile's B.
__device__ __forceinline__ bool reads_b_alone(const Schedule& schedule, const TileIndex& tile) {
  return schedule.grids[tile.problem].units_m == 1;
}

__device__ __forceinline__ bool reads_b_alone(const GroupedSchedule&, const GroupedTile& tile) {
  return tile.rows.is_whole_group;
}

template <bool IsB, class Config, class Storage, class AnySchedule, class Params>
__device__ __forceinline__ void produce(Storage& storage, const AnySchedule& schedule,
                                        const Params& params) {
  constexpr int kOffset = IsB ? Config::kM * kRowBytes : 0;

  Cursor<Storage::kStages> cursor{0, 1};  // phase 1: the first lap finds every stage empty
  bool first = true;

  schedule.for_each_tile(blockIdx.x, [&](const auto& tile) {
    const auto& operands = params.problem(tile).operands;
    const auto& operand = pick<IsB>(operands);
    const int bytes = operand.bytes;
    // A weight that only one row of tiles reads should not push anything else out of L2.
    const bool once = IsB && reads_b_alone(schedule, tile);
    const auto hint =
        static_cast<uint64_t>(once ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL);
    if (first) {
      first = false;
      operand.prefetch_maps(params.maps);
      await_previous_kernel();
    }
    const Origin origin = operands.template origin<IsB>(tile);
    operand.walk(params.maps, origin, tile.k_begin, tile.k_end, [&](int k_blocks, auto&& boxes) {
#pragma unroll 1
      for (int k = 0; k < k_blocks; ++k, cursor.step()) {
        LoadBarrier& full = storage.full[cursor.stage];
        char* stage = storage.stages[cursor.stage] + kOffset;
        storage.empty[cursor.stage].wait(cursor.phase);
        full.arrive_and_expect_tx(bytes);
        boxes(k, [&](bool multicast, const CUtensorMap* map, int offset, int inner, int outer) {
          using namespace cute;
          char* to = stage + offset;
          if (Config::kGrouped && multicast)
            SM90_TMA_LOAD_MULTICAST_3D::copy(map, raw(full), 0b11, hint, to, inner, outer,
                                             origin.slice);
          else if (Config::kGrouped)
            SM90_TMA_LOAD_3D::copy(map, raw(full), hint, to, inner, outer, origin.slice);
          else if (multicast)
            SM90_TMA_LOAD_MULTICAST_2D::copy(map, raw(full), 0b11, hint, to, inner, outer);
          else
            SM90_TMA_LOAD_2D::copy(map, raw(full), hint, to, inner, outer);
        });
      }
    });
  });

  // The other block arrives on this one's barriers, which must outlive its last arrival.
  // Of the two producers, only that of B runs in every grouped product.
  const int laps = IsB == Config::kGrouped && params.schedule.cluster > 1 ? Storage::kStages : 0;
  for (int s = 0; s < laps; ++s, cursor.step()) {
    storage.empty[cursor.stage].wait(cursor.phase);
  }
}

}  // namespace xops::gemm
