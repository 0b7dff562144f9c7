// The tile shapes that are compiled for each epilogue.
#pragma once

#include <span>

namespace xops::gemm {

inline constexpr int kTileK = 64;  // 128 bytes, the span of the shared-memory swizzle

enum class Kind {
  kLinear,
  kGateUp,
  kGateUpGrad,
  kDynamic,
  kSoftmax,
  kGroupedLinear,
  kGroupedGateUp,
  kGroupedGateUpGrad
};
inline constexpr int kKindCount = 8;

constexpr bool is_grouped(Kind kind) { return kind >= Kind::kGroupedLinear; }

// The kind that has the same epilogue, and no groups.
constexpr Kind ungrouped(Kind kind) {
  return is_grouped(kind) ? Kind(int(kind) - int(Kind::kGroupedLinear)) : kind;
}

// Whether the epilogue only stores the product, so that K can be split.
constexpr bool is_plain(Kind kind) { return kind == Kind::kLinear || kind == Kind::kDynamic; }

// Where dropout applies: to the elements of A, or to the product of a low-rank term.
enum class Masking { kNone, kOperand, kTerm };

// One block's accumulator. Its two consumer warpgroups either take half of the rows each
// (cooperative), or take whole tiles in turn, so that one's epilogue runs beside the other's
// products (ping-pong).
struct Tile {
  int m;
  int n;  // for kGateUp, n / 2 gate columns and n / 2 up columns
  bool pingpong;
  Masking masking = Masking::kNone;  // that a second kernel of this tile can do

  constexpr int warpgroup_rows() const { return pingpong ? m : m / 2; }

  // An SM takes 2 us to write a large tile. Cooperating warpgroups have nobody to hide that behind,
  // so they keep a plain product in 16 bits and write it during the next tile's products.
  constexpr bool defers() const { return !pingpong && m * n > 128 * 128; }
};

inline constexpr Tile kLinearTiles[] = {
    {128, 256, false, Masking::kTerm},   {128, 192, true, Masking::kTerm},     {128, 160, true},
    {128, 128, true, Masking::kTerm},    {128, 128, false, Masking::kOperand}, {64, 128, true},
    {128, 64, false, Masking::kOperand}, {64, 64, true, Masking::kTerm},
};
inline constexpr Tile kGateUpTiles[] = {
    {128, 256, false}, {128, 192, true}, {128, 128, true},
    {128, 128, false}, {64, 128, true},  {64, 64, true},
};
inline constexpr Tile kGateUpGradTiles[] = {
    {128, 192, true, Masking::kTerm},
    {128, 128, true, Masking::kTerm},
    {128, 128, false},
    {64, 128, true},
    {128, 64, false},
};
inline constexpr Tile kDynamicTiles[] = {
    {128, 256, false},
    {256, 128, false},
    {128, 192, true},
    {128, 128, true},
};
inline constexpr Tile kSoftmaxTiles[] = {{128, 192, true}, {128, 128, true}};
inline constexpr Tile kGroupedLinearTiles[] = {
    {128, 256, false}, {128, 192, true}, {128, 128, true}, {64, 128, true}, {128, 64, false},
};
inline constexpr Tile kGroupedGateUpTiles[] = {
    {128, 256, false}, {128, 192, true}, {128, 128, true}, {64, 128, true}};
inline constexpr Tile kGroupedGateUpGradTiles[] = {{128, 128, true}, {64, 128, true}};

constexpr std::span<const Tile> tiles(Kind kind) {
  const std::span<const Tile> all[kKindCount] = {
      kLinearTiles,  kGateUpTiles,        kGateUpGradTiles,    kDynamicTiles,
      kSoftmaxTiles, kGroupedLinearTiles, kGroupedGateUpTiles, kGroupedGateUpGradTiles};
  return all[static_cast<int>(kind)];
}

}  // namespace xops::gemm
