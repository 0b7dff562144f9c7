// The experts' kernels around the products: between tokens and their choices' rows, for the scores'
// and the biases' gradients, and for the biases and gates that no epilogue has.
#include "rowwise/experts.cuh"
#include "rowwise/team.cuh"

namespace xops::rowwise {
namespace {

// A thread has eight columns of one token.
struct MoveParams {
  Routing routing;
  Matrix tokens, rows;
  bool scored;

  XOPS_HOST_DEVICE int64_t threads() const { return tokens.rows * (tokens.cols / 8); }
};

constexpr int kAtOnce = 4;  // choices

// Those of a token's choices from `first` on, and -1 after its last.
__device__ __forceinline__ void find_rows(const Routing& routing, int token, int first,
                                          int (&rows)[kAtOnce]) {
  const int k = routing.choices.per_token();
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i)
    rows[i] = first + i < k ? routing.rows[token * k + first + i] : -1;
}

template <class T>
__device__ __forceinline__ Vector<T, 8> times(const Vector<T, 8>& values, float factor) {
  float products[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) products[i] = values[i] * factor;
  return Vector<T, 8>::of(products);
}

template <class T>
__global__ void __launch_bounds__(kThreads) spread_kernel(const MoveParams p) {
  await_previous_kernel();
  if (thread_index() >= p.threads()) return;
  const int width = p.tokens.cols / 8, token = thread_index() / width,
            index = thread_index() % width;
  const int k = p.routing.choices.per_token();
  const auto values = eight<T>(p.tokens, token, index);
  for (int first = 0; first < k; first += kAtOnce) {
    int rows[kAtOnce];
    find_rows(p.routing, token, first, rows);
#pragma unroll
    for (const int row : rows) {
      if (row < 0) continue;
      eight<T>(p.rows, row, index) = p.scored ? times(values, p.routing.scores[row]) : values;
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) collect_kernel(const MoveParams p) {
  await_previous_kernel();
  if (thread_index() >= p.threads()) return;
  const int width = p.tokens.cols / 8, token = thread_index() / width,
            index = thread_index() % width;
  const int k = p.routing.choices.per_token();
  float sums[8] = {};
  for (int first = 0; first < k; first += kAtOnce) {
    int rows[kAtOnce];
    Vector<T, 8> values[kAtOnce] = {};
    float scores[kAtOnce] = {};
    find_rows(p.routing, token, first, rows);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (rows[i] < 0) continue;
      values[i] = eight<T>(p.rows, rows[i], index);
      scores[i] = p.scored ? p.routing.scores[rows[i]] : 1;
    }
#pragma unroll
    for (int i = 0; i < 8 * kAtOnce; ++i)
      sums[i % 8] = fmaf(values[i / 8][i % 8], scores[i / 8], sums[i % 8]);
  }
  Share<8>{token, 8 * index, 1, 0, true}.store(p.tokens, sums);
}

// A warp has one choice.
template <class T>
__global__ void __launch_bounds__(kThreads) score_gradient_kernel(const ScoreGradients a) {
  await_previous_kernel();
  const Choices& choices = a.routing.choices;
  const int choice = thread_index() / 32, lane = threadIdx.x % 32;
  if (choice >= choices.count()) return;
  const int row = a.routing.rows[choice], token = choice / choices.per_token();
  float sum = row >= 0 && a.sums && lane == 0 ? a.sums[row] : 0;
  if (const Matrix& rest = a.results ? a.results : a.biases; row >= 0 && rest) {
    const int own = a.results ? row : expert_of(choices, choice, false);
#pragma unroll 4
    for (int index = lane; index < rest.cols / 8; index += 32)
      sum = add_products(eight<T>(rest, own, index), eight<T>(a.dy, token, index), sum);
  }
  sum = Team(32).sum(sum);
  if (lane != 0) return;
  with_type(a.dscores.dtype, [&]<class Out>(Out) {
    static_cast<Out*>(a.dscores.data)[choice] = from_float<Out>(sum);
  });
}

struct BiasParams {
  RowTiles tiles;
  Matrix biases, rows;
};

// A block has one tile of rows.
template <class T>
__global__ void __launch_bounds__(kThreads) add_biases_kernel(const BiasParams p) {
  await_previous_kernel();
  if (blockIdx.x >= *p.tiles.count) return;
  const RowTile tile = p.tiles.tiles[blockIdx.x];
  for (int index = threadIdx.x % 32; index < p.rows.cols / 8; index += 32) {
    const auto bias = eight<T>(p.biases, tile.group, index);
#pragma unroll 4
    for (int row = tile.first + threadIdx.x / 32; row < tile.end; row += kThreads / 32) {
      const auto values = eight<T>(p.rows, row, index);
      float sums[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] = values[i] + bias[i];
      eight<T>(p.rows, row, index) = Vector<T, 8>::of(sums);
    }
  }
}

// A block has some columns of one expert. A thread has eight of them, in every kSumParts-th row.
constexpr int kSumColumns = 64, kSumParts = kThreads * 8 / kSumColumns;

struct SumParams {
  Routing routing;
  Matrix values, sums;
  bool of_tokens;

  XOPS_HOST_DEVICE int blocks_per_expert() const { return ceil_div(sums.cols, kSumColumns); }
};

template <class T>
__global__ void __launch_bounds__(kThreads) expert_sum_kernel(const SumParams p) {
  __shared__ float parts[kSumParts][kSumColumns];
  await_previous_kernel();
  const int expert = blockIdx.x / p.blocks_per_expert();
  const int first_column = blockIdx.x % p.blocks_per_expert() * kSumColumns;
  const int part = threadIdx.x * 8 / kSumColumns, own = threadIdx.x * 8 % kSumColumns;
  const int* offsets = p.routing.groups.offsets;
  const int end = first_column + own < p.sums.cols ? offsets[expert + 1] : 0;
  float sums[8] = {};
#pragma unroll 4
  for (int row = offsets[expert] + part; row < end; row += kSumParts) {
    const int source = p.of_tokens ? p.routing.tokens[row] : row;
    const auto values = eight<T>(p.values, source, (first_column + own) / 8);
    const float score = p.of_tokens ? p.routing.scores[row] : 1;
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] = fmaf(values[i], score, sums[i]);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) parts[part][own + i] = sums[i];
  __syncthreads();

  const int column = first_column + threadIdx.x;
  if (threadIdx.x >= kSumColumns || column >= p.sums.cols) return;
  float total = 0;
  for (const auto& of_part : parts) total += of_part[threadIdx.x];
  with_type(p.sums.dtype,
            [&]<class Out>(Out) { *p.sums.at<Out>(expert, column) = from_float<Out>(total); });
}

// A warp has one row.
template <class T, class Act, bool Interleaved>
__global__ void __launch_bounds__(kThreads, 2) gate_kernel(const ExpertGateArgs a) {
  await_previous_kernel();
  const int row = thread_index() / 32, width = a.gate_up.cols / 16;
  if (row >= *a.rows_in_use) return;
  const float score = a.scores ? a.scores[row] : 1;
  float sum = 0;
  for (int index = threadIdx.x % 32; index < width; index += 32) {
    const int places[] = {Interleaved ? 2 * index : index,
                          Interleaved ? 2 * index + 1 : width + index};
    const Vector<T, 8> both[] = {eight<T>(a.gate_up, row, places[0]),
                                 eight<T>(a.gate_up, row, places[1])};
    const auto dhidden = a.dhidden ? eight<T>(a.dhidden, row, index) : Vector<T, 8>{};
    float hidden[8], dboth[2][8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int g = Interleaved ? 2 * i : i, u = g + (Interleaved ? 1 : 8);
      const GatedGrad at =
          clamped_gate<T, Act>(a.gate, dhidden[i] * score, both[g / 8][g % 8], both[u / 8][u % 8]);
      dboth[g / 8][g % 8] = at.dgate;
      dboth[u / 8][u % 8] = at.dup;
      hidden[i] = at.hidden * score;
      sum = fmaf(dhidden[i], at.hidden, sum);
    }
    if (a.hidden) eight<T>(a.hidden, row, index) = Vector<T, 8>::of(hidden);
    if (!a.dgate_up) continue;
#pragma unroll
    for (int i = 0; i < 2; ++i) eight<T>(a.dgate_up, row, places[i]) = Vector<T, 8>::of(dboth[i]);
  }
  if (!a.score_gradients) return;
  sum = Team(32).sum(sum);
  if (threadIdx.x % 32 == 0) a.score_gradients[row] = sum;
}

LaunchShape shape_for(int64_t threads) { return {ceil_div(threads, kThreads), kThreads}; }

}  // namespace

void spread_tokens(const Routing& routing, const Matrix& tokens, bool scored, const Matrix& rows,
                   const Stream& stream) {
  const MoveParams params{routing, tokens, rows, scored};
  with_16_bit_type(rows.dtype, [&]<class T>(T) {
    launch(spread_kernel<T>, params, shape_for(params.threads()), stream);
  });
}

void collect_tokens(const Routing& routing, const Matrix& rows, bool scored, const Matrix& tokens,
                    const Stream& stream) {
  const MoveParams params{routing, tokens, rows, scored};
  with_16_bit_type(rows.dtype, [&]<class T>(T) {
    launch(collect_kernel<T>, params, shape_for(params.threads()), stream);
  });
}

void score_gradients(const ScoreGradients& args, const Stream& stream) {
  with_16_bit_type(args.dy.dtype, [&]<class T>(T) {
    launch(score_gradient_kernel<T>, args, shape_for(32L * args.routing.choices.count()), stream);
  });
}

void add_biases(const RowGroups& groups, const Matrix& biases, const Matrix& rows,
                const Stream& stream) {
  const int height = RowGroups::height(0);
  with_16_bit_type(rows.dtype, [&]<class T>(T) {
    launch(add_biases_kernel<T>, {groups.tiles(height), biases, rows},
           {most_row_tiles(rows.rows, groups.count, height), kThreads}, stream);
  });
}

void sum_by_expert(const Routing& routing, const Matrix& values, bool of_tokens, const Matrix& sums,
                   const Stream& stream) {
  const SumParams params{routing, values, sums, of_tokens};
  with_16_bit_type(values.dtype, [&]<class T>(T) {
    launch(expert_sum_kernel<T>, params, {sums.rows * params.blocks_per_expert(), kThreads},
           stream);
  });
}

void expert_gate(const ExpertGateArgs& args, const Stream& stream) {
  with_16_bit_type(args.gate_up.dtype, [&]<class T>(T) {
    with_activation(args.gate.activation, [&]<class Act>() {
      launch(args.gate.interleaved ? gate_kernel<T, Act, true> : gate_kernel<T, Act, false>, args,
             shape_for(32 * args.gate_up.rows), stream);
    });
  });
}

}  // namespace xops::rowwise
