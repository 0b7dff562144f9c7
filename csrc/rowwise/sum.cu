#include "rowwise/batch.cuh"
#include "rowwise/rowwise.h"

namespace xops::rowwise {

struct SumJob {
  static constexpr int kWidth = 4;
  static constexpr int kDepth = 4;  // loads that a thread has in flight
  Sum args;
  Division<kWidth> division;
  int lane_bits = 0;  // 2^lane_bits neighbouring threads divide the terms of one share

  SumJob() = default;
  explicit SumJob(const Sum& sum) : args(sum), division({&args.to, &args.first}) {
    division.aligned &= args.stride % kWidth == 0;
    // At most 16, so that a warp still reads whole 32-byte sectors.
    while (lane_bits < 4 && (args.count >> lane_bits) > kDepth) ++lane_bits;
  }

  int64_t threads() const { return division.shares() << lane_bits; }

  __device__ void run(int64_t index) const {
    const int lanes = 1 << lane_bits;
    const int lane = index & (lanes - 1);
    const bool active = (index >> lane_bits) < division.shares();
    const auto share = division.share(index >> lane_bits);
    float total[kWidth] = {};
    if (args.accumulate && active && lane == 0) share.load(args.to, total);
    for (int64_t term = lane; active && term < args.count; term += kDepth * lanes) {
      float values[kDepth][kWidth] = {};
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        const int64_t next = term + d * lanes;
        if (next < args.count) share.load<float>(args.first, values[d], next * args.stride);
      }
#pragma unroll
      for (int i = 0; i < kDepth * kWidth; ++i) total[i % kWidth] += values[i / kWidth][i % kWidth];
    }
    for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
      for (float& value : total) value += __shfl_xor_sync(~0u, value, distance);
    }
    if (active && lane == 0) share.store(args.to, total);
  }
};

void sum(std::span<const Sum> jobs, const Stream& stream) { launch_batches<SumJob>(jobs, stream); }

}  // namespace xops::rowwise
