// Where operand tiles come from: their descriptors on the host, their TMA loads on the device.
//
// An operand that is contiguous along K is loaded as two halves of the tile's rows. A transposed
// one is loaded as panels of 64 x 64. Either way each piece is one TMA box, and the two blocks of a
// cluster each load every other piece of their common operand for both.
#pragma once

#include "gemm/gemm.h"
#include "gemm/pipeline.cuh"
#include "gemm/tensor_map.h"

namespace xops::gemm {

// The sum of up to `Terms` products, walked as one K loop. With two `Weights`, each B tile is half
// from one matrix and half from another, so that both results of a column land in one thread.
template <class Config, int Terms, int Weights>
struct Operands {
  static constexpr int kCols = Config::kN / Weights;  // a tile's columns in each weight

  CUtensorMap a[Terms];
  CUtensorMap b[Terms][Weights];
  int second_term;  // the K block at which it begins
  bool transposed_a, transposed_b;

  void set_term(int term, const Matrix& a_matrix, const Matrix (&weights)[Weights]) {
    if (term == 0) {
      transposed_a = !row_major(a_matrix);
      transposed_b = !row_major(weights[0]);
      second_term = ceil_div(a_matrix.cols, kTileK);
    }
    a[term] = describe(a_matrix, transposed_a, Config::kM);
    for (int w = 0; w < Weights; ++w) b[term][w] = describe(weights[w], transposed_b, Config::kN);
  }

  __device__ __forceinline__ void prefetch_descriptors() const {
    cute::prefetch_tma_descriptor(&a[0]);
    for (const CUtensorMap& map : b[0]) cute::prefetch_tma_descriptor(&map);
  }

  __device__ __forceinline__ void load(char* stage, LoadBarrier& full, const TileIndex& tile,
                                       int k_block, Shared shared) const {
    const int term = Terms > 1 && k_block >= second_term;
    const int k = (k_block - term * second_term) * kTileK;
    full.arrive_and_expect_tx(Config::kStageBytes);
    load_operand<Config::kM, 1>(&a[term], transposed_a, shared == Shared::kA, stage, full,
                                tile.m * Config::kM, k);
    load_operand<Config::kN, Weights>(b[term], transposed_b, shared == Shared::kB,
                                      stage + Config::kM * kRowBytes, full, tile.n * kCols, k);
  }

 private:
  static CUtensorMap describe(const Matrix& operand, bool transposed, int tile_rows) {
    return transposed ? make_tensor_map(operand.t(), kTileK, 64)
                      : make_tensor_map(operand, tile_rows / 2, kTileK);
  }

  template <int Rows, int Sources>
  static __device__ __forceinline__ void load_operand(const CUtensorMap* maps, bool transposed,
                                                      bool common, char* to, LoadBarrier& full,
                                                      int first_row, int k) {
    const auto load_piece = [&](int piece, int rows) {
      const CUtensorMap* map = maps + piece * rows / (Rows / Sources);
      const int row = first_row + piece * rows % (Rows / Sources);
      const int inner = transposed ? row : k, outer = transposed ? k : row;
      char* box = to + piece * rows * kRowBytes;
      constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
      if (!common) {
        cute::SM90_TMA_LOAD_2D::copy(map, raw(full), kHint, box, inner, outer);
      } else if (piece % 2 == blockIdx.x % 2) {
        cute::SM90_TMA_LOAD_MULTICAST_2D::copy(map, raw(full), 0b11, kHint, box, inner, outer);
      }
    };
    if (transposed) {
#pragma unroll
      for (int piece = 0; piece < Rows / 64; ++piece) load_piece(piece, 64);
    } else {
      load_piece(0, Rows / 2);
      load_piece(1, Rows / 2);
    }
  }
};

}  // namespace xops::gemm
