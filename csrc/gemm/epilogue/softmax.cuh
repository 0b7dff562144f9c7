// The loss's logits. They never leave the registers: what goes out is each row's partial softmax
// for this tile and, for training, the exponentials. problem.h says what these are relative to.
#pragma once

#include "common/softmax.cuh"
#include "gemm/epilogue/parts.cuh"
#include "gemm/epilogue/staging.cuh"
#include "gemm/sm90/mainloop.cuh"
#include "gemm/sm90/operands.cuh"

namespace xops::gemm {

template <class T, class Config, bool kStatistics, bool kTilted>
class SoftmaxEpilogue {
  using Out = Slot<128>;
  using Block = float[Config::kN / 2];  // value i lies in the lower of a thread's two rows if i & 2

  // Up to e^40, sums over any vocabulary and their reciprocals stay far inside bf16's range.
  static constexpr float kHeadroom = 40;
  static constexpr float kHidden = 2 * kLeastBase;

  // What a thread knows of one of its two rows of a block.
  struct Row {
    PartialSoftmax softmax{kLeastBase, 0};
    PartialStatistics statistics{kLeastBase, 0, 0, 0};
    Tilt tilt;
  };

 public:
  static constexpr int kProblems = 1;
  static constexpr int kStagingBytes = Out::kBytes;
  static constexpr bool kCanSumA = false;
  static constexpr bool kDefers = false;
  static constexpr bool kDynamic = true;

  struct Params {
    Operands<Config, 1, 1> operands;
    Shrinkage shrinkage;
    GlobalMatrix exponentials;
    typename Bias<T, Config::kN>::Params bias;
    LogitMap map;
    const int* labels;
    const float* label_logits;
    PartialSoftmax* partials;
    PartialStatistics* statistics;
    const Tilt* tilts;
    int vocabulary;

    void set(const Gemm& gemm, Setup& setup) {
      const Softmax& part = *gemm.softmax;
      operands.add(gemm.terms[0], setup);
      shrinkage = {gemm.extent};
      exponentials = GlobalMatrix::of_padded(gemm.out);
      bias.set(gemm);
      map = part.map;
      labels = part.labels;
      label_logits = part.label_logits;
      partials = part.tiles->partials;
      statistics = part.tiles->statistics;
      tilts = part.tilts;
      vocabulary = gemm.terms[0].b.rows;
    }
  };

  __device__ explicit SoftmaxEpilogue(char* staging) : staging_(staging) {}

  __device__ __forceinline__ void begin(const Params& p, const WarpTile& tile) {
    bias_.begin(p.bias, tile);
    // Lane l keeps row l % 16 of block l / 16.
    const int row = tile.row + lane_index() / 16 * 64 + lane_index() % 16;
    label_ = row < p.shrinkage.extent.in_use.size ? p.labels[row] : 0;
    label_logit_ = row < p.shrinkage.extent.in_use.size ? p.label_logits[row] : 0;
    if (kTilted) tilt_ = row < p.shrinkage.extent.in_use.size ? p.tilts[row] : Tilt{};
  }

  __device__ __forceinline__ void finish(const Params& p, const WarpTile& tile,
                                         Accumulator<Config>& acc) {
    if (tile.first_col >= p.vocabulary) return;
    bias_.change_sums(p.bias, acc);
    const SoftCap<T> cap(p.map.cap);
    const bool at_edge = tile.col != tile.first_col || tile.col + Config::kN > p.vocabulary;
    const bool masks = __any_sync(~0u, at_edge || unsigned(label_ - tile.col) < Config::kN);
    // Unrolled, the epilogue would outgrow the instruction cache. So each block moves to the first.
    static_assert(Config::kBlocksM == 2);
    Block& z = acc.values[0];
#pragma unroll 1
    for (int m = 0;; ++m) {
      if (p.map.scale != 1) for_each(z, [&](float& value, int) { value *= p.map.scale; });
      if (cap) for_each(z, [&](float& value, int) { value = cap(value); });
      Row rows[2];
      if (kStatistics) at_edge ? add_up<true>(p, tile, z, rows) : add_up<false>(p, tile, z, rows);
      if (masks) mask(p, tile, m, z);
      // The moment multiplies each logit by its exponential, and zero does not cancel infinity.
      if (kStatistics && (masks || p.bias.bias))
        for_each(z, [](float& value, int) { value = value < kHidden ? kHidden : value; });

      for_each(z, [&](float value, int i) {
        float& top = rows[i / 2 % 2].statistics.top;
        top = fmaxf(top, value);
      });
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float top = rows[r].statistics.top = across_row(rows[r].statistics.top, fmaxf);
        const float usual = fmaxf(of_row(label_logit_, m, r), kLeastBase);
        rows[r].softmax.base = top > usual + kHeadroom ? top : usual;
        if (!kTilted) continue;
        rows[r].tilt = {of_row(tilt_.offset, m, r), of_row(tilt_.slope, m, r),
                        of_row(tilt_.top, m, r)};
      }
      if (kStatistics) find_tops(tile, z, rows);
      const Out slot(staging_);
#pragma unroll
      for (int col = 0; col < Config::kN; col += 64) {
        Fragment<64> fragment;
        cap ? exponentiate<true>(z + col / 2, cap, rows, fragment)
            : exponentiate<false>(z + col / 2, cap, rows, fragment);
        if (p.exponentials) slot.put(p.exponentials, tile.moved(m, col), slot.to_lines(fragment));
      }
      store_partials(p, tile.moved(m, 0), rows);
      if (m == 1) break;
      for_each(z, [&](float& value, int i) { value = acc.values[1][i]; });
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

  template <class Value, class Join>
  static __device__ __forceinline__ Value across_row(Value value, Join join) {
    value = join(value, __shfl_xor_sync(~0u, value, 1));
    return join(value, __shfl_xor_sync(~0u, value, 2));
  }

  static __device__ __forceinline__ float row_sum(float value) {
    return across_row(value, [](float a, float b) { return a + b; });
  }

  // Value i lies in the column first_column() + offset_of(i).
  static __device__ __forceinline__ int first_column(const WarpTile& tile) {
    return tile.col + lane_index() % 4 * 2;
  }
  static __device__ __forceinline__ int offset_of(int i) { return i / 4 * 8 + i % 2; }

  // A tile at the edge reaches into its neighbour, or beyond the vocabulary.
  static __device__ __forceinline__ bool owns(const Params& p, const WarpTile& tile, int i) {
    const int col = first_column(tile);
    return offset_of(i) >= tile.first_col - col && offset_of(i) < p.vocabulary - col;
  }

  // Takes out each row's label, and the columns that the tile does not own.
  __device__ __forceinline__ void mask(const Params& p, const WarpTile& tile, int m,
                                       Block& z) const {
    const int col = first_column(tile);
    const int labels[] = {of_row(label_, m, 0) - col, of_row(label_, m, 1) - col};
    for_each(z, [&](float& value, int i) {
      if (offset_of(i) == labels[i / 2 % 2] || !owns(p, tile, i)) value = -INFINITY;
    });
  }

  template <bool AtEdge>
  static __device__ __forceinline__ void add_up(const Params& p, const WarpTile& tile, Block& z,
                                                Row (&rows)[2]) {
    for_each(z, [&](float value, int i) {
      if (!AtEdge || owns(p, tile, i)) rows[i / 2 % 2].statistics.total += value;
    });
  }

  static __device__ __forceinline__ void find_tops(const WarpTile& tile, const Block& z,
                                                   Row (&rows)[2]) {
    int offsets[2] = {Config::kN, Config::kN};
#pragma unroll
    for (int i = Config::kN / 2 - 1; i >= 0; --i) {
      if (z[i] == rows[i / 2 % 2].statistics.top) offsets[i / 2 % 2] = offset_of(i);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      rows[r].statistics.token =
          across_row(first_column(tile) + offsets[r], [](int a, int b) { return min(a, b); });
    }
  }

  template <bool Capped>
  static __device__ __forceinline__ void exponentiate(const float* z, const SoftCap<T>& cap,
                                                      Row (&rows)[2], Fragment<64>& fragment) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      Row& row = rows[i % 2];
      float pair[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float logit = z[2 * i + j];
        if constexpr (kStatistics) {
          const float top = row.statistics.top, depth = top - logit;
          pair[j] = power_of_two(fmaf(depth, -kLog2e, (top - row.softmax.base) * kLog2e));
          row.statistics.moment += pair[j] * depth;
        } else {
          pair[j] = exponential<T>(logit - row.softmax.base);
        }
        row.softmax.sum += pair[j];
        if (kTilted) pair[j] *= tilted(row.tilt, logit);
        // A masked value is minus infinity, and so is its slope.
        if (Capped) pair[j] *= fmaxf(cap.slope(logit), 0);
      }
      fragment[i] = pack<T>(pair[0], pair[1]);
    }
  }

  static __device__ __forceinline__ void store_partials(const Params& p, const WarpTile& tile,
                                                        Row (&rows)[2]) {
    const int size = p.shrinkage.extent.in_use.size;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      auto& [softmax, statistics, tilt] = rows[r];
      softmax.sum = row_sum(softmax.sum);
      if (kStatistics) {
        statistics.total = row_sum(statistics.total);
        statistics.moment = row_sum(statistics.moment);
      }
      const int row = tile.row + 8 * r + lane_index() / 4;
      if (lane_index() % 4 != 0 || row < tile.first_row || row >= size) continue;
      const int64_t index =
          int64_t{row} * ceil_div(p.vocabulary, Config::kN) + tile.first_col / Config::kN;
      p.partials[index] = softmax;
      if (kStatistics) p.statistics[index] = statistics;
    }
  }

  char* const staging_;
  Bias<T, Config::kN> bias_;
  int label_;
  float label_logit_;
  Tilt tilt_;
};

}  // namespace xops::gemm
