// The gated forward. The left half of the accumulator is the gate and the right half is up, so a
// thread holds both values of each of its hidden elements.
#pragma once

#include "common/activation.cuh"
#include "gemm/epilogues/bias.cuh"
#include "gemm/epilogues/staging.cuh"
#include "gemm/mainloop.cuh"
#include "gemm/operands.cuh"

namespace xops::gemm {

template <class T, class Act, class Config>
class Epilogue<GateUpArgs, T, Act, Config> {
  static constexpr int kCols = Config::kN / 2;
  static constexpr int kStep = kCols % 64 == 0 ? 64 : 32;  // columns in one store
  using Out = Slot<2 * kStep>;

 public:
  static constexpr int kProblems = 1;
  static constexpr int kStagingBytes = Out::kBytes;
  static constexpr bool kCanSumA = false;
  static constexpr bool kDefers = false;
  static constexpr bool kLive = false;

  struct Params {
    Operands<Config, 2, 2> operands;
    Plane gate, up, hidden;
    Matrix b1, b2;

    void set(const GateUpArgs& args, Setup& setup) {
      operands.add(args.u, {args.lift1, args.lift2}, setup);
      operands.add(args.x, {args.w1, args.w2}, setup);
      gate = Plane::of_padded(args.gate);
      up = Plane::of_padded(args.up);
      hidden = Plane::of_padded(args.hidden);
      b1 = args.b1;
      b2 = args.b2;
    }
  };

  __device__ explicit Epilogue(char* staging) : staging_(staging) {}

  __device__ __forceinline__ void begin(const Params& p, const WarpTile& tile) {
    if (p.b1) b1_.fetch(p.b1, tile.col);
    if (p.b2) b2_.fetch(p.b2, tile.col);
  }

  __device__ __forceinline__ void finish(const Params& p, const WarpTile& tile,
                                         Accumulator<Config>& acc) {
    if (p.b1) b1_.template add_to<0>(acc.values);
    if (p.b2) b2_.template add_to<kCols>(acc.values);
    const Out slot(staging_);
#pragma unroll
    for (int i = 0; i < Config::kBlocksM * kCols; i += kStep) {
      const WarpTile part = tile.moved(i / kCols, i % kCols);
      const float* gate = &acc.values[i / kCols][i % kCols / 2];
      const float* up = gate + kCols / 2;
      float hidden[kStep / 2];
#pragma unroll
      for (int j = 0; j < kStep / 2; ++j) hidden[j] = gated<T, Act>(gate[j], up[j]);
      const auto hidden_lines = turn(slot, hidden);
      if (p.gate) {
        const auto gate_lines = turn(slot, gate), up_lines = turn(slot, up);
        slot.put(p.gate, part, gate_lines);
        slot.put(p.up, part, up_lines);
      }
      slot.put(p.hidden, part, hidden_lines);
    }
  }

 private:
  static __device__ __forceinline__ typename Out::Lines turn(const Out& slot, const float* values) {
    Fragment<kStep> fragment;
    pack_fragment<T>(values, fragment);
    return slot.turn(fragment);
  }

  char* const staging_;
  Bias<T, kCols> b1_, b2_;
};

}  // namespace xops::gemm
