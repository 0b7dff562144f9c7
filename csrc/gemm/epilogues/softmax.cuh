// The loss's logits. They never leave the registers: what goes out is each row's partial softmax
// for this tile and, for training, the exponentials. gemm.h says what these are relative to.
#pragma once

#include "common/softmax.cuh"
#include "gemm/epilogues/bias.cuh"
#include "gemm/epilogues/staging.cuh"
#include "gemm/mainloop.cuh"
#include "gemm/operands.cuh"

namespace xops::gemm {

template <class T, class Config>
class Epilogue<SoftmaxArgs, T, void, Config> {
  using Out = Slot<128>;
  using Block = float[Config::kN / 2];  // value i lies in the lower of a thread's two rows if i & 2

  // Up to e^40, sums over any vocabulary and their reciprocals stay far inside bf16's range.
  static constexpr float kHeadroom = 40;

 public:
  static constexpr int kProblems = 1;
  static constexpr int kStagingBytes = Out::kBytes;
  static constexpr bool kCanSumA = false;
  static constexpr bool kDefers = false;
  static constexpr bool kLive = true;

  struct Params {
    Operands<Config, 1, 1> operands;
    LiveExtent extent;
    Plane exponentials;
    Matrix bias;
    LogitMap map;
    const int* labels;
    const float* label_logits;
    PartialSoftmax* partials;
    int vocabulary;

    void set(const SoftmaxArgs& args, Setup& setup) {
      operands.add(args.x, {args.weight}, setup);
      extent = {args.live};
      exponentials = Plane::of_padded(args.exponentials);
      bias = args.bias;
      map = args.map;
      labels = args.labels;
      label_logits = args.label_logits;
      partials = args.partials;
      vocabulary = args.weight.rows;
    }
  };

  __device__ explicit Epilogue(char* staging) : staging_(staging) {}

  __device__ __forceinline__ void begin(const Params& p, const WarpTile& tile) {
    if (p.bias) bias_.fetch(p.bias, tile.col);
    // Lane l keeps row l % 16 of block l / 16.
    const int row = tile.row + lane_index() / 16 * 64 + lane_index() % 16;
    label_ = row < p.extent.live.size ? p.labels[row] : 0;
    label_logit_ = row < p.extent.live.size ? p.label_logits[row] : 0;
  }

  __device__ __forceinline__ void finish(const Params& p, const WarpTile& tile,
                                         Accumulator<Config>& acc) {
    if (tile.first_col >= p.vocabulary) return;
    if (p.bias) bias_.template add_to<0>(acc.values);
    const SoftCap<T> cap(p.map.cap);
    const Out slot(staging_);
    const bool at_edge = tile.col != tile.first_col || tile.col + Config::kN > p.vocabulary;
    const bool masks = __any_sync(~0u, at_edge || unsigned(label_ - tile.col) < Config::kN);
#pragma unroll
    for (int m = 0; m < Config::kBlocksM; ++m) {
      Block& z = acc.values[m];
      if (p.map.scale != 1) for_each(z, [&](float& value, int) { value *= p.map.scale; });
      if (cap) for_each(z, [&](float& value, int) { value = cap(value); });
      if (masks) mask(p, tile, m, z);

      PartialSoftmax rows[2] = {{kLeastBase, 0}, {kLeastBase, 0}};
      for_each(z, [&](float value, int i) {
        rows[i / 2 % 2].base = fmaxf(rows[i / 2 % 2].base, value);
      });
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float largest = across_row(rows[r].base, fmaxf);
        const float usual = fmaxf(of_row(label_logit_, m, r), kLeastBase);
        rows[r].base = largest > usual + kHeadroom ? largest : usual;
      }
#pragma unroll
      for (int col = 0; col < Config::kN; col += 64) {
        Fragment<64> fragment;
        cap ? exponentiate<true>(z + col / 2, cap, rows, fragment)
            : exponentiate<false>(z + col / 2, cap, rows, fragment);
        if (p.exponentials) slot.put(p.exponentials, tile.moved(m, col), slot.turn(fragment));
      }
      store_partials(p, tile.moved(m, 0), rows);
    }
  }

 private:
  template <class F>
  static __device__ __forceinline__ void for_each(Block& block, F&& f) {
#pragma unroll
    for (int i = 0; i < Config::kN / 2; ++i) f(block[i], i);
  }

  // What begin() fetched for this thread's r-th row of block m.
  template <class Value>
  static __device__ __forceinline__ Value of_row(Value kept, int m, int r) {
    return __shfl_sync(~0u, kept, 16 * m + 8 * r + lane_index() / 4);
  }

  template <class Join>
  static __device__ __forceinline__ float across_row(float value, Join join) {
    value = join(value, __shfl_xor_sync(~0u, value, 1));
    return join(value, __shfl_xor_sync(~0u, value, 2));
  }

  // Takes out each row's label, and the columns that the tile does not own.
  __device__ __forceinline__ void mask(const Params& p, const WarpTile& tile, int m,
                                       Block& z) const {
    const int col = tile.col + lane_index() % 4 * 2;
    const int labels[] = {of_row(label_, m, 0) - col, of_row(label_, m, 1) - col};
    const int begin = tile.first_col - col, end = p.vocabulary - col;
    for_each(z, [&](float& value, int i) {
      const int offset = i / 4 * 8 + i % 2;
      if (offset == labels[i / 2 % 2] || offset < begin || offset >= end) value = -INFINITY;
    });
  }

  template <bool Capped>
  static __device__ __forceinline__ void exponentiate(const float* z, const SoftCap<T>& cap,
                                                      PartialSoftmax (&rows)[2],
                                                      Fragment<64>& fragment) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      float pair[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        pair[j] = exponential<T>(z[2 * i + j] - rows[i % 2].base);
        rows[i % 2].sum += pair[j];
        // A masked value is minus infinity, and so is its slope.
        if (Capped) pair[j] *= fmaxf(cap.slope(z[2 * i + j]), 0);
      }
      fragment[i] = pack<T>(pair[0], pair[1]);
    }
  }

  static __device__ __forceinline__ void store_partials(const Params& p, const WarpTile& tile,
                                                        PartialSoftmax (&rows)[2]) {
    const int size = p.extent.live.size;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      rows[r].sum = across_row(rows[r].sum, [](float a, float b) { return a + b; });
      const int row = tile.row + 8 * r + lane_index() / 4;
      if (lane_index() % 4 == 0 && row >= tile.first_row && row < size)
        p.partials[int64_t{tile.first_col / Config::kN} * size + row] = rows[r];
    }
  }

  char* const staging_;
  Bias<T, Config::kN> bias_;
  int label_;
  float label_logit_;
};

}  // namespace xops::gemm
