// The loop of the two warps that fill a gathered A's part of each stage. TMA cannot follow an
// index, so they copy 16 bytes at a time, in the layout that TMA would give.
#pragma once

#include "common/launch.cuh"
#include "gemm/sm90/operands.cuh"

namespace xops::gemm {

// Copies 64 rows by one block of K. Each thread names the source of its own row, or -1, and copies
// one chunk of each of eight neighbours' rows. Whatever does not exist becomes zeros.
__device__ __forceinline__ void gather_panel(const Gathered& a, int own_row, int source,
                                             int k_block, uint32_t panel) {
  const uint32_t chunk = own_row % 8u, col = k_block * kTileK + 8 * chunk;
  const uint32_t to = panel + (own_row - chunk) * kRowBytes + 16 * chunk;
  const char* from = a.data + 2 * col;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int row = __shfl_sync(~0u, source, i, 8);
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"((to ^ 16 * i) +
                                                                                i * kRowBytes),
                 "l"(from + int64_t{row} * a.pitch), "r"(row >= 0 && col < a.cols ? 16 : 0)
                 : "memory");
  }
}

template <class Config, class Storage>
__device__ __forceinline__ void gather(Storage& storage, const GroupedSchedule& schedule,
                                       const Gathered& a) {
  constexpr int kPanels = Config::kM / 64;
  const int own_row = threadIdx.x % kGatherThreads;
  Cursor<Storage::kStages> cursor{0, 1};
  await_previous_kernel();
  schedule.for_each_tile(blockIdx.x, [&](const GroupedTile& tile) {
    const RowTile& rows = tile.rows;
    int sources[kPanels];
#pragma unroll
    for (int p = 0; p < kPanels; ++p) {
      const int row = rows.first + 64 * p + own_row;
      sources[p] = row < rows.end ? a.sources[row] : -1;
    }
#pragma unroll 1
    for (int k = 0; k < tile.k_end; ++k, cursor.step()) {
      storage.empty[cursor.stage].wait(cursor.phase);
      const uint32_t stage = cute::cast_smem_ptr_to_uint(storage.stages[cursor.stage]);
#pragma unroll
      for (int p = 0; p < kPanels; ++p) {
        if (rows.first + 64 * p < rows.end)
          gather_panel(a, own_row, sources[p], k, stage + p * kPanelBytes);
      }
      cutlass::arch::cpasync_barrier_arrive_noinc(raw(storage.full[cursor.stage]));
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace xops::gemm
