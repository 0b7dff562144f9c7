// The loss's kernels that move between tokens and slots.
#undef NDEBUG
#include <cassert>

#include "common/launch.cuh"
#include "rowwise/access.cuh"
#include "rowwise/loss_row.cuh"
#include "rowwise/team.cuh"

namespace xops::rowwise {

inline constexpr int kLoneBlock = 1024;  // the threads of a kernel that has one block

struct SortParams {
  Tokens tokens;
  int64_t ignore_index;
  int vocabulary;
};

// Labelled tokens keep their order, and the others fill the slots from the end.
__global__ void __launch_bounds__(kLoneBlock) sort_kernel(const SortParams p) {
  const Tokens& tokens = p.tokens;
  __shared__ int in_warp[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  await_previous_kernel();
  int so_far = 0;
  for (int first = 0; first < tokens.count; first += kLoneBlock) {
    const int token = first + threadIdx.x;
    const int64_t label = token < tokens.count ? tokens.targets[token] : p.ignore_index;
    const bool label_is_in_the_vocabulary = label >= 0 && label < p.vocabulary;
    assert(label == p.ignore_index || label_is_in_the_vocabulary);
    const bool labelled = label != p.ignore_index && label_is_in_the_vocabulary;
    const unsigned votes = __ballot_sync(~0u, labelled);
    if (lane == 0) in_warp[warp] = __popc(votes);
    __syncthreads();
    const int before = so_far + __reduce_add_sync(~0u, lane < warp ? in_warp[lane] : 0) +
                       __popc(votes & ((1u << lane) - 1));
    so_far += __syncthreads_count(labelled);
    if (token >= tokens.count) continue;
    tokens.in_slot[labelled ? before : tokens.count - 1 - (token - before)] = token;
    if (labelled) continue;
    tokens.losses[token] = 0;
    if (!tokens.statistics) continue;
#pragma unroll
    for (float* field : tokens.statistics.fields) field[token] = 0;
    tokens.statistics.top_tokens[token] = 0;
  }
  if (threadIdx.x == 0) *tokens.labelled = so_far;
}

__global__ void __launch_bounds__(kLoneBlock) total_kernel(const TotalArgs a) {
  await_previous_kernel();
  double own = 0;
  for (int t = threadIdx.x; t < a.tokens.count; t += kLoneBlock) own += a.tokens.losses[t];
  const float sum = Team(kLoneBlock).sum(float(own));
  if (threadIdx.x != 0) return;
  const int divisor = a.mean ? *a.tokens.labelled : 1;
  if (a.loss) *a.loss = sum / divisor;
  *a.factor = a.pending ? a.pending / max(1, divisor) : 1;
}

template <class T>
__global__ void __launch_bounds__(kThreads) gather_kernel(const LossChunk c) {
  await_previous_kernel();
  const int slot = blockIdx.x;
  if (slot >= c.in_use.count()) return;
  const int token = c.tokens.in_slot[c.in_use.first + slot], label = c.tokens.targets[token];
  float dot = 0;
  for (int position = threadIdx.x; position < ceil_div(c.x.cols, 8); position += kThreads) {
    const auto share = Share<8, int>::of_row<false>(position, c.x.cols);
    const auto x = share.fetch(c.all_x.at<T>(token, 0), c.all_x.col_stride);
    Vector<T, 8> weight{};
    if (c.label_logits) weight = share.fetch(c.weight.at<T>(label, 0), c.weight.col_stride);
    share.put(c.x.at<T>(slot, 0), x);
#pragma unroll
    for (int i = 0; i < 8; ++i) dot += x[i] * weight[i];
  }
  if (threadIdx.x == 0) c.labels[slot] = label;
  if (!c.label_logits) return;
  dot = Team(kThreads).sum(dot);
  if (threadIdx.x != 0) return;
  const float logit = (dot + (c.bias ? to_float(*c.bias.at<T>(0, label)) : 0)) * c.map.scale;
  const SoftCap<T> cap(c.map.cap);
  c.label_logits[slot] = cap ? cap(logit) : logit;
  if (c.tilts) c.tilts[slot] = Upstream(c.upstream, token).tilt(saved_peak(c.upstream, token));
}

struct ScatterParams {
  const int* in_slot;
  RowsInUse in_use;
  const float* scales;
  Matrix rows, dx;
  bool aligned;
};

__global__ void __launch_bounds__(kThreads) scatter_kernel(const ScatterParams p) {
  await_previous_kernel();
  const int slot = blockIdx.x, token = p.in_slot[p.in_use.first + slot];
  const bool is_live = slot < p.in_use.count();
  const float scale = is_live ? p.scales[slot] : 0;
  for (int position = threadIdx.x; position < ceil_div(p.dx.cols, 8); position += kThreads) {
    auto share = p.aligned ? Share<8, int>::of_row<true>(position, p.dx.cols)
                           : Share<8, int>::of_row<false>(position, p.dx.cols);
    float values[8] = {};
    share.row = slot;
    if (is_live) share.load<float>(p.rows, values);
#pragma unroll
    for (float& value : values) value *= scale;
    share.row = token;
    share.store(p.dx, values);
  }
}

void sort_tokens(const Tokens& tokens, int64_t ignore_index, int vocabulary, const Stream& stream) {
  launch(sort_kernel, {tokens, ignore_index, vocabulary}, {1, kLoneBlock}, stream);
}

void total_loss(const TotalArgs& args, const Stream& stream) {
  launch(total_kernel, args, {1, kLoneBlock}, stream);
}

void gather_tokens(const LossChunk& chunk, const Stream& stream) {
  with_type(chunk.x.dtype, [&]<class T>(T) {
    launch(gather_kernel<T>, chunk, {chunk.in_use.size, kThreads}, stream);
  });
}

void scatter_tokens(const LossChunk& c, const Matrix& rows, const Matrix& dx,
                    const Stream& stream) {
  launch(scatter_kernel, {c.tokens.in_slot, c.in_use, c.scales, rows, dx, dx.cols % 8 == 0},
         {c.in_use.size, kThreads}, stream);
}

}  // namespace xops::rowwise
