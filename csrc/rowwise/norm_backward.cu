// The blocks are persistent, so that each sums its part of the weight's gradient in registers. They
// compute each row's scale again, which costs no traffic and spares the forward an output.
//
// The instructions, not the loads, limit this kernel. So each member takes as many vectors as it
// can, which spreads the cost of a row's addresses and sums, and the gains wait ready-made in
// shared memory.
#include "rowwise/norm.cuh"

namespace xops::rowwise {
namespace {

NormLayout layout_of(const NormGradArgs& args) {
  return {args, {&args.dy, &args.dsum}, {.threads = kLargestTeam, .most_vectors = true}};
}

// One block for each SM, or fewer if that gives them equal parts.
int blocks_for(int rows, const NormLayout& layout, const Device& device) {
  const int turns = ceil_div(rows, layout.teams);
  return ceil_div(turns, ceil_div(turns, device.sm_count));
}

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

// The gains of a member's shares. Those of a segmented row are too many to keep.
template <class Config>
class Gains {
  static constexpr int kN = Config::kN, kQuads = Config::kVectors * kN / 4;

 public:
  static int shared_bytes(int team) { return Config::kSegmented ? 0 : team * kQuads * 16; }

  __device__ Gains(const Norm& norm, const Team& team) : norm_(norm), team_(team) {
    if constexpr (!Config::kSegmented) {
#pragma unroll
      for (int v = 0; v < Config::kVectors; ++v) {
        if (team.index != 0) break;
        float g[kN];
        Config::gains(norm, Config::share(team, 0, v, norm.width), g);
#pragma unroll
        for (int i = 0; i < kN; i += 4) quad(v, i) = {g[i], g[i + 1], g[i + 2], g[i + 3]};
      }
      __syncthreads();
    }
  }

  __device__ __forceinline__ void read(int segment, int v, float (&values)[kN]) const {
    if constexpr (Config::kSegmented) {
      Config::gains(norm_, Config::share(team_, segment, v, norm_.width), values);
    } else {
#pragma unroll
      for (int i = 0; i < kN; i += 4) {
        const float4 q = quad(v, i);
        values[i] = q.x, values[i + 1] = q.y, values[i + 2] = q.z, values[i + 3] = q.w;
      }
    }
  }

 private:
  __device__ __forceinline__ float4& quad(int v, int i) const {
    extern __shared__ float4 quads[];
    return quads[(v * kN + i) / 4 * team_.size + team_.member];
  }

  const Norm& norm_;
  const Team& team_;
};

template <class Config>
__global__ void __launch_bounds__(kLargestTeam, 1)
    norm_backward_kernel(const __grid_constant__ NormParams<NormGradArgs> p) {
  using T = typename Config::Element;
  using Raw = typename Config::Raw;
  constexpr int kN = Config::kN, kVectors = Config::kVectors;
  const NormGradArgs& a = p.args;
  Team team(p.team, Team::kOwnBarrier);
  const int segments = Config::segments(a.width), start = blockIdx.x * p.teams;
  float dweight[kVectors][kN] = {};
  await_previous_kernel();
  const Gains<Config> gains(a, team);

#pragma unroll 1
  for (int first = start; first < a.rows; first += gridDim.x * p.teams) {
    const int row = first + team.index, width = row < a.rows ? a.width : 0;
    Raw x[kVectors], dy[kVectors], dsum[kVectors];
    const auto fetch = [&](int segment) {
      Config::fetch(a.x, row, team, segment, width, x);
      Config::fetch(a.dy, row, team, segment, width, dy);
      if (a.dsum) Config::fetch(a.dsum, row, team, segment, width, dsum);
    };

    float2 sums = {};  // of x^2, and of x times the gradient of its normalised value
#pragma unroll 1
    for (int segment = 0; segment < segments; ++segment) {
      fetch(segment);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        float gain[kN];
        gains.read(segment, v, gain);
#pragma unroll
        for (int i = 0; i < kN; ++i) {
          sums.x += x[v][i] * x[v][i];
          sums.y += x[v][i] * (dy[v][i] * gain[i]);
        }
      }
    }
    sums = team.sum(sums);
    const float scale = width ? rsqrtf(sums.x * p.inverse_width + a.eps) : 0;
    const float mean = sums.y * scale * p.inverse_width;

#pragma unroll 1
    for (int segment = segments - 1; segment >= 0; --segment) {
      if (segment < segments - 1) fetch(segment);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const auto share = Config::share(team, segment, v, width);
        x[v].repack();
        dy[v].repack();
        float dx[kN];
        gains.read(segment, v, dx);
        // A segmented row's part of the gradient waits in memory.
        float* const term = a.dweight.at<float>(blockIdx.x, 0);
        Vector<float, kN> earlier{};
        if (Config::kSegmented && a.dweight && first != start) earlier = share.fetch(term);
#pragma unroll
        for (int i = 0; i < kN; ++i) {
          const float normal = x[v][i] * scale;
          dx[i] = scale * (dy[v][i] * dx[i] - normal * mean);
          dweight[v][i] = (Config::kSegmented ? earlier[i] : dweight[v][i]) + dy[v][i] * normal;
        }
#pragma unroll
        for (int i = 0; i < kN && a.dsum; ++i) dx[i] += dsum[v][i];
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
    share.put(a.dweight.at<float>(blockIdx.x, 0), Vector<float, kN>::of(dweight[v]));
  }
}

int norm_backward_terms(const NormGradArgs& args, const Device& device) {
  return blocks_for(args.rows, layout_of(args), device);
}

void norm_backward(const NormGradArgs& args, const Stream& stream) {
  const NormLayout layout = layout_of(args);
  layout.with_config(args.x.dtype, [&]<class Config>(Config) {
    constexpr auto kernel = norm_backward_kernel<Config>;
    reserve_shared_memory<kernel>(Gains<Config>::shared_bytes(kLargestTeam), stream);
    const int blocks = blocks_for(args.rows, layout, stream.device);
    launch(kernel, layout.params(args),
           {blocks, layout.threads(), Gains<Config>::shared_bytes(layout.team)}, stream);
  });
}

}  // namespace xops::rowwise
