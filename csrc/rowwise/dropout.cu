#include "rowwise/batch.cuh"
#include "rowwise/dropout.h"

namespace xops::rowwise {

// Philox 4x32 with seven rounds, the fewest that pass TestU01's BigCrush.
__device__ __forceinline__ uint4 philox(uint4 c, uint2 key) {
#pragma unroll
  for (int round = 0; round < 7; ++round) {
    const uint64_t first = uint64_t{c.x} * 0xD2511F53u, second = uint64_t{c.z} * 0xCD9E8D57u;
    c = {uint32_t(second >> 32) ^ c.y ^ key.x, uint32_t(second),
         uint32_t(first >> 32) ^ c.w ^ key.y, uint32_t(first)};
    key = {key.x + 0x9E3779B9u, key.y + 0xBB67AE85u};
  }
  return c;
}

struct DrawJob {
  Draw args;

  int64_t threads() const { return args.mask.size(); }

  // Sixteen random words are the digits of 32 numbers, which all meet the threshold at once.
  __device__ void run(int64_t index) const {
    if (index >= args.mask.size()) return;
    const uint64_t seed = *args.seed;
    const uint32_t block = index / Mask::kWords, word = index % Mask::kWords;
    const uint32_t row = block / args.mask.col_blocks, col = block % args.mask.col_blocks;
    uint32_t below = 0;
#pragma unroll
    for (uint32_t part = 0; part < 4; ++part) {
      const uint4 random = philox({args.stream, col, args.first_block + row, 4 * word + part},
                                  {uint32_t(seed), uint32_t(seed >> 32)});
      const uint32_t digits[] = {random.x, random.y, random.z, random.w};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        below = args.threshold >> (4 * part + i) & 1 ? below | digits[i] : below & digits[i];
    }
    args.mask.words[index] = below;
  }
};

struct DropJob {
  static constexpr int kWidth = 8;
  Drop args;
  Division<kWidth> division;

  DropJob() = default;
  explicit DropJob(const Drop& drop)
      : args(drop), division({&args.to, &args.from}, Division<kWidth>::kKeepRows) {}

  int64_t threads() const { return division.shares(); }

  __device__ void run(int64_t index) const {
    if (index >= division.shares()) return;
    const auto share = division.share(index);
    float values[kWidth], earlier[kWidth];
    share.load(args.from, values);
    if (args.factor) share.load(args.to, earlier);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (args.mask && args.mask.drops(share.row, share.col + i * share.step)) values[i] = 0;
      if (args.factor) values[i] = fmaf(values[i], args.factor, earlier[i]);
    }
    share.store(args.to, values);
  }
};

void draw(std::span<const Draw> jobs, const Stream& stream) {
  launch_batches<DrawJob>(jobs, stream);
}

void drop(const Drop& job, const Stream& stream) {
  launch_batches<DropJob>(std::span(&job, 1), stream);
}

}  // namespace xops::rowwise
