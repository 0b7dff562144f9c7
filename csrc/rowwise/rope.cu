// A thread rotates one vector's worth of pairs in two heads of one token, or copies one vector of
// what lies beyond the rotary width.
#include "common/launch.cuh"
#include "rowwise/access.cuh"
#include "rowwise/rope.h"

namespace xops::rowwise {

inline constexpr int kHeadsInThread = 2;

enum class Pairs { kHalves, kNeighbours, kUnaligned };

struct RopeParams {
  RopeArgs args;
  int threads, rotating_lanes;
  Divisor lanes, groups, length;  // of a head, of the heads, and of a sample
};

// A thread's N pairs, in two vectors. As halves, those are the pairs' first and second members; as
// neighbours, the earlier and the later pairs. Unaligned pairs are gathered as halves.
template <int N, Pairs Layout>
struct PairShare {
  Share<N, int> share;
  int distance, spread;  // between the two vectors, and between a vector's elements

  __device__ __forceinline__ PairShare(const RopeArgs& a, int lane)
      : share(share.template of_row<Layout != Pairs::kUnaligned>(lane, a.rotary / 2)),
        distance(Layout == Pairs::kNeighbours ? N
                 : a.interleaved              ? 1
                                              : a.rotary / 2),
        spread(a.interleaved ? 2 : 1) {
    if (Layout != Pairs::kUnaligned) share.vector = true;
    if (Layout == Pairs::kNeighbours) share.col *= 2;
  }

  template <class T>
  __device__ __forceinline__ void fetch(const T* row, int64_t stride, Vector<T, N> (&to)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) to[i] = share.fetch(row + i * distance * stride, spread * stride);
  }

  template <class T>
  __device__ __forceinline__ void put(T* row, int64_t stride, const float (&from)[2][N]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      share.put(row + i * distance * stride, Vector<T, N>::of(from[i]), spread * stride);
  }

  // Where the other member of a pair is, with the two vectors counted as one.
  static constexpr int partner(int i) { return i ^ (Layout == Pairs::kNeighbours ? 1 : N); }
};

template <class T, Pairs Layout>
__global__ void __launch_bounds__(kThreads) rope_kernel(const __grid_constant__ RopeParams p) {
  constexpr int kN = kWidth<T>;
  const RopeArgs& a = p.args;
  await_previous_kernel();
  if (thread_index() >= p.threads) return;
  uint32_t lane = thread_index();
  uint32_t group = p.lanes.take(lane), position = p.groups.take(group);
  const uint32_t sample = p.length.take(position);

  // Calls visit(index in the thread, input row, its stride, output row, its stride).
  const auto for_each_head = [&](auto&& visit) {
#pragma unroll
    for (int h = 0; h < kHeadsInThread; ++h) {
      const int both = group * kHeadsInThread + h, of_k = both >= a.heads[0];
      const int head = both - of_k * a.heads[0];
      if (head >= a.heads[of_k]) break;
      const Rows &from = a.from[of_k], &to = a.to[of_k];
      visit(h, from.at<T>(position, head, sample),
            Layout == Pairs::kUnaligned ? from.col_stride : 1, to.at<T>(position, head, sample),
            Layout == Pairs::kUnaligned ? to.col_stride : 1);
    }
  };

  if (lane >= p.rotating_lanes) {
    const auto tail = Share<kN, int>::template of_row<Layout != Pairs::kUnaligned>(
        lane - p.rotating_lanes, a.width - a.rotary);
    return for_each_head([&](int, const T* from, int64_t from_stride, T* to, int64_t to_stride) {
      tail.put(to + a.rotary * to_stride, tail.fetch(from + a.rotary * from_stride, from_stride),
               to_stride);
    });
  }

  const PairShare<kN, Layout> pairs(a, lane);
  Vector<T, kN> x[kHeadsInThread][2];
  for_each_head(
      [&](int h, const T* from, int64_t stride, T*, int64_t) { pairs.fetch(from, stride, x[h]); });

  float own[2 * kN], other[2 * kN];  // an element's factors for itself and for its partner
  with_type(a.cos.dtype, [&]<class Angle>(Angle) {
    Vector<Angle, kN> cos[2], sin[2];
    pairs.fetch(a.cos.at<Angle>(position, 0, sample), a.cos.col_stride, cos);
    pairs.fetch(a.sin.at<Angle>(position, 0, sample), a.sin.col_stride, sin);
#pragma unroll
    for (int i = 0; i < 2 * kN; ++i) {
      const int j = pairs.partner(i);
      const float factor = a.backward ? -sin[j / kN][j % kN] : sin[i / kN][i % kN];
      own[i] = cos[i / kN][i % kN];
      other[i] = i < j ? -factor : factor;
    }
  });

  for_each_head([&](int h, const T*, int64_t, T* to, int64_t stride) {
    float y[2][kN];
#pragma unroll
    for (int i = 0; i < 2 * kN; ++i) {
      const int j = pairs.partner(i);
      y[i / kN][i % kN] = fmaf(x[h][i / kN][i % kN], own[i], x[h][j / kN][j % kN] * other[i]);
    }
    pairs.put(to, stride, y);
  });
}

void rope(const RopeArgs& a, const Stream& stream) {
  with_type(a.from[0].dtype, [&]<class T>(T) {
    constexpr int kN = kWidth<T>;
    const int angle_bytes = vector_bytes(kN, a.cos.dtype);
    bool aligned = a.rotary % (2 * kN) == 0 && a.width % kN == 0 && a.cos.aligned(angle_bytes) &&
                   a.sin.aligned(angle_bytes);
    bool in_place = true;
    for (int i = 0; i < 2; ++i) {
      aligned &= a.heads[i] == 0 || (a.from[i].aligned(16) && a.to[i].aligned(16));
      in_place &= a.from[i].data == a.to[i].data;
    }
    const int rotating = ceil_div(a.rotary / 2, kN);
    const int lanes = rotating + (in_place ? 0 : ceil_div(a.width - a.rotary, kN));
    const int groups = ceil_div(a.heads[0] + a.heads[1], kHeadsInThread);
    const int64_t threads = int64_t{a.batch} * a.length * groups * lanes;
    check_limit(threads, INT_MAX, "the number of threads that q and k need", "2^31 - 1");
    const auto kernel = !aligned        ? rope_kernel<T, Pairs::kUnaligned>
                        : a.interleaved ? rope_kernel<T, Pairs::kNeighbours>
                                        : rope_kernel<T, Pairs::kHalves>;
    launch(kernel, {a, int(threads), rotating, Divisor(lanes), Divisor(groups), Divisor(a.length)},
           {ceil_div(threads, kThreads), kThreads}, stream);
  });
}

}  // namespace xops::rowwise
