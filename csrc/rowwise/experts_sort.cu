// A stable counting sort of the choices by expert. Each block has a run of them. A first kernel
// counts each run, unless there is only one, and the second places the choices.
#include "rowwise/experts.cuh"

namespace xops::rowwise {
namespace {

constexpr int kSortThreads = kMaxExperts;
constexpr int kMostBlocks = 64;  // each adds up the counts of all

struct SortParams {
  Routing routing;
  int* counts;  // [blocks, experts]
  int run_length;

  __device__ int first() const { return blockIdx.x * run_length; }
  __device__ int end() const { return min(first() + run_length, routing.choices.count()); }
};

// How often this block's run has the thread's expert.
__device__ __forceinline__ int count_run(const SortParams& p, int (&counters)[kMaxExperts]) {
  counters[threadIdx.x] = 0;
  __syncthreads();
  for (int choice = p.first() + threadIdx.x; choice < p.end(); choice += kSortThreads) {
    if (const int expert = expert_of(p.routing.choices, choice, true); expert >= 0)
      atomicAdd(&counters[expert], 1);
  }
  __syncthreads();
  return counters[threadIdx.x];
}

// The sum over the threads before this one. Each use has shared memory of its own.
__device__ __forceinline__ int sum_before(int value, int (&of_warps)[32]) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int other = __shfl_up_sync(~0u, sum, distance);
    if (lane >= distance) sum += other;
  }
  if (lane == 31) of_warps[warp] = sum;
  __syncthreads();
  return sum - value + __reduce_add_sync(~0u, lane < warp ? of_warps[lane] : 0);
}

__global__ void __launch_bounds__(kSortThreads) count_kernel(const SortParams p) {
  __shared__ int counters[kMaxExperts];
  await_previous_kernel();
  const int count = count_run(p, counters), experts = p.routing.groups.count;
  if (threadIdx.x < experts) p.counts[blockIdx.x * experts + threadIdx.x] = count;
}

__global__ void __launch_bounds__(kSortThreads) place_kernel(const SortParams p) {
  __shared__ int next_rows[kMaxExperts], of_warps[1 + RowGroups::kHeights][32];
  const Routing& routing = p.routing;
  const RowGroups& groups = routing.groups;
  const int own = threadIdx.x;  // expert
  await_previous_kernel();

  int total = 0, in_earlier_runs = 0;
  if (gridDim.x == 1) {
    total = count_run(p, next_rows);
  } else if (own < groups.count) {
#pragma unroll 16
    for (int block = 0; block < gridDim.x; ++block) {
      const int count = p.counts[block * groups.count + own];
      total += count;
      if (block < blockIdx.x) in_earlier_runs += count;
    }
  }
  const int first = sum_before(total, of_warps[0]), end = first + total;
  next_rows[own] = first + in_earlier_runs;
  if (blockIdx.x == 0 && own == 0) groups.offsets[0] = 0;
  if (blockIdx.x == 0 && own < groups.count) groups.offsets[own + 1] = end;

#pragma unroll
  for (int h = 0; h < RowGroups::kHeights; ++h) {
    const int height = RowGroups::height(h), count = ceil_div(total, height);
    const int before = sum_before(count, of_warps[1 + h]);
    const RowTiles& list = groups.by_height[h];
    for (int i = blockIdx.x; i < count; i += gridDim.x) {
      const int row = first + i * height;
      list.tiles[before + i] = {own, row, min(row + height, end), count == 1};
    }
    if (blockIdx.x == 0 && own == kSortThreads - 1) *list.count = before + count;
  }

  // The warps take their rows one after the other, which keeps the order.
  for (int round = p.first(); round < p.end(); round += kSortThreads) {
    const int choice = round + threadIdx.x, warps = min(32, ceil_div(p.end() - round, 32));
    const int expert = choice < p.end() ? expert_of(routing.choices, choice, false) : -1;
    const float score = expert >= 0 ? score_of(routing.choices, choice) : 0;
    const unsigned alike = __match_any_sync(~0u, expert);
    const int rank = __popc(alike & ((1u << threadIdx.x % 32) - 1));
    int row = 0;
    for (int warp = 0; warp < warps; ++warp) {
      if (warp == threadIdx.x / 32 && rank == 0 && expert >= 0)
        row = atomicAdd(&next_rows[expert], __popc(alike));
      __syncthreads();
    }
    row = __shfl_sync(~0u, row, __ffs(alike) - 1) + rank;
    if (choice < p.end()) routing.rows[choice] = expert >= 0 ? row : -1;
    if (expert >= 0) {
      routing.tokens[row] = choice / routing.choices.per_token();
      routing.scores[row] = score;
    }
  }
}

}  // namespace

int sort_blocks(int choices) { return std::min(kMostBlocks, ceil_div(choices, kSortThreads)); }

void sort_choices(const Routing& routing, int* counts, const Stream& stream) {
  check(routing.groups.count <= kMaxExperts, "too many experts for the sort");
  const int choices = routing.choices.count(), blocks = sort_blocks(choices);
  const SortParams params{routing, counts, ceil_div(choices, blocks)};
  if (blocks > 1) launch(count_kernel, params, {blocks, kSortThreads}, stream);
  launch(place_kernel, params, {blocks, kSortThreads}, stream);
}

}  // namespace xops::rowwise
