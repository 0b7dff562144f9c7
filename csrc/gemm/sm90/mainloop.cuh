// A consumer warpgroup's K loop: WGMMA over the stages as they fill.
#pragma once

#include <cute/arch/mma_sm90.hpp>

#include <utility>

#include "common/numeric.cuh"
#include "gemm/sm90/masking.cuh"
#include "gemm/sm90/pipeline.cuh"

namespace xops::gemm {

// Warp w of a warpgroup holds rows 16w to 16w + 15 of each 64-row block. Of each group g of eight
// columns, lane l holds columns 2(l % 4) and the next: of row l / 4 in values[4g] and
// values[4g + 1], and of row l / 4 + 8 in the two after them.
template <class Config>
struct Accumulator {
  float values[Config::kBlocksM][Config::kN / 2];
  float a_sums[Config::kBlocksM][4];  // likewise, with the row's sum in every column
};

// d = a b' + (add ? d : 0) for 64 rows and 16 of K, with both operands in shared memory.
template <class T, bool TransposedA, bool TransposedB, int Size>
__device__ __forceinline__ void wgmma(uint64_t a, uint64_t b, float (&d)[Size], bool add) {
  namespace gmma = cute::SM90::GMMA;
  using Element = std::conditional_t<std::is_same_v<T, bf16>, cute::bfloat16_t, cute::half_t>;
  using Op = decltype(gmma::ss_op_selector<Element, Element, float,
                                           cute::Shape<cute::_64, cute::Int<2 * Size>, cute::_16>,
                                           TransposedA ? gmma::Major::MN : gmma::Major::K,
                                           TransposedB ? gmma::Major::MN : gmma::Major::K>());
  [&]<size_t... I>(std::index_sequence<I...>) {
    Op::fma(a, b, d[I]..., add ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
  }(std::make_index_sequence<Size>{});
}

// A WGMMA matrix descriptor. Its fields count in 16 bytes.
struct Descriptor {
  uint32_t low, high;

  __device__ __forceinline__ Descriptor(const void* start, int leading_bytes, int stride_bytes,
                                        bool swizzled)
      : low((cute::cast_smem_ptr_to_uint(start) >> 4 & 0x3fff) | leading_bytes / 16 << 16),
        high(stride_bytes / 16 | swizzled << 30) {}

  // In both orientations, groups of eight 128-byte rows follow one another.
  static __device__ __forceinline__ Descriptor of_stage(const void* start) {
    return {start, kPanelBytes, 8 * kRowBytes, true};
  }

  __device__ __forceinline__ uint64_t at(int bytes) const {
    return uint64_t{high} << 32 | (low + bytes / 16);
  }
};

// Keeps the compiler from moving ordinary uses of the registers across a WGMMA's start or wait.
template <int Rows, int Cols>
__device__ __forceinline__ void fence_registers(float (&registers)[Rows][Cols]) {
#pragma unroll
  for (int i = 0; i < Rows * Cols; ++i)
    cute::warpgroup_fence_operand(registers[i / Cols][i % Cols]);
}

template <int Rows, int Cols>
__device__ __forceinline__ void clear_registers(float (&registers)[Rows][Cols]) {
#pragma unroll
  for (int i = 0; i < Rows * Cols; ++i) registers[i / Cols][i % Cols] = 0;
  fence_registers(registers);
}

struct Range {
  int first = 0, count = 0;
  __device__ __forceinline__ bool has(int k) const { return unsigned(k - first) < unsigned(count); }
};

template <class T, class Config, class Storage, bool CanSumA>
class Mainloop {
 public:
  __device__ Mainloop(Storage& storage, int warpgroup, int cluster)
      : storage_(storage), warpgroup_(warpgroup), cluster_(cluster), order_phase_(warpgroup ^ 1) {}

  // Passes over the stages of a tile that belongs to the other warpgroup.
  __device__ __forceinline__ void skip(int k_blocks) { cursor_.skip(k_blocks); }

  // Also sums the rows of A over the K blocks in `summed`, if the kernel can, and calls beside()
  // while each block after the first is being multiplied. A short tile, which only a grouped
  // product has, leaves out all rows after its first 64.
  //
  // The orientations are immediates of the instruction, so each pair of them has its own loop.
  template <class Beside>
  __device__ __forceinline__ void run(Accumulator<Config>& acc, int k_blocks, bool is_short,
                                      Range summed, bool transposed_a, bool transposed_b,
                                      Masker<Config>& masker, Beside&& beside) {
    if constexpr (Config::kGrouped && Config::kM > 64) {
      if (is_short && (Config::kPingpong || warpgroup_ == 1)) {
        constexpr int kBlocks = Config::kBlocksM - 1;
        clear_registers(acc.values);
        return transposed_b && kBlocks
                   ? loop<false, true, kBlocks>(acc, k_blocks, summed, masker, beside)
                   : loop<false, false, kBlocks>(acc, k_blocks, summed, masker, beside);
      }
    }
    if (transposed_a) {
      transposed_b ? loop<true, true>(acc, k_blocks, summed, masker, beside)
                   : loop<true, false>(acc, k_blocks, summed, masker, beside);
    } else {
      transposed_b ? loop<false, true>(acc, k_blocks, summed, masker, beside)
                   : loop<false, false>(acc, k_blocks, summed, masker, beside);
    }
  }

 private:
  template <bool TransposedA, bool TransposedB, int Blocks = Config::kBlocksM, class Beside>
  __device__ __forceinline__ void loop(Accumulator<Config>& acc, int k_blocks, Range summed,
                                       Masker<Config>& masker, Beside& beside) {
    constexpr bool kMasksTerm = Config::kMasking == Masking::kTerm && !TransposedA;
    if constexpr (CanSumA) clear_registers(acc.a_sums);
    if constexpr (kMasksTerm) clear_registers(acc.values);
    if constexpr (Config::kPingpong) {
      storage_.order[warpgroup_].wait(order_phase_);
      order_phase_ ^= 1;
    }
    if constexpr (kMasksTerm) k_blocks -= multiply_with_signs<TransposedB>(acc, masker);
    int previous =
        multiply_stage<TransposedA, TransposedB, Blocks>(acc, kMasksTerm, summed.has(0), masker);
#pragma unroll 1
    for (int k = 1; k < k_blocks; ++k) {
      const int stage =
          multiply_stage<TransposedA, TransposedB, Blocks>(acc, true, summed.has(k), masker);
      // One stage's products stay in flight while the stage before it is handed back.
      cute::warpgroup_wait<1>();
      release(previous);
      previous = stage;
      beside();
    }
    if constexpr (Config::kPingpong) {
      if (lane_index() == 0) storage_.order[warpgroup_ ^ 1].arrive();
    }
    cute::warpgroup_wait<0>();
    fence_registers(acc.values);
    if constexpr (CanSumA) fence_registers(acc.a_sums);
    release(previous);
  }

  // The first of a masked term's two passes. Returns how many blocks of K that took.
  template <bool TransposedB>
  __device__ __forceinline__ int multiply_with_signs(Accumulator<Config>& acc,
                                                     Masker<Config>& masker) {
    constexpr int kSteps = kTileK / kRankStep;
    const TermMasks& masks = masker.masks;
    int step = 0;
#pragma unroll 1
    for (int n = 0; n < masks.count;) {
      storage_.full[cursor_.stage].wait(cursor_.phase);
      const auto a = Descriptor::of_stage(own_a(cursor_.stage));
      const auto b = Descriptor::of_stage(stage_b(cursor_.stage));
      cute::warpgroup_arrive();
#pragma unroll
      for (int m = 0; m < Config::kBlocksM; ++m) {
        wgmma<T, false, TransposedB>(a.at(m * kPanelBytes + step % kSteps * k_step(false)),
                                     b.at(step % kSteps * k_step(TransposedB)), acc.values[m],
                                     true);
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
      fence_registers(acc.values);
      if (++step % kSteps == 0 || step == masks.ends[masks.count - 1]) {
        release(cursor_.stage);
        cursor_.step();
      }
      if (step == masks.ends[n]) masker.flip_signs(n++, acc.values);
      fence_registers(acc.values);
    }
    return ceil_div(step, kSteps);
  }

  __device__ __forceinline__ char* own_a(int stage) const {
    const int first_row = Config::kPingpong ? 0 : warpgroup_ * Config::kWarpgroupRows;
    return storage_.stages[stage] + first_row * kRowBytes;
  }

  __device__ __forceinline__ char* stage_b(int stage) const {
    return storage_.stages[stage] + Config::kM * kRowBytes;
  }

  // Starts the products of the next stage, and returns that stage.
  template <bool TransposedA, bool TransposedB, int Blocks>
  __device__ __forceinline__ int multiply_stage(Accumulator<Config>& acc, bool add, bool sum_a,
                                                Masker<Config>& masker) {
    const int index = cursor_.stage;
    storage_.full[index].wait(cursor_.phase);
    cursor_.step();
    if constexpr (Config::kMasking == Masking::kOperand) masker.drop(own_a(index));
    const auto a = Descriptor::of_stage(own_a(index));
    const auto b = Descriptor::of_stage(stage_b(index));
    if (CanSumA && sum_a) {
      multiply<TransposedA, false, 0, Blocks>(a, Descriptor(storage_.ones, 128, 128, false),
                                              acc.a_sums, true);
    }
    multiply<TransposedA, TransposedB, k_step(TransposedB), Blocks>(a, b, acc.values, add);
    cute::warpgroup_commit_batch();
    return index;
  }

  // 16 of K lie 32 bytes along a row, or 16 rows down a transposed panel.
  static constexpr int k_step(bool transposed) { return transposed ? 16 * kRowBytes : 32; }

  template <bool TransposedA, bool TransposedB, int StepB, int Blocks, int Size>
  static __device__ __forceinline__ void multiply(Descriptor a, Descriptor b,
                                                  float (&d)[Config::kBlocksM][Size], bool add) {
    constexpr int kStepA = k_step(TransposedA);
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < kTileK / 16; ++k) {
#pragma unroll
      for (int m = 0; m < Blocks; ++m) {
        wgmma<T, TransposedA, TransposedB>(a.at(m * kPanelBytes + k * kStepA), b.at(k * StepB),
                                           d[m], add || k > 0);
      }
    }
  }

  // Both producers of a cluster write into this block's stage, so both are told.
  __device__ __forceinline__ void release(int stage) {
    storage_.empty[stage].arrive(lane_index(), lane_index() < cluster_);
  }

  Storage& storage_;
  const int warpgroup_, cluster_;
  uint32_t order_phase_;  // a new barrier counts as having passed phase 1: warpgroup 0 goes first
  Cursor<Storage::kStages> cursor_;
};

}  // namespace xops::gemm
