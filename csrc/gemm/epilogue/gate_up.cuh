// The gated forward. The left half of the accumulator is the gate and the right half is up, so a
// thread holds both values of each of its hidden elements.
#pragma once

#include "common/activation.cuh"
#include "gemm/epilogue/parts.cuh"
#include "gemm/epilogue/staging.cuh"
#include "gemm/sm90/mainloop.cuh"
#include "gemm/sm90/operands.cuh"

namespace xops::gemm {

template <class T, class Config, class Activations>
class GateUpEpilogue {
  static constexpr int kCols = Config::kN / 2;
  static constexpr int kStep = kCols % 64 == 0 ? 64 : 32;  // columns in one store
  using Out = Slot<2 * kStep>;
  using Biases = Chain<Bias<T, kCols>, Bias<T, kCols, true>>;

 public:
  static constexpr int kProblems = 1;
  static constexpr int kStagingBytes = Out::kBytes;
  static constexpr bool kCanSumA = false;
  static constexpr bool kDefers = false;
  static constexpr bool kDynamic = false;

  struct Params {
    Operands<Config, 2, 2> operands;
    GlobalMatrix gate, up, hidden;
    typename Biases::Params biases;
    Activation activation;

    void set(const Gemm& gemm, Setup& setup) {
      operands.add_lora(gemm.lora, setup);
      operands.add(gemm.terms[0], setup);
      gate = GlobalMatrix::of_padded(gemm.gate->gate);
      up = GlobalMatrix::of_padded(gemm.gate->up);
      hidden = GlobalMatrix::of_padded(gemm.out);
      biases.set(gemm);
      activation = gemm.gate->activation;
    }
  };

  __device__ explicit GateUpEpilogue(char* staging) : staging_(staging) {}

  __device__ __forceinline__ void begin(const Params& p, const WarpTile& tile) {
    biases_.begin(p.biases, tile);
  }

  __device__ __forceinline__ void finish(const Params& p, const WarpTile& tile,
                                         Accumulator<Config>& acc) {
    biases_.change_sums(p.biases, acc);
    const Out slot(staging_);
#pragma unroll
    for (int i = 0; i < Config::kBlocksM * kCols; i += kStep) {
      const WarpTile part = tile.moved(i / kCols, i % kCols);
      const float* gate = &acc.values[i / kCols][i % kCols / 2];
      const float* up = gate + kCols / 2;
      float hidden[kStep / 2];
      Activations::with(p.activation, [&]<class Act>(Act) {
#pragma unroll
        for (int j = 0; j < kStep / 2; ++j) hidden[j] = gated<T, Act>(gate[j], up[j]);
      });
      const auto hidden_lines = to_lines(slot, hidden);
      if (p.gate) {
        const auto gate_lines = to_lines(slot, gate), up_lines = to_lines(slot, up);
        slot.put(p.gate, part, gate_lines);
        slot.put(p.up, part, up_lines);
      }
      slot.put(p.hidden, part, hidden_lines);
    }
  }

 private:
  static __device__ __forceinline__ typename Out::Lines to_lines(const Out& slot,
                                                                 const float* values) {
    Fragment<kStep> fragment;
    pack_fragment<T>(values, fragment);
    return slot.to_lines(fragment);
  }

  char* const staging_;
  Biases biases_;
};

}  // namespace xops::gemm
