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
  using Out = Outbox<2 * kStep, kStep == 64 ? 2 : 3>;

 public:
  static constexpr int kProblems = 1;
  static constexpr int kStagingBytes = Out::kBytes;
  static constexpr bool kCanSumA = false;

  struct Params {
    Operands<Config, 1, 2> operands;
    CUtensorMap gate, up, hidden;
    Matrix b1, b2;
    bool stores_gate_up;

    void set(const GateUpArgs& args, const Grid&) {
      operands.set_term(0, args.x, {args.w1, args.w2});
      hidden = Out::Box::describe(args.hidden);
      b1 = args.b1;
      b2 = args.b2;
      stores_gate_up = bool(args.gate);
      if (!stores_gate_up) return;
      gate = Out::Box::describe(args.gate);
      up = Out::Box::describe(args.up);
    }
  };

  __device__ explicit Epilogue(const WarpContext& context) : out_(context.staging) {}

  __device__ __forceinline__ void begin(const Params& p, const WarpTile& tile) {
    if (p.b1) b1_.fetch(p.b1, tile.col);
    if (p.b2) b2_.fetch(p.b2, tile.col);
  }

  __device__ __forceinline__ void finish(const Params& p, const WarpTile& tile,
                                         Accumulator<Config>& acc) {
    if (p.b1) b1_.template add_to<0>(acc.values);
    if (p.b2) b2_.template add_to<kCols>(acc.values);
#pragma unroll
    for (int i = 0; i < Config::kBlocksM * kCols; i += kStep) {
      const int row = tile.row + i / kCols * 64, col = tile.col + i % kCols;
      const float* gate = &acc.values[i / kCols][i % kCols / 2];
      const float* up = gate + kCols / 2;
      if (p.stores_gate_up) {
        store(p.gate, row, col, gate);
        store(p.up, row, col, up);
      }
      float hidden[kStep / 2];
#pragma unroll
      for (int j = 0; j < kStep / 2; ++j) hidden[j] = gated<T, Act>(gate[j], up[j]);
      store(p.hidden, row, col, hidden);
    }
  }

 private:
  __device__ __forceinline__ void store(const CUtensorMap& map, int row, int col,
                                        const float* values) {
    Fragment<kStep> fragment;
    pack_fragment<T>(values, fragment);
    out_.store(map, row, col, fragment);
  }

  Out out_;
  Bias<T, kCols> b1_, b2_;
};

}  // namespace xops::gemm
