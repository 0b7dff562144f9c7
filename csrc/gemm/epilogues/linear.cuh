// Plain products: a bias, a result in 16 or 32 bits, and the sums of A's rows.
#pragma once

#include <concepts>

#include "gemm/epilogues/bias.cuh"
#include "gemm/epilogues/staging.cuh"
#include "gemm/mainloop.cuh"
#include "gemm/operands.cuh"

namespace xops::gemm {

template <std::derived_from<LinearArgs> Args, class T, class Config>
class Epilogue<Args, T, void, Config> {
  using Out = Slot<128>;
  static constexpr int kInBlock = ceil_div(Config::kN, 64);  // fragments for each 64 rows
  static constexpr int kFragments = Config::kBlocksM * kInBlock;

 public:
  static constexpr bool kLive = Args::kKind == Kind::kLive;
  static constexpr bool kAlone = kLive || Config::kMasking == Masking::kTerm;
  static constexpr int kProblems = kAlone ? 1 : kMaxProblems;
  static constexpr int kTerms = kLive ? 1 : kMaxTerms + 1;
  static constexpr int kStagingBytes = Out::kBytes;
  static constexpr bool kCanSumA = !kAlone;
  static constexpr bool kDefers = Config::kTile.defers();

  struct Params {
    Operands<Config, kTerms, 1> operands;
    LiveExtent extent;
    Plane out;
    Matrix bias, a_sum;
    int columns;  // of tiles
    bool float_out, accumulate;
    bool in_chunks;  // the rows are whole, aligned 16-byte chunks

    void set(const Args& args, Setup& setup) {
      if constexpr (kLive) extent = {args.extent.live, args.extent.is_k, args.accumulate};
      if constexpr (Config::kMasking == Masking::kOperand) operands.masks = args.a_mask;
      operands.add(args.low_rank, setup);
      for (const Term& term : args.terms) operands.add(term.a, {term.b}, setup);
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
    if (kCanSumA && p.a_sum && tile.first_col < p.out.cols) store_a_sums(p, tile, acc);
    if (adds_bias(p, tile)) bias_.template add_to<0>(acc.values);
    Plane out = p.out;
    out.data += uint64_t{out.pitch} * (tile.split * out.rows);
    out.cols = min(out.cols, tile.col + Config::kN);  // the last fragment may be half empty
    if (!p.in_chunks) return store_elements(p, out, tile, acc);
    if (p.float_out) return store_chunks<float>(out, tile, acc, p.accumulate);
    if constexpr (kDefers)
      defer(out, tile, acc, kLive && p.accumulate);
    else
      store_chunks<T>(out, tile, acc, kLive && p.accumulate);
  }

  __device__ __forceinline__ bool resume() {
    if (left_ == 0) return false;
    const Out slot(staging_);
    const typename Out::Lines lines = slot.lines();
    slot.put<T>(kept_for_, kept_at_, lines, kLive && kept_adds_);
    slot.write(kept_[0]);
#pragma unroll
    for (int i = 0; i < 16 * (kFragments - 2); ++i)
      kept_[i / 16][i % 16] = kept_[i / 16 + 1][i % 16];
    const bool next_block = --left_ % kInBlock == 0 && Config::kBlocksM > 1;
    kept_at_ = next_block ? kept_at_.moved(1, 64 - 64 * kInBlock) : kept_at_.moved(0, 64);
    return true;
  }

 private:
  static __device__ __forceinline__ void pack(const float (&block)[Config::kN / 2], int index,
                                              Fragment<64>& fragment) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int first = (32 * index + 2 * i) % (Config::kN / 2);
      fragment[i] = xops::pack<T>(block[first], block[first + 1]);
    }
  }

  // The next fragment to be written waits in the slot, and the others in registers.
  __device__ __forceinline__ void defer(const Plane& out, const WarpTile& tile,
                                        const Accumulator<Config>& acc, bool add) {
    Fragment<64> first;
    pack(acc.values[0], 0, first);
    Out(staging_).write(first);
#pragma unroll
    for (int i = 1; i < kFragments; ++i) pack(acc.values[i / kInBlock], i % kInBlock, kept_[i - 1]);
    kept_adds_ = add;
    kept_for_ = out;
    kept_at_ = tile;
    left_ = kFragments;
  }

  template <class Element>
  __device__ __forceinline__ void store_chunks(const Plane& out, const WarpTile& tile,
                                               const Accumulator<Config>& acc, bool add) {
    constexpr int kStep = 128 / sizeof(Element), kSteps = ceil_div(Config::kN, kStep);
    const Out slot(staging_);
    typename Out::Lines lines[2];
#pragma unroll
    for (int i = 0; i <= Config::kBlocksM * kSteps; ++i) {
      if (i < Config::kBlocksM * kSteps) {
        if constexpr (std::is_same_v<Element, float>) {
          lines[i % 2] = slot.turn(&acc.values[i / kSteps][i % kSteps * 16]);
        } else {
          Fragment<64> fragment;
          pack(acc.values[i / kSteps], i % kSteps, fragment);
          lines[i % 2] = slot.turn(fragment);
        }
      }
      if (const int done = i - 1; done >= 0) {
        slot.put<Element>(out, tile.moved(done / kSteps, done % kSteps * kStep), lines[done % 2],
                          add);
      }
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
        if (kLive && p.accumulate && !p.float_out) value += to_float(*reinterpret_cast<T*>(place));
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
  int left_ = 0;  // fragments of the last tile that are still to be written
  Fragment<64> kept_[kDefers ? kFragments - 1 : 1];
  Plane kept_for_;
  WarpTile kept_at_;
  bool kept_adds_;
};

}  // namespace xops::gemm
