// The experts' forward for a few tokens, as products of a matrix and a vector. Neighbouring blocks
// have the same rows of their experts, so two choices of one expert meet in L2.
#include "rowwise/experts.cuh"
#include "rowwise/team.cuh"

namespace xops::rowwise {
namespace {

constexpr int kWarps = kThreads / 32;
constexpr int kOutputs = 2;  // of y, for each block

template <class T>
__device__ __forceinline__ const Vector<T, 8>* row_of(const StackedLinear& layer, int expert,
                                                      int row) {
  return reinterpret_cast<const Vector<T, 8>*>(layer.weight.at<T>(row, 0) +
                                               expert * layer.weight_stride);
}

template <class T>
__device__ __forceinline__ float bias_of(const StackedLinear& layer, int expert, int row) {
  return layer.bias ? to_float(*layer.bias.at<T>(expert, row)) : 0;
}

// For values that are read once.
template <class T>
__device__ __forceinline__ Vector<T, 8> streamed(const Vector<T, 8>* place) {
  const uint4 words = __ldcs(reinterpret_cast<const uint4*>(place));
  return {words.x, words.y, words.z, words.w};
}

// A warp has one hidden value of one choice.
template <class T, class Act>
__global__ void __launch_bounds__(kThreads) hidden_kernel(const StreamedExperts a) {
  constexpr int kAtOnce = 4;
  await_previous_kernel();
  const int choice = blockIdx.x % a.choices.count(), h = a.hidden.cols, width = a.x.cols / 8;
  const int unit = blockIdx.x / a.choices.count() * kWarps + threadIdx.x / 32;
  const int expert = expert_of(a.choices, choice, unit == 0 && threadIdx.x == 0);
  const int token = choice / a.choices.per_token();
  if (expert < 0) return;
  const int gate_row = a.gate.interleaved ? 2 * unit : unit,
            up_row = gate_row + (a.gate.interleaved ? 1 : h);
  const auto *gate = row_of<T>(a.gate_up, expert, gate_row),
             *up = row_of<T>(a.gate_up, expert, up_row);
  float2 sums = {};
  for (int first = threadIdx.x % 32; first < width; first += 32 * kAtOnce) {
    Vector<T, 8> gates[kAtOnce], ups[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int index = min(first + 32 * i, width - 1);
      gates[i] = streamed(gate + index);
      ups[i] = streamed(up + index);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const Vector<T, 8> x = eight<T>(a.x, token, min(first + 32 * i, width - 1));
      const float2 more = {add_products(gates[i], x, sums.x), add_products(ups[i], x, sums.y)};
      if (first + 32 * i < width) sums = more;
    }
  }
  sums = Team(32).sum(sums);
  if (threadIdx.x % 32 != 0) return;
  const GatedGrad at =
      clamped_gate<T, Act>(a.gate, 0, sums.x + bias_of<T>(a.gate_up, expert, gate_row),
                           sums.y + bias_of<T>(a.gate_up, expert, up_row));
  *a.hidden.at<T>(choice, unit) = from_float<T>(at.hidden);
}

// A block has a few outputs of one token, and its threads divide the hidden values of all its
// choices.
template <class T>
__global__ void __launch_bounds__(kThreads) output_kernel(const StreamedExperts a) {
  const int token = blockIdx.x % a.y.rows, first_output = blockIdx.x / a.y.rows * kOutputs;
  const int k = a.choices.per_token(), width = a.hidden.cols / 8;
  // The kernel before this one has already waited for the choices.
  float sums[kOutputs] = {};
  for (int first = 0; first < k * width; first += kThreads) {
    const int position = first + threadIdx.x;
    const int choice = token * k + position / width, index = position % width;
    const int expert = position < k * width ? expert_of(a.choices, choice, false) : -1;
    Vector<T, 8> weights[kOutputs];
#pragma unroll
    for (int i = 0; i < kOutputs && expert >= 0; ++i)
      weights[i] = streamed(row_of<T>(a.down, expert, first_output + i) + index);
    // The first weights set out while the hidden values are still being computed.
    if (first == 0) await_previous_kernel();
    if (expert < 0) continue;
    const Vector<T, 8> hidden = eight<T>(a.hidden, choice, index);
    const float score = score_of(a.choices, choice);
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) {
      const float bias = index == 0 ? bias_of<T>(a.down, expert, first_output + i) : 0;
      sums[i] = fmaf(add_products(weights[i], hidden, bias), score, sums[i]);
    }
  }
  Team block(kThreads);
#pragma unroll
  for (int i = 0; i < kOutputs; i += 2) {
    const float2 pair = block.sum({sums[i], sums[i + 1]});
    if (threadIdx.x == 0)
      *reinterpret_cast<uint32_t*>(a.y.at<T>(token, first_output + i)) = pack<T>(pair.x, pair.y);
  }
}

}  // namespace

void stream_experts(const StreamedExperts& args, const Stream& stream) {
  with_16_bit_type(args.x.dtype, [&]<class T>(T) {
    with_activation(args.gate.activation, [&]<class Act>() {
      launch(hidden_kernel<T, Act>, args,
             {args.choices.count() * (args.hidden.cols / kWarps), kThreads}, stream);
    });
    launch(output_kernel<T>, args, {args.y.rows * (args.y.cols / kOutputs), kThreads}, stream);
  });
}

}  // namespace xops::rowwise
