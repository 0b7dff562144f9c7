// Plain products: a bias, a residual, a result in 16 or 32 bits, and the sums of A's rows.
#pragma once

#include "gemm/epilogue/parts.cuh"
#include "gemm/epilogue/staging.cuh"
#include "gemm/sm90/mainloop.cuh"
#include "gemm/sm90/operands.cuh"

namespace xops::gemm {

template <class T, class Config, bool Dynamic, bool WithResidual>
class LinearEpilogue {
  using Addends = std::conditional_t<WithResidual, Chain<Bias<T, Config::kN>, Residual<T, Config>>,
                                     Chain<Bias<T, Config::kN>>>;
  using Out = Slot<128>;
  static constexpr int kInBlock = ceil_div(Config::kN, 64);  // fragments for each 64 rows
  static constexpr int kFragments = Config::kBlocksM * kInBlock;

 public:
  static constexpr bool kDynamic = Dynamic;
  static constexpr bool kAlone =
      kDynamic || Config::kGrouped || WithResidual || Config::kMasking == Masking::kTerm;
  static constexpr int kProblems = kAlone ? 1 : kMaxProblems;
  static constexpr int kTerms = kDynamic ? 1 : Config::kGrouped ? 2 : kMaxTerms + 1;
  static constexpr int kStagingBytes = Out::kBytes;
  static constexpr bool kCanSumA = !kAlone;
  static constexpr bool kDefers = Config::kTile.defers();

  struct Params {
    Operands<Config, kTerms, 1> operands;
    Shrinkage shrinkage;
    GlobalMatrix out;
    typename Addends::Params addends;
    Matrix a_sums;
    int columns;  // of tiles
    bool float_out, accumulate;
    bool in_chunks;  // the rows are whole, aligned 16-byte chunks

    void set(const Gemm& gemm, Setup& setup) {
      shrinkage = {gemm.extent, gemm.accumulate};
      if constexpr (Config::kMasking == Masking::kOperand) operands.masks = gemm.terms[0].a.dropout;
      operands.add_lora(gemm.lora, setup);
      for (const Term& term : gemm.terms) operands.add(term, setup);
      out = GlobalMatrix::of(gemm.out);
      out.rows = gemm.terms[0].a.rows;
      in_chunks = gemm.out.rows_aligned(16) && out.cols * size_of(gemm.out.dtype) % 16 == 0;
      addends.set(gemm);
      a_sums = gemm.a_sums;
      columns = ceil_div(gemm.out.cols, Config::kN);
      float_out = gemm.out.dtype == DType::kFloat32;
      accumulate = gemm.accumulate;
    }
  };

  __device__ explicit LinearEpilogue(char* staging) : staging_(staging) {}

  __device__ __forceinline__ void begin(const Params& p, const WarpTile& tile) {
    if (tile.split == 0) addends_.begin(p.addends, tile);
  }

  // The tiles of a row all read the same A, so each sums a share of its K. That slows them alike,
  // and keeps them in step.
  static __device__ __forceinline__ Range summed_blocks(const Params& p, int column, int k_blocks) {
    if (!p.a_sums) return {};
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
      if (row < tile.first_row || row >= p.a_sums.cols) continue;
      const float* s = acc.a_sums[m];
      const float sum = bottom ? (right ? s[3] : s[2]) : (right ? s[1] : s[0]);
      if (p.a_sums.dtype == DType::kFloat32)
        *p.a_sums.template at<float>(part, row) = sum;
      else
        *p.a_sums.template at<T>(part, row) = from_float<T>(sum);
    }
  }

  __device__ __forceinline__ void finish(const Params& p, const WarpTile& tile,
                                         Accumulator<Config>& acc) {
    if (kCanSumA && p.a_sums && tile.first_col < p.out.cols) store_a_sums(p, tile, acc);
    if (tile.split == 0) addends_.change_sums(p.addends, acc);
    GlobalMatrix out = p.out;
    out.data += uint64_t{out.pitch} * (tile.split * out.rows);
    out.cols = min(out.cols, tile.col + Config::kN);  // the last fragment may be half empty
    // With a residual, the result is always in whole chunks of 16-bit values.
    if constexpr (!WithResidual) {
      if (!p.in_chunks) return store_elements(p, out, tile, acc);
      if (p.float_out) return store_chunks<float>(p, out, tile, acc, p.accumulate);
    }
    if constexpr (kDefers)
      defer(p, out, tile, acc, kDynamic && p.accumulate);
    else
      store_chunks<T>(p, out, tile, acc, kDynamic && p.accumulate);
  }

  __device__ __forceinline__ bool resume() {
    if (left_ == 0) return false;
    const Out slot(staging_);
    const typename Out::Lines lines = slot.lines();
    slot.put<T>(kept_for_, kept_at_, lines, kDynamic && kept_adds_);
    slot.write(kept_[0]);
#pragma unroll
    for (int i = 0; i < 16 * (kFragments - 2); ++i)
      kept_[i / 16][i % 16] = kept_[i / 16 + 1][i % 16];
    const bool next_block = --left_ % kInBlock == 0 && Config::kBlocksM > 1;
    kept_at_ = next_block ? kept_at_.moved(1, 64 - 64 * kInBlock) : kept_at_.moved(0, 64);
    return true;
  }

 private:
  // The n-th fragment of the result.
  __device__ __forceinline__ void round(const Params& p, const WarpTile& tile,
                                        const Accumulator<Config>& acc, int n, const Out& slot,
                                        Fragment<64>& fragment) const {
    const float* block = acc.values[n / kInBlock];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int first = (n % kInBlock * 32 + 2 * i) % (Config::kN / 2);
      fragment[i] = pack<T>(block[first], block[first + 1]);
    }
    addends_.change_rounded(p.addends, tile.moved(n / kInBlock, n % kInBlock * 64), slot, fragment);
  }

  // The next fragment to be written waits in the slot, and the others in registers.
  __device__ __forceinline__ void defer(const Params& p, const GlobalMatrix& out,
                                        const WarpTile& tile, const Accumulator<Config>& acc,
                                        bool add) {
    const Out slot(staging_);
#pragma unroll
    for (int i = 1; i < kFragments; ++i) round(p, tile, acc, i, slot, kept_[i - 1]);
    Fragment<64> first;
    round(p, tile, acc, 0, slot, first);
    slot.write(first);
    kept_adds_ = add;
    kept_for_ = out;
    kept_at_ = tile;
    left_ = kFragments;
  }

  template <class Element>
  __device__ __forceinline__ void store_chunks(const Params& p, const GlobalMatrix& out,
                                               const WarpTile& tile, const Accumulator<Config>& acc,
                                               bool add) {
    constexpr int kStep = 128 / sizeof(Element), kSteps = ceil_div(Config::kN, kStep);
    const Out slot(staging_);
    typename Out::Lines lines[2];
#pragma unroll
    for (int i = 0; i <= Config::kBlocksM * kSteps; ++i) {
      if (i < Config::kBlocksM * kSteps) {
        if constexpr (std::is_same_v<Element, float>) {
          lines[i % 2] = slot.to_lines(&acc.values[i / kSteps][i % kSteps * 16]);
        } else {
          Fragment<64> fragment;
          round(p, tile, acc, i, slot, fragment);
          lines[i % 2] = slot.to_lines(fragment);
        }
      }
      if (const int done = i - 1; done >= 0) {
        slot.put<Element>(out, tile.moved(done / kSteps, done % kSteps * kStep), lines[done % 2],
                          add);
      }
    }
  }

  __device__ __forceinline__ void store_elements(const Params& p, const GlobalMatrix& out,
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
        if (row < tile.first_row || row >= min(out.rows, tile.end_row) || col < tile.first_col ||
            col >= out.cols)
          return;
        char* place = out.at(row, col * (p.float_out ? 4 : 2));
        if (kDynamic && p.accumulate && !p.float_out)
          value += to_float(*reinterpret_cast<T*>(place));
        if (!p.float_out)
          *reinterpret_cast<T*>(place) = from_float<T>(value);
        else if (p.accumulate)
          atomicAdd(reinterpret_cast<float*>(place), value);
        else
          *reinterpret_cast<float*>(place) = value;
      });
    }
  }

  char* const staging_;
  Addends addends_;
  int left_ = 0;  // fragments of the last tile that are still to be written
  Fragment<64> kept_[kDefers ? kFragments - 1 : 1];
  GlobalMatrix kept_for_;
  WarpTile kept_at_{};
  bool kept_adds_;
};

}  // namespace xops::gemm
