// Rotary position embedding. xops/_ops/rope.py documents the ops.
#include "rowwise/rope.h"

#include "ops/arguments.h"

namespace xops {
namespace {

// Whether the kernel takes these arguments.
bool require_fit(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin) {
  XOPS_REQUIRE(q.dim() == 4 && k.dim() == 4 && cos.dim() == 3);
  const SizesView sizes = q.sizes();
  const int64_t rotary = cos.size(2);
  require_like("k", q, k, {sizes[0], k.size(1), sizes[2], sizes[3]});
  require_beside("cos", q, cos, {cos.size(0) == 1 ? 1 : sizes[0], sizes[2], rotary});
  require_like("sin", cos, sin, cos.sizes());
  XOPS_REQUIRE(rotary % 2 == 0 && rotary <= sizes[3]);
  if (tier_for(q) == Tier::kReference || !kernel_dtype(type_code(cos))) return false;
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
          dtype_of(tensor)};
}

void rotate(const Call& call, const Tensor& q, const Tensor& k, const Tensor& cos,
            const Tensor& sin, const Tensors& to, bool interleaved, bool backward) {
  const SizesView sizes = q.sizes();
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

// It has its heads or its tokens outermost, as `tensor` has.
Tensor new_result_like(Call& call, const Tensor& tensor) {
  const SizesView sizes = tensor.sizes();
  const int64_t heads = sizes[1], tokens = sizes[2], width = sizes[3];
  const bool by_heads = tensor.stride(1) >= tensor.stride(2) || heads == 0;
  return call.new_strided_result(sizes, {heads * tokens * width, by_heads ? tokens * width : width,
                                         by_heads ? width : heads * width, 1});
}

Tensors forward(Tensor q, Tensor k, Tensor cos, Tensor sin, bool interleaved, bool backward) {
  if (!require_fit(q, k, cos, sin)) {
    return run_reference<Tensors>("rope_forward", q, k, cos, sin, interleaved, backward);
  }
  Call call(q);
  const Tensors results{new_result_like(call, q), new_result_like(call, k)};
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
  XOPS_REQUIRE(!repeats_elements(q) && !repeats_elements(k));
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
