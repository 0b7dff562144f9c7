// The tile shapes that are compiled for each epilogue.
#pragma once

#include <span>

namespace xops::gemm {

inline constexpr int kTileK = 64;  // 128 bytes, the span of the shared-memory swizzle

enum class Kind { kLinear, kGateUp, kGateUpGrad };
inline constexpr int kKindCount = 3;

// One block's accumulator. Its two consumer warpgroups either take half of the rows each
// (cooperative), or take whole tiles in turn, so that one's epilogue runs beside the other's
// products (ping-pong).
struct Tile {
  int m;
  int n;  // for kGateUp, n / 2 gate columns and n / 2 up columns
  bool pingpong;

  constexpr int warpgroup_rows() const { return pingpong ? m : m / 2; }
};

inline constexpr Tile kLinearTiles[] = {
    {128, 256, false}, {128, 192, true}, {128, 160, true}, {128, 128, true},
    {128, 128, false}, {64, 128, true},  {128, 64, false}, {64, 64, true},
};
inline constexpr Tile kGateUpTiles[] = {
    {128, 256, false}, {128, 192, true}, {128, 128, true},
    {128, 128, false}, {64, 128, true},  {64, 64, true},
};
inline constexpr Tile kGateUpGradTiles[] = {
    {128, 192, true}, {128, 128, true}, {128, 128, false}, {64, 128, true}, {128, 64, false},
};

constexpr std::span<const Tile> tiles(Kind kind) {
  if (kind == Kind::kLinear) return kLinearTiles;
  if (kind == Kind::kGateUp) return kGateUpTiles;
  return kGateUpGradTiles;
}

}  // namespace xops::gemm
