// Plain products: a bias, a result in 16 or 32 bits, and the sums of A's rows.
#pragma once

#include "gemm/epilogues/bias.cuh"
#include "gemm/epilogues/staging.cuh"
#include "gemm/mainloop.cuh"
#include "gemm/operands.cuh"

namespace xops::gemm {

template <class T, class Config>
class Epilogue<LinearArgs, T, void, Config> {
  using Out = Outbox<128, 2>;

 public:
  static constexpr int kProblems = kMaxProblems;
  static constexpr int kStagingBytes = Out::kBytes;
  static constexpr bool kCanSumA = true;

  struct Params {
    Operands<Config, 2, 1> operands;
    CUtensorMap out;
    Matrix bias, a_sum;
    int split_rows;
    bool float_out, accumulate;

    void set(const LinearArgs& args, const Grid& grid) {
      for (int t = 0; t < 2 && args.terms[t].a; ++t) {
        operands.set_term(t, args.terms[t].a, {args.terms[t].b});
      }
      out = Out::Box::describe(args.out);
      bias = args.bias;
      a_sum = args.a_sum;
      split_rows = rows_per_split({Config::kM}, grid);
      float_out = args.out.dtype == DType::kFloat32;
      accumulate = args.accumulate;
    }
  };

  __device__ explicit Epilogue(const WarpContext& context) : out_(context.staging) {}

  __device__ __forceinline__ void begin(const Params& p, const WarpTile& tile) {
    if (adds_bias(p, tile)) bias_.fetch(p.bias, tile.col);
  }

  // Every tile of a row would find the same sums, so only the first does.
  static __device__ __forceinline__ bool sums_a(const Params& p, const WarpTile& tile) {
    return p.a_sum && tile.col == 0;
  }

  static __device__ __forceinline__ void store_a_sums(const Params& p, const WarpTile& tile,
                                                      const Accumulator<Config>& acc) {
    // Two lanes store each sum, from their equal columns: with any of the four registers unused,
    // ptxas serialises all WGMMAs of the kernel.
    const bool right = lane_index() & 1, bottom = lane_index() & 2;
#pragma unroll
    for (int m = 0; m < Config::kBlocksM; ++m) {
      const int row = tile.row + 64 * m + 8 * bottom + lane_index() / 4;
      if (row >= p.a_sum.cols) continue;
      const float* s = acc.a_sums[m];
      const float sum = bottom ? (right ? s[3] : s[2]) : (right ? s[1] : s[0]);
      if (p.a_sum.dtype == DType::kFloat32)
        *p.a_sum.template at<float>(tile.split, row) = sum;
      else
        *p.a_sum.template at<T>(tile.split, row) = from_float<T>(sum);
    }
  }

  __device__ __forceinline__ void finish(const Params& p, const WarpTile& tile,
                                         Accumulator<Config>& acc) {
    if (adds_bias(p, tile)) bias_.template add_to<0>(acc.values);
    const int row = tile.row + tile.split * p.split_rows;
    if (p.float_out) {
#pragma unroll
      for (int i = 0; i < Config::kBlocksM * Config::kN; i += 32) {
        const int m = i / Config::kN, col = i % Config::kN;
        out_.store(p.out, row + 64 * m, tile.col + col, &acc.values[m][col / 2], p.accumulate);
      }
    } else {
#pragma unroll
      for (int i = 0; i < Config::kBlocksM * Config::kN; i += 64) {
        const int m = i / Config::kN, col = i % Config::kN;
        Fragment<64> fragment;
        pack_fragment<T>(&acc.values[m][col / 2], fragment);
        out_.store(p.out, row + 64 * m, tile.col + col, fragment);
      }
    }
  }

 private:
  static __device__ __forceinline__ bool adds_bias(const Params& p, const WarpTile& tile) {
    return p.bias && tile.split == 0;
  }

  Out out_;
  Bias<T, Config::kN> bias_;
};

}  // namespace xops::gemm
