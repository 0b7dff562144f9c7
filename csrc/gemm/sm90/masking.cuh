// Dropout within the K loop, for one tile of one warpgroup. Tiles with masks begin on multiples of
// 64, so that a thread's word of a mask's block covers its own elements of the accumulator.
#pragma once

#include "gemm/problem.h"
#include "gemm/sm90/pipeline.cuh"

namespace xops::gemm {

template <class Config, Masking = Config::kMasking>
struct Masker {
  template <class... Args>
  __device__ explicit Masker(const Args&...) {}
};

// Zeroes the dropped elements of A in each stage, before the stage is multiplied.
template <class Config>
class Masker<Config, Masking::kOperand> {
  static_assert(Config::kBlocksM == 1 && !Config::kTile.defers());
  // A word takes longer to arrive than a stage takes to multiply. So each lane has its next words
  // on their way into a ring in the warp's staging memory, which is idle during the K loop.
  static constexpr int kAhead = 8, kSlots = 16;

 public:
  template <class Operands>
  __device__ __forceinline__ Masker(const Operands& operands, const TileIndex& tile, int row, int,
                                    char* staging)
      : ring_(reinterpret_cast<uint32_t*>(staging) + lane_index()),
        count_(operands.masks ? tile.k_end - tile.k_begin : 0) {
    if (count_ == 0) return;
    const Mask& mask = operands.masks;
    const int own = row / Mask::kSide;
    next_ = operands.a.transposed ? mask.block(tile.k_begin, own) : mask.block(own, tile.k_begin);
    next_ += threadIdx.x % 128;
    step_ = (operands.a.transposed ? mask.col_blocks : 1) * Mask::kWords;
    __syncwarp();
#pragma unroll
    for (int k = 0; k < kAhead; ++k) request(k);
  }

  // In both orientations the panel is 64 tokens of 128 swizzled bytes.
  __device__ __forceinline__ void drop(char* panel) {
    if (count_ == 0) return;
    asm volatile("cp.async.wait_group %0;" ::"n"(kAhead - 1) : "memory");
    uint32_t bits = ring_[done_ % kSlots * 32];
    request(done_++ + kAhead);
    const uint32_t row = threadIdx.x % 128 / 32 * 16 + lane_index() / 4;
    const uint32_t first = row * kRowBytes + row % 8 * 16 + lane_index() % 4 * 4;
    while (bits) {
      const uint32_t i = 31 - __clz(bits);
      bits ^= 1u << i;
      const uint32_t offset = i / 4 * 16 | (i & 2) * 4 * kRowBytes | (i & 1) * 2;
      *reinterpret_cast<uint16_t*>(panel + (first ^ offset)) = 0;
    }
    cute::tma_store_fence();  // WGMMA reads through the asynchronous proxy
    sync_warpgroup();
  }

 private:
  __device__ __forceinline__ void request(uint32_t k) {
    if (k < count_) {
      const uint32_t to = cute::cast_smem_ptr_to_uint(ring_ + k % kSlots * 32);
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(next_) : "memory");
      next_ += step_;
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  uint32_t* const ring_;
  const uint32_t count_;
  const uint32_t* next_;
  uint32_t step_, done_ = 0;
};

// Masks the products of a low-rank term, each with a mask of its own, in one accumulator.
//
// The term is multiplied twice. The first time, each product's dropped elements have their signs
// flipped; the second time then cancels these and doubles the others. A flip also hits the sum of
// the earlier products, so that sum gets the same flip just before the product is added.
template <class Config>
class Masker<Config, Masking::kTerm> {
  static constexpr int kBlocksN = Config::kN / Mask::kSide, kCount = Config::kBlocksM * kBlocksN;

 public:
  template <class Operands>
  __device__ __forceinline__ Masker(const Operands& operands, const TileIndex&, int row, int col,
                                    char*)
      : masks(operands.masks),
        first_(masks.block(row / Mask::kSide, col / Mask::kSide) + threadIdx.x % 128) {
    fetch(0, own_);
    fetch(1, next_);
  }

  // After the n-th product has been added.
  __device__ __forceinline__ void flip_signs(int n,
                                             float (&values)[Config::kBlocksM][Config::kN / 2]) {
#pragma unroll
    for (int b = 0; b < kCount; ++b) {
      const uint32_t flipped = own_[b] ^ next_[b];
      own_[b] = next_[b];
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        float& value = values[b / kBlocksN][b % kBlocksN * 32 + i];
        value = __uint_as_float(__float_as_uint(value) ^ (flipped << (31 - i) & 0x80000000u));
      }
    }
    fetch(n + 2, next_);
  }

  const TermMasks& masks;

 private:
  __device__ __forceinline__ void fetch(int n, uint32_t (&words)[kCount]) const {
    const uint32_t* first = first_ + n * masks.size();
#pragma unroll
    for (int b = 0; b < kCount; ++b) {
      const int block = b / kBlocksN * masks.col_blocks + b % kBlocksN;
      words[b] = n < masks.count ? __ldcg(first + block * Mask::kWords) : 0;
    }
  }

  const uint32_t* const first_;
  uint32_t own_[kCount], next_[kCount];
};

}  // namespace xops::gemm
