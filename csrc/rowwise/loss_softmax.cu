// The loss's kernels that finish a row's softmax, with one block for each slot.
#include "common/launch.cuh"
#include "common/softmax.cuh"
#include "rowwise/access.cuh"
#include "rowwise/loss.h"
#include "rowwise/team.cuh"

namespace xops::rowwise {

inline constexpr int kLargestBlock = 1024;
// A row's scale multiplies x, and must leave that room in bf16's range.
inline constexpr float kLeastScale = 0x1p-48f;

// Replaces each element of a padded row by f(column, element). The padding goes along.
template <class T, class F>
__device__ __forceinline__ void map_row(const Matrix& m, int row, F&& f) {
  constexpr int kN = kWidth<T>, kDepth = 4;  // vectors that a thread has in flight
  T* const start = m.at<T>(row, 0);
  // From the end, which is what a pass before this one has left in L2.
  const int stride = kDepth * blockDim.x, vectors = ceil_div(m.cols, kN);
#pragma unroll 1
  for (int first = (vectors - 1) / stride * stride; first >= 0; first -= stride) {
    const auto share = [&](int d) {
      return Share<kN, int>::template of_row<true>(first + d * blockDim.x + threadIdx.x, m.cols);
    };
    Vector<T, kN> raw[kDepth];
#pragma unroll
    for (int d = 0; d < kDepth; ++d) raw[d] = share(d).fetch(start);
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      if (!share(d).vector) break;
      float values[kN];
#pragma unroll
      for (int i = 0; i < kN; ++i) values[i] = f(share(d).col + i, raw[d][i]);
      share(d).put(start, Vector<T, kN>::of(values));
    }
  }
}

// A block's row of the chunk.
template <class T>
class SlotRow {
 public:
  __device__ explicit SlotRow(const LossChunk& chunk) : c_(chunk), slot(blockIdx.x) {}

  // Whether the slot is dead. The weight's gradient may still read its row, which is then zeroed.
  __device__ __forceinline__ bool clear_if_dead() const {
    const int count = c_.live.count();
    if (slot < count) return false;
    if (c_.wants_gradient && slot < round_up(max(1, count), c_.granule)) {
      for (const Matrix* m : {&c_.logits, &c_.x}) {
        for (int col = threadIdx.x * kWidth<T>; col < m->cols; col += blockDim.x * kWidth<T>)
          *reinterpret_cast<uint4*>(m->at<T>(slot, col)) = {};
      }
      set_scale(0);
    }
    return true;
  }

  __device__ __forceinline__ void set_loss(float loss) const {
    if (threadIdx.x == 0) c_.tokens.losses[token()] = loss;
  }

  __device__ __forceinline__ void set_scale(float scale) const {
    if (threadIdx.x != 0) return;
    c_.scales[slot] = scale;
    *c_.narrow_scales.at<T>(0, slot) = from_float<T>(scale);
  }

  // What multiplies the gradient of the loss by the capped logits.
  __device__ __forceinline__ float weight() const {
    const float own = c_.multiplier * c_.map.scale * (c_.dlosses ? c_.dlosses[token()] : 1);
    return c_.mean ? own / *c_.tokens.labelled : own;
  }

 private:
  __device__ __forceinline__ int token() const { return c_.tokens.in_slot[c_.live.first + slot]; }

  const LossChunk& c_;

 public:
  const int slot;
};

// Joins the parts that the threads of a block hold.
__device__ __forceinline__ PartialSoftmax join(Team& team, PartialSoftmax own) {
  const float base = team.max(own.base);
  return {base, team.sum(own.sum * expf(own.base - base))};
}

template <class T, bool Capped>
__global__ void __launch_bounds__(kLargestBlock, 1)
    finish_logits_kernel(const __grid_constant__ LossChunk c) {
  constexpr int kN = kWidth<T>, kDepth = 2;
  await_previous_kernel();
  const SlotRow<T> row(c);
  if (row.clear_if_dead()) return;
  const int vocabulary = c.logits.cols, label = c.labels[row.slot];
  const T* const start = c.logits.at<T>(row.slot, 0);
  const SoftCap<T> cap(c.map.cap);
  // Both passes must round a logit alike, so its product is never fused into a later sum.
  const auto logit = [&](float raw) {
    const float scaled = __fmul_rn(raw, c.map.scale);
    return Capped ? cap(scaled) : scaled;
  };
  const float label_logit = logit(to_float(start[label]));

  PartialSoftmax own{kLeastBase, 0};
  float total = 0;
#pragma unroll 2
  for (int first = threadIdx.x; first * kN < vocabulary; first += kDepth * blockDim.x) {
    float z[kDepth * kN], largest = own.base;
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      const auto share = Share<kN, int>::template of_row<true>(first + d * blockDim.x, vocabulary);
      const auto raw = share.fetch(start);
#pragma unroll
      for (int i = 0; i < kN; ++i) {
        const bool exists = share.col + i < vocabulary;
        const float value = z[d * kN + i] = exists ? logit(raw[i]) : -INFINITY;
        if (exists) total += value;
        largest = fmaxf(largest, value);
      }
    }
    float sum = 0;
#pragma unroll
    for (const float value : z) sum += exponential<T>(value - largest);
    own = {largest, fmaf(own.sum, exponential<T>(own.base - largest), sum)};
  }
  Team team(blockDim.x);
  const PartialSoftmax all = join(team, own);
  float loss = (all.base - label_logit) + logf(all.sum);
  if (c.smoothing > 0) loss += c.smoothing * (label_logit - team.sum(total) / vocabulary);
  row.set_loss(loss);
  if (!c.wants_gradient) return;

  row.set_scale(1);
  __syncthreads();  // everyone has read the label's logit
  const float weight = row.weight(), inverse = 1 / all.sum, floor = c.smoothing / vocabulary;
  map_row<T>(c.logits, row.slot, [&](int col, float raw) {
    const float z = logit(raw), wanted = col == label ? floor + (1 - c.smoothing) : floor;
    const float gradient = fmaf(exponential<T>(z - all.base), inverse, -wanted) * weight;
    return Capped ? gradient * cap.slope(z) : gradient;
  });
}

struct ExponentialParams {
  LossChunk chunk;
  const PartialSoftmax* partials;
  int tiles;
  Divisor tile_cols;
};

// The stored row is already the gradient up to a scale, except at the label. So this kernel touches
// one element of it, unless some tile had to take a base of its own, or the scale is too small.
template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    finish_exponentials_kernel(const __grid_constant__ ExponentialParams p) {
  const LossChunk& c = p.chunk;
  await_previous_kernel();
  const SlotRow<T> row(c);
  if (row.clear_if_dead()) return;
  const auto partial = [&](int64_t tile) { return p.partials[tile * c.live.size + row.slot]; };
  const float label_logit = c.label_logits[row.slot], usual = fmaxf(label_logit, kLeastBase);

  PartialSoftmax own{usual, 0};
  for (int tile = threadIdx.x; tile < p.tiles; tile += kThreads) {
    const PartialSoftmax next = partial(tile);
    const float base = fmaxf(own.base, next.base);
    own = {base, own.sum * expf(own.base - base) + next.sum * expf(next.base - base)};
  }
  Team team(kThreads);
  const PartialSoftmax others = join(team, own);
  const float sum = others.sum + expf(label_logit - others.base);
  row.set_loss(others.base == label_logit ? log1pf(others.sum)
                                          : (others.base - label_logit) + logf(sum));
  if (!c.wants_gradient) return;

  // A power of two, so that it rounds nothing, which brings the row's sum near 1.
  const float weight = row.weight();
  const float shrink =
      weight != 0 && fabsf(weight) < kLeastScale * sum ? scalbnf(1, -ilogbf(sum)) : 1;
  if (others.base != usual || shrink != 1) {
    map_row<T>(c.logits, row.slot, [&](uint32_t col, float e) {
      return e * shrink * exponential<T>(partial(p.tile_cols.take(col)).base - others.base);
    });
    __syncthreads();
  }
  const SoftCap<T> cap(c.map.cap);
  const float at_label = -others.sum * shrink * (cap ? cap.slope(label_logit) : 1);
  const T rounded = from_float<T>(at_label);
  if (threadIdx.x == 0) *c.logits.at<T>(row.slot, c.labels[row.slot]) = rounded;
  // The label's element is the row's largest, so the scale makes up for its rounding.
  const float scale =
      weight / (sum * shrink) * (at_label < -1e-30f ? at_label / to_float(rounded) : 1);
  row.set_scale(scale);
  map_row<T>(c.x, row.slot, [&](int, float x) { return x * scale; });
}

void finish_logits(const LossChunk& chunk, const Stream& stream) {
  // Large blocks keep few rows in flight, so that the second pass finds its row in L2.
  const int threads =
      std::min<int64_t>(kLargestBlock, round_up(ceil_div(chunk.logits.cols, 32), 32));
  with_type(chunk.x.dtype, [&]<class T>(T) {
    launch(chunk.map.cap ? finish_logits_kernel<T, true> : finish_logits_kernel<T, false>, chunk,
           {chunk.live.size, threads}, stream);
  });
}

void finish_exponentials(const LossChunk& chunk, const PartialSoftmax* partials, int tile_cols,
                         const Stream& stream) {
  const int tiles = ceil_div(chunk.weight.rows, tile_cols);
  const bool half = chunk.x.dtype == DType::kFloat16;
  launch(half ? finish_exponentials_kernel<fp16> : finish_exponentials_kernel<bf16>,
         {chunk, partials, tiles, Divisor(tile_cols)}, {chunk.live.size, kThreads}, stream);
}

}  // namespace xops::rowwise
