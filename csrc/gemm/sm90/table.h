// The combinations that the fused GEMM is compiled for. Each row has a kernel for each of its
// kind's tiles and each dtype. setup.py counts the rows, and compiles instance.cuh for each.
#pragma once

#include <array>
#include <span>

#include "common/device.h"
#include "gemm/problem.h"
#include "gemm/sm90/planner.h"

namespace xops::gemm {

struct Combination {
  Kind kind;
  Parts required, optional;
  bool takes_fp16 = true;
};

inline constexpr auto kTable = [] {
  using enum Part;
  return std::to_array<Combination>({
      {Kind::kLinear,
       {},
       {kMoreTerms, kLora, kLoraDropout, kDropout, kOperandSums, kBias, kFloatResult, kAccumulate}},
      {Kind::kLinear, {kResidual}, {kLora, kBias}},
      {Kind::kGateUp, {kGate, kSilu}, {kLora, kBias}},
      {Kind::kGateUp, {kGate, kGelu}, {kLora, kBias}},
      {Kind::kGateUp, {kGate, kGeluTanh}, {kLora, kBias}},
      {Kind::kGateUpGrad, {kGateGrad, kSilu}, {kLora, kLoraDropout}},
      // The GELUs share this rolled epilogue. In the forward's unrolled one, that costs a tenth.
      {Kind::kGateUpGrad, {kGateGrad}, {kGelu, kGeluTanh, kLora, kLoraDropout}},
      {Kind::kDynamic, {kDynamicExtent}, {kBias, kFloatResult, kAccumulate, kAccumulateIn16Bits}},
      {Kind::kSoftmax, {kDynamicExtent, kSoftmax}, {kBias}},
      {Kind::kSoftmax, {kDynamicExtent, kSoftmax, kStatistics}, {kBias}},
      // Tilted exponentials need bf16's range.
      {Kind::kSoftmax, {kDynamicExtent, kSoftmax, kTilt}, {kBias}, false},
      {Kind::kGroupedLinear, {kGroups}, {kLora, kBias, kFloatResult}},
      {Kind::kGroupedGateUp, {kGroups, kGate, kSilu}, {kGather, kLora, kBias}},
      {Kind::kGroupedGateUp, {kGroups, kGate, kGelu}, {kGather, kLora, kBias}},
      {Kind::kGroupedGateUp, {kGroups, kGate, kGeluTanh}, {kGather, kLora, kBias}},
      {Kind::kGroupedGateUpGrad, {kGroups, kGateGrad, kSilu}, {kLora}},
      {Kind::kGroupedGateUpGrad, {kGroups, kGateGrad}, {kGelu, kGeluTanh, kLora}},
  });
}();

// Launches the kernel of the plan's tile. A result that the plan computes in parts has a matrix for
// them in the place of its own: see backend.cpp.
using Launcher = void (*)(std::span<const Gemm> batch, const Plan& plan, const Stream& stream);

// Each instance enters itself when the extension is loaded.
inline Launcher launchers[kTable.size()][kDTypeCount];

}  // namespace xops::gemm
