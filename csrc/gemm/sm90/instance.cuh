// Compiles row XOPS_ROW of the table for the element type XOPS_TYPE, with a kernel for each tile.
#pragma once

#if XOPS_ROW <= 1                              // the rows of Kind::kLinear
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // for a width of 160
#endif

#include "gemm/epilogue/gate_up.cuh"
#include "gemm/epilogue/gate_up_grad.cuh"
#include "gemm/epilogue/linear.cuh"
#include "gemm/epilogue/softmax.cuh"
#include "gemm/sm90/kernel.cuh"
#include "gemm/sm90/table.h"

namespace xops::gemm {

static_assert(XOPS_ROWS == kTable.size(), "setup.py has miscounted the rows of the table");

template <size_t Row>
auto choose_activations() {
  constexpr Parts kParts = kTable[Row].required;
  if constexpr (kParts.has(Part::kSilu))
    return Only<Silu>{};
  else if constexpr (kParts.has(Part::kGelu))
    return Only<Gelu>{};
  else if constexpr (kParts.has(Part::kGeluTanh))
    return Only<GeluTanh>{};
  else
    return EitherGelu{};
}

template <size_t Row, class T, class Config>
auto choose_epilogue() {
  constexpr Kind kKind = ungrouped(kTable[Row].kind);
  constexpr Parts kParts = kTable[Row].required;
  using Act = decltype(choose_activations<Row>());
  if constexpr (is_plain(kKind)) {
    return std::type_identity<
        LinearEpilogue<T, Config, kKind == Kind::kDynamic, kParts.has(Part::kResidual)>>{};
  } else if constexpr (kKind == Kind::kGateUp) {
    return std::type_identity<GateUpEpilogue<T, Config, Act>>{};
  } else if constexpr (kKind == Kind::kGateUpGrad) {
    return std::type_identity<GateUpGradEpilogue<T, Config, Act>>{};
  } else {
    static_assert(kKind == Kind::kSoftmax);
    return std::type_identity<
        SoftmaxEpilogue<T, Config, kParts.has(Part::kStatistics), kParts.has(Part::kTilt)>>{};
  }
}

template <size_t Row, class T, class Config>
void launch_tile(std::span<const Gemm> batch, const Plan& plan, const Stream& stream) {
  using Epilogue = typename decltype(choose_epilogue<Row, T, Config>())::type;
  constexpr auto kernel = gemm_kernel<T, Config, Epilogue>;
  constexpr int kSharedBytes = sizeof(SharedStorage<Config, Epilogue::kStagingBytes>);
  reserve_shared_memory<kernel>(kSharedBytes, stream);
  KernelParams<Epilogue> params{plan.schedule};
  Setup setup{params.maps};
  for (size_t p = 0; p < batch.size(); ++p) {
    setup.grid = &plan.schedule.grids[p];
    setup.grouping = batch[p].grouping;
    params.problems[p].set(batch[p], setup);
  }
  launch(kernel, params, {plan.blocks, kThreads, kSharedBytes, plan.schedule.cluster}, stream);
}

template <size_t Row, class T, size_t Index = 0>
void launch_planned_tile(std::span<const Gemm> batch, const Plan& plan, const Stream& stream) {
  if constexpr (Index < tiles(kTable[Row].kind).size()) {
    if (plan.tile != Index) return launch_planned_tile<Row, T, Index + 1>(batch, plan, stream);
    constexpr Tile kTile = tiles(kTable[Row].kind)[Index];
    constexpr bool kGrouped = is_grouped(kTable[Row].kind);
    using Plain = TileConfig<kTile.m, kTile.n, kTile.pingpong, kGrouped>;
    constexpr bool kDrops = kTable[Row].optional.has(Part::kLoraDropout);
    using Masked = TileConfig<kTile.m, kTile.n, kTile.pingpong, kGrouped,
                              kDrops ? kTile.masking : Masking::kNone>;
    (plan.masked ? launch_tile<Row, T, Masked> : launch_tile<Row, T, Plain>)(batch, plan, stream);
  }
}

template <size_t Row, class T>
bool enter_instance() {
  if constexpr (kTable[Row].takes_fp16 || !std::is_same_v<T, fp16>)
    launchers[Row][int(kDTypeOf<T>)] = launch_planned_tile<Row, T>;
  return true;
}

[[maybe_unused]] static const bool entered = enter_instance<XOPS_ROW, XOPS_TYPE>();

}  // namespace xops::gemm
