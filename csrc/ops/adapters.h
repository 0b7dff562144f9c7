// The low-rank adapters of a call, as arguments. xops/_ops/adapters.py documents them.
#pragma once

#include <span>

#include "ops/call.h"

namespace xops {

using Floats = std::vector<double>;

// Each op has an input, three weights and three biases. The factors' gradients come after theirs.
inline constexpr int kProjections = 3, kFirstFactorBit = 1 + 2 * kProjections;

struct Adapter {
  Tensor a, b;  // [rank, inputs] and [outputs, rank]
  int projection;
  uint32_t stream, threshold;  // of its mask
  float scale;
  int64_t rank;
  int64_t first, end;  // its columns of u, padded to whole steps of the GEMM
  bool wants_a, wants_b;
};

class Adapters {
 public:
  Adapters(const Tensor& first, const Floats& settings, const OptionalTensor& seed,
           const Tensors& factors, int64_t wanted = 0);

  explicit operator bool() const { return !all_.empty(); }
  int64_t width() const { return all_.empty() ? 0 : all_.back().end; }  // of u
  const int64_t* seed() const { return seed_; }

  // Those of `count` projections.
  std::span<const Adapter> of(int projection, int count = 1) const;

  // A size of kUnused is one that the call does not depend on.
  static constexpr int64_t kUnused = -1;
  void require_fit(int projection, int64_t outputs, int64_t inputs) const;

  // The bits of the weights and biases whose gradients need the same values as the wanted factors'.
  int needs() const;

 private:
  std::vector<Adapter> all_;
  const int64_t* seed_ = nullptr;
};

}  // namespace xops
