// The loss's kernels that finish a row's softmax, with one block for each slot.
#include <climits>

#include "common/launch.cuh"
#include "rowwise/access.cuh"
#include "rowwise/loss_row.cuh"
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

  // Whether the slot is unused. The weight's gradient may still read its row, which is then zeroed.
  __device__ __forceinline__ bool clear_if_dead() const {
    const int count = c_.in_use.count();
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

  // `top_token` is beyond the vocabulary if no logit is a number.
  __device__ __forceinline__ void set_statistics(const RowSoftmax& softmax, const Peak& peak,
                                                 int top_token, float total) const {
    if (threadIdx.x != 0) return;
    // The top's exponential is computed as it was for the sum, so that its error cancels.
    const float top_loss = peak.top == softmax.label_logit
                               ? softmax.loss()
                               : logf(softmax.sum() / exponential<T>(peak.top - softmax.base));
    const auto& [fields, top_tokens] = c_.tokens.statistics;
    const int t = token(), vocabulary = c_.weight.rows;
    fields[TokenStatistics::kLogProb][t] = -softmax.loss();
    fields[TokenStatistics::kLogSumExp][t] = peak.top + top_loss;
    fields[TokenStatistics::kEntropy][t] = peak.depth + fmaxf(top_loss, 0);
    fields[TokenStatistics::kMeanLogit][t] = total / vocabulary;
    fields[TokenStatistics::kTopLogit][t] = peak.top;
    fields[TokenStatistics::kDepth][t] = peak.depth;
    top_tokens[t] = top_token < vocabulary ? top_token : 0;
  }

  // What multiplies the gradient of the capped logits.
  __device__ __forceinline__ float weight(const Upstream& upstream) const {
    const float own = c_.multiplier * c_.map.scale * upstream.size;
    return c_.mean ? own / *c_.tokens.labelled : own;
  }

  __device__ __forceinline__ int token() const { return c_.tokens.in_slot[c_.in_use.first + slot]; }

 private:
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

  // Reads a vector of logits, and returns its first column. Beyond the row they are minus infinity.
  const auto fetch = [&](int position, float (&z)[kN]) {
    const auto share = Share<kN, int>::template of_row<true>(position, vocabulary);
    const auto raw = share.fetch(start);
#pragma unroll
    for (int i = 0; i < kN; ++i) z[i] = share.col + i < vocabulary ? logit(raw[i]) : -INFINITY;
    return share.col;
  };

  PartialSoftmax own{fmaxf(label_logit, kLeastBase), 0};
  float total = 0;
#pragma unroll 2
  for (int first = threadIdx.x; first * kN < vocabulary; first += kDepth * blockDim.x) {
    float z[kDepth][kN], largest = own.base;
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      const int col = fetch(first + d * blockDim.x, z[d]);
#pragma unroll
      for (int i = 0; i < kN; ++i) {
        if (col + i < vocabulary) total += z[d][i];
        if (col + i == label) z[d][i] = -INFINITY;
        largest = fmaxf(largest, z[d][i]);
      }
    }
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kDepth * kN; ++i) sum += exponential<T>(z[i / kN][i % kN] - largest);
    own = {largest, fmaf(own.sum, exponential<T>(own.base - largest), sum)};
  }
  Team team(blockDim.x);
  const RowSoftmax softmax(join(team, own), label_logit);
  if (c.smoothing > 0 || c.tokens.statistics) total = team.sum(total);
  const float smoothed = c.smoothing > 0 ? c.smoothing * (label_logit - total / vocabulary) : 0;
  row.set_loss(softmax.loss() + smoothed);

  // The forward's peak will not do for a gradient: its logits may have been rounded otherwise.
  Peak peak{};
  if (c.tokens.statistics || c.upstream.are_tilted()) {
    float moment = 0;
    int top_token = INT_MAX;
    for (int position = threadIdx.x; position * kN < vocabulary; position += blockDim.x) {
      float z[kN];
      const int col = fetch(position, z);
#pragma unroll
      for (int i = 0; i < kN; ++i) {
        if (z[i] == softmax.base) top_token = min(top_token, col + i);
        if (col + i != label)
          moment += exponential<T>(z[i] - softmax.base) * below(softmax.base, z[i]);
      }
    }
    peak = Peak::of(softmax, softmax.base, team.sum(moment));
    if (c.tokens.statistics) row.set_statistics(softmax, peak, team.least(top_token), total);
  }
  if (!c.wants_gradient) return;

  row.set_scale(1);
  __syncthreads();  // everyone has read the label's logit
  const Upstream upstream(c.upstream, row.token());
  const Tilt tilt = upstream.tilt(peak);
  const float weight = row.weight(upstream), inverse = 1 / softmax.sum();
  const float floor = c.smoothing / vocabulary;
  const float at_label = upstream.at_label(softmax, peak) * inverse + (c.smoothing - floor);
  map_row<T>(c.logits, row.slot, [&](int col, float raw) {
    const float z = logit(raw);
    const float other = fmaf(exponential<T>(z - softmax.base) * tilted(tilt, z), inverse, -floor);
    const float gradient = (col == label ? at_label : other) * weight;
    return Capped ? gradient * cap.slope(z) : gradient;
  });
}

struct ExponentialParams {
  LossChunk chunk;
  SoftmaxTiles tiles;
  int tile_count;
  Divisor tile_cols;

  template <class Part>
  __device__ __forceinline__ Part of_tile(const Part* parts, int64_t tile) const {
    return parts[int64_t{blockIdx.x} * tile_count + tile];
  }

  // Calls use(fetch(tile)) for each of this thread's tiles, with several of them in flight.
  template <class Fetch, class Use>
  __device__ __forceinline__ void for_each_tile(Fetch fetch, Use use) const {
    constexpr int kDepth = 4;
#pragma unroll 1
    for (int first = threadIdx.x; first < tile_count; first += kDepth * blockDim.x) {
      decltype(fetch(0)) parts[kDepth];
#pragma unroll
      for (int d = 0; d < kDepth; ++d)
        parts[d] = fetch(min(first + d * int(blockDim.x), tile_count - 1));
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        if (first + d * blockDim.x < tile_count) use(parts[d]);
      }
    }
  }
};

// Joins the tiles' statistics. Among equal logits the first is the top.
template <class T>
__device__ __forceinline__ void join_statistics(const ExponentialParams& p, const SlotRow<T>& row,
                                                Team& team, const RowSoftmax& softmax) {
  // The label starts as the top, and the moment is kept relative to the top so far.
  PartialStatistics own{fmaxf(softmax.label_logit, kLeastBase), p.chunk.labels[row.slot], 0, 0};
  float sum = 0;
  struct Parts {
    PartialSoftmax softmax;
    PartialStatistics statistics;
  };
  const auto fetch = [&](int tile) {
    return Parts{p.of_tile(p.tiles.partials, tile), p.of_tile(p.tiles.statistics, tile)};
  };
  p.for_each_tile(fetch, [&](const Parts& parts) {
    const auto& [part, next] = parts;
    const float top = fmaxf(own.top, next.top), factor = expf(part.base - softmax.base);
    own.moment += sum * (top - own.top) + factor * (next.moment + part.sum * (top - next.top));
    own.token = min(own.top == top ? own.token : INT_MAX, next.top == top ? next.token : INT_MAX);
    own.total += next.total;
    own.top = top;
    sum += factor * part.sum;
  });
  const float top = team.max(own.top);
  const auto [moment, total] = team.sum({own.moment + sum * (top - own.top), own.total});
  const int top_token = team.least(own.top == top ? own.token : INT_MAX);
  row.set_statistics(softmax, Peak::of(softmax, top, moment), top_token, total);
}

// The stored row is already the gradient up to a scale, except at the label. So this kernel touches
// one element of it, unless some tile had to take a base of its own, or the scale is too small.
template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    finish_exponentials_kernel(const __grid_constant__ ExponentialParams p) {
  const LossChunk& c = p.chunk;
  await_previous_kernel();
  const SlotRow<T> row(c);
  if (row.clear_if_dead()) return;
  const auto partial = [&](int tile) { return p.of_tile(p.tiles.partials, tile); };
  const float label_logit = c.label_logits[row.slot], usual = fmaxf(label_logit, kLeastBase);

  PartialSoftmax own{usual, 0};
  p.for_each_tile(partial, [&](const PartialSoftmax& next) {
    const float base = fmaxf(own.base, next.base);
    own = {base, own.sum * expf(own.base - base) + next.sum * expf(next.base - base)};
  });
  Team team(kThreads);
  const RowSoftmax softmax(join(team, own), label_logit);
  row.set_loss(softmax.loss());
  if (c.tokens.statistics) join_statistics(p, row, team, softmax);
  if (!c.wants_gradient) return;

  // A power of two, so that it rounds nothing, which brings the row's sum near 1.
  const Upstream upstream(c.upstream, row.token());
  const float weight = row.weight(upstream), sum = softmax.sum();
  const float shrink =
      weight != 0 && fabsf(weight) < kLeastScale * sum ? scalbnf(1, -ilogbf(sum)) : 1;
  if (softmax.base != usual || shrink != 1) {
    map_row<T>(c.logits, row.slot, [&](uint32_t col, float e) {
      return e * shrink * exponential<T>(partial(p.tile_cols.take(col)).base - softmax.base);
    });
    __syncthreads();
  }
  const SoftCap<T> cap(c.map.cap);
  const float at_label = upstream.at_label(softmax, saved_peak(c.upstream, row.token())) * shrink *
                         (cap ? cap.slope(label_logit) : 1);
  const T rounded = from_float<T>(at_label);
  if (threadIdx.x == 0) *c.logits.at<T>(row.slot, c.labels[row.slot]) = rounded;
  // Without a tilt the label's element is the row's largest, so the scale makes up for its
  // rounding.
  const bool makes_up = !c.tilts && at_label < -1e-30f;
  const float scale = weight / (sum * shrink) * (makes_up ? at_label / to_float(rounded) : 1);
  row.set_scale(scale);
  map_row<T>(c.x, row.slot, [&](int, float x) { return x * scale; });
}

void finish_logits(const LossChunk& chunk, const Stream& stream) {
  // Large blocks keep few rows in flight, so that the second pass finds its row in L2.
  const int threads =
      std::min<int64_t>(kLargestBlock, round_up(ceil_div(chunk.logits.cols, 32), 32));
  with_type(chunk.x.dtype, [&]<class T>(T) {
    launch(chunk.map.cap ? finish_logits_kernel<T, true> : finish_logits_kernel<T, false>, chunk,
           {chunk.in_use.size, threads}, stream);
  });
}

void finish_exponentials(const LossChunk& chunk, const SoftmaxTiles& tiles, const Stream& stream) {
  const int count = ceil_div(chunk.weight.rows, tiles.cols);
  check(chunk.x.dtype == DType::kFloat16 || chunk.x.dtype == DType::kBFloat16,
        "exponentials are in bfloat16 or float16");
  const bool half = chunk.x.dtype == DType::kFloat16;
  launch(half ? finish_exponentials_kernel<fp16> : finish_exponentials_kernel<bf16>,
         {chunk, tiles, count, Divisor(tiles.cols)}, {chunk.in_use.size, kThreads}, stream);
}

}  // namespace xops::rowwise
