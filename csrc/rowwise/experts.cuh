// What the experts' row kernels share.
#pragma once

#undef NDEBUG
#include <cassert>

#include "common/activation.cuh"
#include "common/launch.cuh"
#include "rowwise/access.cuh"
#include "rowwise/experts.h"

namespace xops::rowwise {

template <class F>
void with_16_bit_type(DType dtype, F&& f) {
  check(size_of(dtype) == 2, "the experts' kernels take 16-bit matrices");
  with_type(dtype, [&]<class T>(T value) {
    if constexpr (sizeof(T) == 2) f(value);
  });
}

// The `index`-th eight elements of a row.
template <class T>
__device__ __forceinline__ Vector<T, 8>& eight(const Matrix& matrix, int64_t row, int index) {
  return reinterpret_cast<Vector<T, 8>*>(matrix.at<T>(row, 0))[index];
}

template <class T>
__device__ __forceinline__ float add_products(const Vector<T, 8>& a, const Vector<T, 8>& b,
                                              float sum) {
#pragma unroll
  for (int i = 0; i < 8; ++i) sum = fmaf(a[i], b[i], sum);
  return sum;
}

// -1 for a choice that is skipped. Only one thread may check each choice: if many fail at once, the
// first to stop the kernel can cut off the message.
__device__ __forceinline__ int expert_of(const Choices& choices, int choice, bool checks) {
  const int64_t expert = choices.are_64_bit ? static_cast<const int64_t*>(choices.experts)[choice]
                                            : static_cast<const int*>(choices.experts)[choice];
  const bool expert_is_not_negative = expert >= 0;
  if (checks) assert(expert_is_not_negative);
  return expert_is_not_negative && expert < choices.expert_count ? expert : -1;
}

__device__ __forceinline__ float score_of(const Choices& choices, int choice) {
  float score;
  with_type(choices.scores.dtype, [&]<class T>(T) {
    score = to_float(static_cast<const T*>(choices.scores.data)[choice]);
  });
  return score;
}

__device__ __forceinline__ bool has_gradient(const ExpertGate& form, float value) {
  return form.limit == INFINITY || value < form.limit ||
         (form.limit_has_gradient && value == form.limit);
}

// A NaN passes the clamps and gets no gradient, as in PyTorch.
template <class T, class Act>
__device__ __forceinline__ GatedGrad clamped_gate(const ExpertGate& form, float dhidden, float gate,
                                                  float up) {
  const bool gate_is_cut = gate > form.limit, up_is_cut = fabsf(up) > form.limit;
  const Activated a = Act::template at<T>(form.slope * (gate_is_cut ? form.limit : gate));
  const float value = a.value * (1 / form.slope);
  const float factor = (up_is_cut ? copysignf(form.limit, up) : up) + form.up_offset;
  return {has_gradient(form, gate) ? dhidden * factor * a.slope : 0,
          has_gradient(form, fabsf(up)) ? dhidden * value : 0, value * factor};
}

}  // namespace xops::rowwise
