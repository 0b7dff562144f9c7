// Plain products: a bias, a result in 16 or 32 bits, and the sums of A's rows.
#pragma once

#include "gemm/epilogues/bias.cuh"
#include "gemm/epilogues/staging.cuh"
#include "gemm/mainloop.cuh"
#include "gemm/operands.cuh"

namespace xops::gemm {

// Calls f with `index`, which is below Count, as a constant. Registers cannot be indexed, so this
// is how a loop that is not unrolled reaches its part of the accumulator.
template <int Count, int First = 0, class F>
__device__ __forceinline__ void with_constant(int index, F&& f) {
  if constexpr (First + 1 < Count) {
    if (index != First) return with_constant<Count, First + 1>(index, f);
  }
  f(std::integral_constant<int, First>{});
}

template <class T, class Config>
class Epilogue<LinearArgs, T, void, Config> {
  using Out = Slot<128>;

 public:
  static constexpr int kProblems = kMaxProblems;
  static constexpr int kStagingBytes = Out::kBytes;
  static constexpr bool kCanSumA = true;

  struct Params {
    Operands<Config, 2, 1> operands;
    Plane out;
    Matrix bias, a_sum;
    int columns;  // of tiles
    bool float_out, accumulate;
    bool in_chunks;  // the rows are whole, aligned 16-byte chunks

    void set(const LinearArgs& args, const Grid& grid) {
      for (int t = 0; t < 2 && args.terms[t].a; ++t) {
        operands.set(t, args.terms[t].a, {args.terms[t].b}, grid);
      }
      out = Plane::of(args.out);
      out.rows = args.terms[0].a.rows;
      in_chunks = args.out.rows_aligned(16) && out.cols * size_of(args.out.dtype) % 16 == 0;
      bias = args.bias;
      a_sum = args.a_sum;
      columns = ceil_div(args.out.cols, Config::kN);
      float_out = args.out.dtype == DType::kFloat32;
      accumulate = args.accumulate;
    }
  };

  __device__ explicit Epilogue(char* staging) : staging_(staging) {}

  __device__ __forceinline__ void begin(const Params& p, const WarpTile& tile) {
    if (adds_bias(p, tile)) bias_.fetch(p.bias, tile.col);
  }

  // The tiles of a row all read the same A, so each sums a share of its K. That slows them alike,
  // and keeps them in step.
  static __device__ __forceinline__ Range summed_blocks(const Params& p, int column, int k_blocks) {
    if (!p.a_sum) return {};
    const int share = ceil_div(k_blocks, p.columns);
    return {column * share, share};
  }

  static __device__ __forceinline__ void store_a_sums(const Params& p, const WarpTile& tile,
                                                      const Accumulator<Config>& acc) {
    const int part = tile.split * p.columns + tile.first_col / Config::kN;
    // Two lanes store each sum, from their equal columns: with any of the four registers unused,
    // ptxas serialises all WGMMAs of the kernel.
    const bool right = lane_index() & 1, bottom = lane_index() & 2;
#pragma unroll
    for (int m = 0; m < Config::kBlocksM; ++m) {
      const int row = tile.row + 64 * m + 8 * bottom + lane_index() / 4;
      if (row < tile.first_row || row >= p.a_sum.cols) continue;
      const float* s = acc.a_sums[m];
      const float sum = bottom ? (right ? s[3] : s[2]) : (right ? s[1] : s[0]);
      if (p.a_sum.dtype == DType::kFloat32)
        *p.a_sum.template at<float>(part, row) = sum;
      else
        *p.a_sum.template at<T>(part, row) = from_float<T>(sum);
    }
  }

  __device__ __forceinline__ void finish(const Params& p, const WarpTile& tile,
                                         Accumulator<Config>& acc) {
    if (p.a_sum && tile.first_col < p.out.cols) store_a_sums(p, tile, acc);
    if (adds_bias(p, tile)) bias_.template add_to<0>(acc.values);
    Plane out = p.out;
    out.data += uint64_t{out.pitch} * (tile.split * out.rows);
    if (!p.in_chunks)
      store_elements(p, out, tile, acc);
    else if (p.float_out)
      store_chunks<float>(out, tile, acc, p.accumulate);
    else
      store_chunks<T>(out, tile, acc, false);
  }

 private:
  template <class Element>
  __device__ __forceinline__ void store_chunks(const Plane& out, const WarpTile& tile,
                                               const Accumulator<Config>& acc, bool add) {
    constexpr int kStep = 128 / sizeof(Element), kCount = Config::kBlocksM * Config::kN / kStep;
    const Out slot(staging_);
    typename Out::Lines lines[2];
#pragma unroll
    for (int i = 0; i <= kCount; ++i) {
      if (i < kCount) {
        const float* values = &acc.values[i * kStep / Config::kN][i * kStep % Config::kN / 2];
        if constexpr (std::is_same_v<Element, float>) {
          lines[i % 2] = slot.turn(values);
        } else {
          Fragment<64> fragment;
          pack_fragment<T>(values, fragment);
          lines[i % 2] = slot.turn(fragment);
        }
      }
      if (i == 0) continue;
      const int done = (i - 1) * kStep;
      slot.put<sizeof(Element)>(out, tile.moved(done / Config::kN, done % Config::kN),
                                lines[(i - 1) % 2], add);
    }
  }

  __device__ __forceinline__ void store_elements(const Params& p, const Plane& out,
                                                 const WarpTile& tile,
                                                 const Accumulator<Config>& acc) {
    constexpr int kGroups = Config::kN / 32;
    const Out slot(staging_);
#pragma unroll 1
    for (int step = 0; step < Config::kBlocksM * kGroups; ++step) {
      with_constant<Config::kBlocksM * kGroups>(
          step, [&](auto s) { slot.write(&acc.values[s / kGroups][s % kGroups * 16]); });
      slot.for_each_float([&](int r, int c, float value) {
        const int row = tile.row + step / kGroups * 64 + r;
        const int col = tile.col + step % kGroups * 32 + c;
        if (row < tile.first_row || row >= out.rows || col < tile.first_col || col >= out.cols)
          return;
        char* place = out.at(row, col * (p.float_out ? 4 : 2));
        if (!p.float_out)
          *reinterpret_cast<T*>(place) = from_float<T>(value);
        else if (p.accumulate)
          atomicAdd(reinterpret_cast<float*>(place), value);
        else
          *reinterpret_cast<float*>(place) = value;
      });
    }
  }

  static __device__ __forceinline__ bool adds_bias(const Params& p, const WarpTile& tile) {
    return p.bias && tile.split == 0;
  }

  char* const staging_;
  Bias<T, Config::kN> bias_;
};

}  // namespace xops::gemm
