#include "rowwise/batch.cuh"
#include "rowwise/rowwise.h"

namespace xops::rowwise {

struct ScaleJob {
  static constexpr int kWidth = 8;
  // Few and long-lived threads, so that a launch with nothing to do ends at once.
  static constexpr int64_t kMostThreads = 1 << 20;
  Scale args;
  Division<kWidth> division;

  ScaleJob() = default;
  explicit ScaleJob(const Scale& scale) : args(scale), division({&args.to, &args.from}) {}

  int64_t threads() const { return std::min(division.shares(), int64_t{kMostThreads}); }

  __device__ void run(int64_t index) const {
    const float factor = *args.factors[0] * *args.factors[1];
    if (factor == 1 && args.from.data == args.to.data) return;
    for (; index < division.shares(); index += kMostThreads) {
      const auto share = division.share(index);
      float values[kWidth];
      share.load(args.from, values);
#pragma unroll
      for (float& value : values) value *= factor;
      share.store(args.to, values);
    }
  }
};

void scale(std::span<const Scale> jobs, const Stream& stream) {
  launch_batches<ScaleJob>(jobs, stream);
}

}  // namespace xops::rowwise
