// Several independent jobs in one launch, each on its own range of blocks.
#pragma once

#include <span>

#include "common/launch.cuh"
#include "rowwise/access.cuh"

namespace xops::rowwise {

template <class Job>
struct Batch {
  static constexpr int kCapacity = 10;
  Job jobs[kCapacity];
  int64_t first_block[kCapacity + 1];
};

// A Job has threads(), and run(index) for each index below that, rounded up to whole blocks.
template <class Job>
__global__ void __launch_bounds__(kThreads) batch_kernel(const __grid_constant__ Batch<Job> batch) {
  int job = 0;
  while (blockIdx.x >= batch.first_block[job + 1]) ++job;
  await_previous_kernel();
  batch.jobs[job].run(thread_index(batch.first_block[job]));
}

template <class Job, class Args>
void launch_batches(std::span<const Args> all, const Stream& stream) {
  Batch<Job> batch{};
  int count = 0;
  for (const Args& args : all) {
    batch.jobs[count] = Job(args);
    const int64_t blocks = ceil_div(batch.jobs[count].threads(), kThreads);
    batch.first_block[count + 1] = batch.first_block[count] + blocks;
    if (++count < Batch<Job>::kCapacity && &args != &all.back()) continue;
    launch(batch_kernel<Job>, batch, {batch.first_block[count], kThreads}, stream);
    count = 0;
  }
}

}  // namespace xops::rowwise
