// Rotary position embedding. xops/_ops/rope.py documents the ops.
#include "rowwise/rope.h"

#include "ops/arguments.h"

namespace xops {
namespace {

// Whether the kernel takes these arguments.
bool require_fit(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin) {
  require(q.dim() == 4 && k.dim() == 4 && cos.dim() == 3);
  const Sizes sizes = sizes_of(q);
  const int64_t rotary = cos.size(2);
  require_like(q, k, {sizes[0], k.size(1), sizes[2], sizes[3]});
  require_beside(q, cos, {cos.size(0) == 1 ? 1 : sizes[0], sizes[2], rotary});
  require_like(cos, sin, sizes_of(cos));
  require(rotary % 2 == 0 && rotary <= sizes[3]);
  if (tier_for(q) == Tier::kReference || !kernel_dtype(cos.scalar_type())) return false;
  check_limit(std::max(std::ranges::max(sizes), k.size(1)), kMaxRowExtent, "a dimension of q or k",
              "2^30 - 1");
  return rotary > 0 && q.numel() + k.numel() > 0;
}

// A tensor [B, heads, S, width], or [B, S, width] for all heads.
Rows rows_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  const auto stride = [&](size_t d) { return sizes[d] > 1 ? strides[d] : 0; };
  return {tensor.data_ptr(),
          {stride(sizes.size() - 2), sizes.size() == 4 ? stride(1) : 0, stride(0)},
          strides.back(),
          kernel_dtype(tensor.scalar_type()).value()};
}

void rotate(const Call& call, const Tensor& q, const Tensor& k, const Tensor& cos,
            const Tensor& sin, const Tensors& to, bool interleaved, bool backward) {
  const Sizes sizes = sizes_of(q);
  rowwise::rope({{rows_of(q), rows_of(k)},
                 {rows_of(to[0]), rows_of(to[1])},
                 {int(sizes[1]), int(k.size(1))},
                 rows_of(cos),
                 rows_of(sin),
                 int(sizes[0]),
                 int(sizes[2]),
                 int(sizes[3]),
                 int(cos.size(2)),
                 interleaved,
                 backward},
                call.stream());
}

Tensor empty_alike(const Call& call, const Tensor& tensor) {
  const Sizes sizes = sizes_of(tensor);
  if (tensor.stride(1) >= tensor.stride(2) || sizes[1] == 0) return call.empty(sizes, call.dtype());
  const int64_t token = sizes[1] * sizes[3];
  return call.empty(sizes, {sizes[2] * token, sizes[3], token, 1}, call.dtype());
}

Tensors forward(Tensor q, Tensor k, Tensor cos, Tensor sin, bool interleaved, bool backward) {
  if (!require_fit(q, k, cos, sin)) {
    return run_reference<Tensors>("rope_forward", q, k, cos, sin, interleaved, backward);
  }
  const Call call(q);
  const Tensors results{empty_alike(call, q), empty_alike(call, k)};
  rotate(call, q, k, cos, sin, results, interleaved, backward);
  return results;
}

bool repeats_elements(const Tensor& tensor) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] > 1 && strides[d] == 0) return true;
  }
  return false;
}

void forward_in_place(Tensor q, Tensor k, Tensor cos, Tensor sin, bool interleaved) {
  const bool fused = require_fit(q, k, cos, sin);
  require(!repeats_elements(q) && !repeats_elements(k));
  // Where k is q, both results have to be computed before either is written.
  if (!fused || q.data_ptr() == k.data_ptr()) {
    return run_reference<void>("rope_forward_", q, k, cos, sin, interleaved);
  }
  rotate(Call(q), q, k, cos, sin, {q, k}, interleaved, false);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(xops, CUDA, m) {
  m.impl("rope_forward", TORCH_BOX(&forward));
  m.impl("rope_forward_", TORCH_BOX(&forward_in_place));
}

}  // namespace xops
