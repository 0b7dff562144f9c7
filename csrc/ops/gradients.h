// The gated MLP's wanted gradients, and where each step writes its part of them.
#pragma once

#include <array>

#include "ops/call.h"

namespace xops {

enum Input { kX, kW1, kW2, kW3, kB1, kB2, kB3, kInputCount };
constexpr int bit(Input input) { return 1 << input; }

// Each gradient is allocated when a step first asks for it, to keep the peak low.
//
// A parameter's gradient takes a detour through fp32 when there are several chunks of tokens (a
// weight's as a running total, a bias's as one row for each chunk), or when the steps work on a
// widened H.
class Gradients {
 public:
  struct Request {
    Sizes x_sizes;
    int64_t h, o;
    int64_t wide_h;
    int64_t chunks;
    bool packed;  // w2 and b2 are the second halves of w1 and b1, and have no bits of their own
    int wanted, in_float;
  };

  Gradients(Call& call, Request request);

  bool wants(Input input) const { return request_.wanted & bit(owner(input)); }

  // Where the chunk's part of the gradient goes, or nothing. For x, that of all tokens.
  Matrix target(Input input, int64_t chunk);
  DType target_dtype(Input input) const;  // known before anything is allocated

  Tensors finish();

 private:
  Input owner(Input input) const;
  Sizes sizes(Input input, int64_t h) const;
  DType result_dtype(Input input) const;
  Matrix result(Input input);

  Call& call_;
  const Request request_;
  std::array<OptionalTensor, kInputCount> tensors_;
  std::array<Matrix, kInputCount> detours_;
};

}  // namespace xops
