#include "rowwise/batch.cuh"
#include "rowwise/rowwise.h"

namespace xops::rowwise {

struct CopyJob {
  static constexpr int kWidth = 8;
  Matrix from, to;
  float factor;
  Division<kWidth> division;

  CopyJob() = default;
  explicit CopyJob(const Copy& args)
      : from(args.from), to(args.to), factor(args.factor), division({&to, &from}) {}

  int64_t threads() const { return division.shares(); }

  __device__ void run(int64_t index) const {
    if (index >= division.shares()) return;
    // In a transposing copy, a thread reads whole sectors and a warp writes them.
    const Share<kWidth> share =
        to.row_stride == 1 && to.col_stride > 1
            ? Share<kWidth>{index % to.rows, index / to.rows * kWidth, 1, to.cols, false}
            : division.share(index);
    float values[kWidth] = {};
    if (from) share.load(from, values);
#pragma unroll
    for (float& value : values) value *= factor;
    share.store(to, values);
  }
};

void copy(std::span<const Copy> jobs, const Stream& stream) {
  launch_batches<CopyJob>(jobs, stream);
}

}  // namespace xops::rowwise
