// The blocks are persistent, so that each sums its part of the weight's gradient in registers. They
// compute each row's scale again, which costs no traffic and spares the forward an output.
#include "rowwise/norm.cuh"

namespace xops::rowwise {
namespace {

NormLayout layout_of(const NormGradArgs& args) { return {args, {&args.dy, &args.dsum}}; }

}  // namespace

// Adds up the values of a block's teams, into the first team.
template <int N>
__device__ __forceinline__ void join_teams(const Team& team, int teams, float (&values)[N]) {
  __shared__ float exchange[N][kLargestTeam];
#pragma unroll 1
  for (int left = teams; left > 1; left = ceil_div(left, 2)) {
    const int half = ceil_div(left, 2);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; ++i) exchange[i][threadIdx.x] = values[i];
    __syncthreads();
    if (team.index + half >= left) continue;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += exchange[i][threadIdx.x + half * team.size];
  }
}

template <class Config>
__global__ void __launch_bounds__(kLargestTeam)
    norm_backward_kernel(const NormParams<NormGradArgs> p) {
  using T = typename Config::Element;
  using Raw = typename Config::Raw;
  constexpr int kN = Config::kN, kVectors = Config::kVectors;
  const NormGradArgs& a = p.args;
  Team team(p.team);
  const int segments = Config::segments(a.width), start = blockIdx.x * p.teams;
  float* const term = a.dweight.at<float>(blockIdx.x, 0);
  float dweight[kVectors][kN] = {};
  await_previous_kernel();

#pragma unroll 1
  for (int first = start; first < a.rows; first += gridDim.x * p.teams) {
    const int row = first + team.index, width = row < a.rows ? a.width : 0;
    Raw x[kVectors], dy[kVectors], dsum[kVectors];
    const auto fetch = [&](int segment) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const auto share = Config::share(team, segment, v, width);
        x[v] = share.fetch(a.x.row<T>(row), a.x.col_stride);
        dy[v] = share.fetch(a.dy.row<T>(row), a.dy.col_stride);
        const auto of_sum = Config::share(team, segment, v, a.dsum ? width : 0);
        dsum[v] = of_sum.fetch(a.dsum.row<T>(row), a.dsum.col_stride);
      }
    };

    float2 sums = {};  // of x^2, and of x times the gradient of its normalised value
#pragma unroll 1
    for (int segment = 0; segment < segments; ++segment) {
      fetch(segment);
      if (const int next = row + gridDim.x * p.teams; p.prefetch && next < a.rows) {
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
          const auto share = Config::share(team, segment, v, width);
          if (!share.vector) continue;
          asm volatile("prefetch.global.L2 [%0];" ::"l"(a.x.row<T>(next) + share.col));
          asm volatile("prefetch.global.L2 [%0];" ::"l"(a.dy.row<T>(next) + share.col));
        }
      }
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        float gains[kN];
        Config::gains(a, Config::share(team, segment, v, width), gains);
#pragma unroll
        for (int i = 0; i < kN; ++i) {
          sums.x += x[v][i] * x[v][i];
          sums.y += x[v][i] * (dy[v][i] * gains[i]);
        }
      }
    }
    sums = team.sum(sums);
    const float scale = width ? rsqrtf(sums.x / a.width + a.eps) : 0;
    const float mean = sums.y * scale / a.width;

#pragma unroll 1
    for (int segment = segments - 1; segment >= 0; --segment) {
      if (segment < segments - 1) fetch(segment);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const auto share = Config::share(team, segment, v, width);
        x[v].repack();
        dy[v].repack();
        float dx[kN];
        Config::gains(a, share, dx);
        // A segmented row's part of the gradient waits in memory.
        Vector<float, kN> earlier{};
        if (Config::kSegmented && a.dweight && first != start) earlier = share.fetch(term);
#pragma unroll
        for (int i = 0; i < kN; ++i) {
          const float normal = x[v][i] * scale;
          dx[i] = scale * (dy[v][i] * dx[i] - normal * mean) + dsum[v][i];
          dweight[v][i] = (Config::kSegmented ? earlier[i] : dweight[v][i]) + dy[v][i] * normal;
        }
        if (a.dx) share.put(static_cast<T*>(a.dx) + int64_t{row} * a.width, Raw::of(dx));
        if (Config::kSegmented && a.dweight) share.put(term, earlier.of(dweight[v]));
      }
    }
  }

#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (Config::kSegmented || !a.dweight) break;
    join_teams(team, p.teams, dweight[v]);
    const auto share = Config::share(team, 0, v, team.index == 0 ? a.width : 0);
    share.put(term, Vector<float, kN>::of(dweight[v]));
  }
}

int norm_backward_terms(const NormGradArgs& args, const Device& device) {
  const NormLayout layout = layout_of(args);
  int resident = 0;
  layout.with_config(args.x.dtype, [&]<class Config>(Config) {
    static const int registers = registers_of(norm_backward_kernel<Config>);
    resident = std::max(1, kRegistersInSm / round_up(registers, 8) / layout.threads());
  });
  resident = std::min(resident, knob("XT", 4096) / layout.threads());
  // Equal parts, and no more blocks than run at once.
  const int turns = ceil_div(args.rows, layout.teams);
  return ceil_div(turns, ceil_div(turns, resident * device.sm_count));
}

void norm_backward(const NormGradArgs& args, const Stream& stream) {
  const NormLayout layout = layout_of(args);
  layout.with_config(args.x.dtype, [&]<class Config>(Config) {
    launch(norm_backward_kernel<Config>, {args, layout.team, layout.teams},
           {norm_backward_terms(args, stream.device), layout.threads()}, stream);
  });
}

}  // namespace xops::rowwise
