// Compiles the kernel for every tile of an epilogue, and launches the one that a plan names.
#pragma once

#include <utility>

#include "gemm/epilogues/gate_up.cuh"
#include "gemm/epilogues/gate_up_grad.cuh"
#include "gemm/epilogues/linear.cuh"
#include "gemm/epilogues/softmax.cuh"
#include "gemm/kernel.cuh"

namespace xops::gemm {

template <class T, class Config, class Epilogue, class Args>
void launch_tile(std::span<const Args> problems, const Plan& plan, const Stream& stream) {
  constexpr auto kernel = gemm_kernel<T, Config, Epilogue>;
  constexpr int kSharedBytes = sizeof(SharedStorage<Config, Epilogue::kStagingBytes>);
  reserve_shared_memory<kernel>(kSharedBytes, stream);
  KernelParams<Epilogue> params{plan.schedule};
  Setup setup{params.maps};
  for (size_t p = 0; p < problems.size(); ++p) {
    setup.grid = &plan.schedule.grids[p];
    params.problems[p].set(problems[p], setup);
  }
  launch(kernel, params, {plan.blocks, kThreads, kSharedBytes, plan.schedule.cluster}, stream);
}

template <class T, class Act, class Args, size_t Index = 0>
void launch_planned_tile(std::span<const Args> problems, const Plan& plan, const Stream& stream) {
  if constexpr (Index < tiles(Args::kKind).size()) {
    constexpr Tile kTile = tiles(Args::kKind)[Index];
    using Config = TileConfig<kTile.m, kTile.n, kTile.pingpong>;
    if (plan.tile != Index)
      return launch_planned_tile<T, Act, Args, Index + 1>(problems, plan, stream);
    using Masked = TileConfig<kTile.m, kTile.n, kTile.pingpong, kTile.masking>;
    if (plan.masked)
      launch_tile<T, Masked, Epilogue<Args, T, Act, Masked>>(problems, plan, stream);
    else
      launch_tile<T, Config, Epilogue<Args, T, Act, Config>>(problems, plan, stream);
  }
}

template <class T, class Act, class Args>
void launch_instance(std::span<const Args> problems, const Plan& plan, const Stream& stream) {
  launch_planned_tile<T, Act>(problems, plan, stream);
}

#define XOPS_GEMM_INSTANCE(Args, T, Act) \
  template void launch_instance<T, Act, Args>(std::span<const Args>, const Plan&, const Stream&)

}  // namespace xops::gemm
