#include "rowwise/norm.cuh"

namespace xops::rowwise {

template <class Config>
__global__ void __launch_bounds__(kLargestTeam) norm_forward_kernel(const NormParams<NormArgs> p) {
  using T = typename Config::Element;
  using Raw = typename Config::Raw;
  constexpr int kN = Config::kN, kVectors = Config::kVectors;
  const NormArgs& a = p.args;
  Team team(p.team);
  const int row = blockIdx.x * p.teams + team.index;
  const int width = row < a.rows ? a.width : 0, segments = Config::segments(a.width);
  const int64_t offset = int64_t{row} * a.width;
  await_previous_kernel();

  Raw x[kVectors];
  const auto fetch = [&](int segment) {
    Config::fetch(a.x, row, team, segment, width, x);
    if (!a.residual) return;
    Raw residual[kVectors];
    Config::fetch(a.residual, row, team, segment, width, residual);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      float sums[kN];
#pragma unroll
      for (int i = 0; i < kN; ++i) sums[i] = x[v][i] + residual[v][i];
      x[v] = Raw::of(sums);
    }
  };

  float squares = 0;
#pragma unroll 1
  for (int segment = 0; segment < segments; ++segment) {
    fetch(segment);
#pragma unroll
    for (int i = 0; i < kVectors * kN; ++i) squares += x[i / kN][i % kN] * x[i / kN][i % kN];
  }
  const float scale = rsqrtf(team.sum(squares) * p.inverse_width + a.eps);

#pragma unroll 1
  for (int segment = segments - 1; segment >= 0; --segment) {
    if (segment < segments - 1) fetch(segment);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const auto share = Config::share(team, segment, v, width);
      if (a.residual) share.put(static_cast<T*>(a.sum) + offset, x[v]);
      x[v].repack();
      float y[kN];
      Config::gains(a, share, y);
#pragma unroll
      for (int i = 0; i < kN; ++i) y[i] *= x[v][i] * scale;
      share.put(static_cast<T*>(a.y) + offset, Raw::of(y));
    }
  }
}

void norm_forward(const NormArgs& args, const Stream& stream) {
  const NormLayout layout(args, {&args.residual}, {.threads = 128, .most_vectors = false});
  layout.with_config(args.x.dtype, [&]<class Config>(Config) {
    launch(norm_forward_kernel<Config>, layout.params(args),
           {ceil_div(args.rows, layout.teams), layout.threads()}, stream);
  });
}

}  // namespace xops::rowwise
