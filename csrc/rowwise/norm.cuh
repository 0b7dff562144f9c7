// How the norm's kernels divide the rows. A team holds its row in registers, a few vectors in each
// member. A row that is too long for that goes in segments, and is read twice.
#pragma once

#include <initializer_list>

#include "common/launch.cuh"
#include "rowwise/norm.h"
#include "rowwise/share.cuh"
#include "rowwise/team.cuh"

namespace xops::rowwise {

inline constexpr int kLargestTeam = 512;  // leaves a thread 128 registers
inline constexpr int kScalarShare = 4;    // each of its elements has an address to keep

template <class T, int Vectors, bool Aligned, bool Segmented>
struct NormConfig {
  using Element = T;
  static constexpr int kN = Aligned ? kWidth<T> : kScalarShare, kVectors = Vectors;
  static constexpr bool kSegmented = Segmented;
  using Raw = Vector<T, kN>;

  static __device__ __forceinline__ int segments(int width) {
    return Segmented ? ceil_div(width, kLargestTeam * Vectors * kN) : 1;
  }

  static __device__ __forceinline__ auto share(const Team& team, int segment, int v, int width) {
    const int position = (segment * Vectors + v) * team.size + team.member;
    return Share<kN, int>::template of_row<Aligned>(position, width);
  }

  static __device__ __forceinline__ void fetch(const NumberedRows& rows, int row, const Team& team,
                                               int segment, int width, Raw (&to)[Vectors]) {
    const T* start = rows.row<T>(row);
#pragma unroll
    for (int v = 0; v < Vectors; ++v)
      to[v] = share(team, segment, v, width).fetch(start, rows.col_stride);
  }

  // What multiplies the share's normalised values.
  static __device__ __forceinline__ void gains(const Norm& norm, const Share<kN, int>& share,
                                               float (&values)[kN]) {
#pragma unroll
    for (float& value : values) value = 1;
    if (!norm.weight) return;
    share.load(norm.weight, values);
#pragma unroll
    for (float& value : values) value += norm.offset;
  }
};

template <class Args>
struct NormParams {
  Args args;
  int team, teams;
  float inverse_width;
};

struct NormLayout {
  struct Preference {
    int threads;        // in a block
    bool most_vectors;  // for each member, or else the fewest, among counts that fit equally well
  };

  bool aligned, segmented;
  int vectors, team, teams;  // for each member, each row and each block

  NormLayout(const Norm& norm, std::initializer_list<const Rows*> others, Preference preference) {
    const int n = 16 / size_of(norm.x.dtype);
    aligned = norm.width % n == 0 && norm.x.aligned(16) &&
              norm.weight.rows_aligned(vector_bytes(n, norm.weight.dtype));
    for (const Rows* other : others) aligned &= other->aligned(16);
    const int shares = ceil_div(norm.width, aligned ? n : kScalarShare);
    // Whichever count leaves the fewest places empty.
    const auto team_for = [&](int count) { return Team::size_for(ceil_div(shares, count)); };
    const int most = aligned ? 4 : 2;
    vectors = most;
    for (int count = most; count >= 2 && team_for(count) <= kLargestTeam; --count) {
      const int places = count * team_for(count) + preference.most_vectors;
      if (places <= vectors * team_for(vectors)) vectors = count;
    }
    segmented = team_for(vectors) > kLargestTeam;
    team = std::min(team_for(vectors), kLargestTeam);
    teams = std::max(1, preference.threads / team);
  }

  int threads() const { return team * teams; }

  template <class Args>
  NormParams<Args> params(const Args& args) const {
    return {args, team, teams, 1.0f / args.width};
  }

  // Calls f with a value of the NormConfig to run.
  template <class F>
  void with_config(DType dtype, F&& f) const {
    with_type(dtype, [&]<class T>(T) {
      if (segmented)
        return aligned ? f(NormConfig<T, 4, true, true>{}) : f(NormConfig<T, 1, false, true>{});
      if (!aligned) return f(NormConfig<T, 2, false, false>{});
      if (vectors == 2) return f(NormConfig<T, 2, true, false>{});
      vectors == 3 ? f(NormConfig<T, 3, true, false>{}) : f(NormConfig<T, 4, true, false>{});
    });
  }
};

}  // namespace xops::rowwise
