#include "ops/gradients.h"

#include "rowwise/rowwise.h"

namespace xops {
namespace {

constexpr Input kParameters[] = {kW1, kW2, kW3, kB1, kB2, kB3};
bool is_bias(Input input) { return input >= kB1; }

}  // namespace

Gradients::Gradients(Call& call, Request request) : call_(call), request_(std::move(request)) {
  const bool widened = request_.wide_h != request_.h;
  if (request_.chunks == 1 && !widened) return;
  for (const Input input : kParameters) {
    const bool is_float = target_dtype(input) == DType::kFloat32;
    if (!wants(input) || (is_float && !is_bias(input) && !widened)) continue;
    const Sizes shape = sizes(input, request_.wide_h);
    detours_[input] =
        call.scratch(is_bias(input) ? request_.chunks : shape[0], shape.back(), DType::kFloat32);
  }
}

Matrix Gradients::target(Input input, int64_t chunk) {
  if (!detours_[input]) return result(input);
  return is_bias(input) ? detours_[input].slice_rows(chunk, 1) : detours_[input];
}

DType Gradients::target_dtype(Input input) const {
  return detours_[input] ? DType::kFloat32 : result_dtype(input);
}

DType Gradients::result_dtype(Input input) const {
  return request_.in_float & bit(owner(input)) ? DType::kFloat32 : call_.dtype();
}

Tensors Gradients::finish() {
  std::vector<rowwise::Sum> sums;
  for (const Input input : kParameters) {
    const Matrix& from = detours_[input];
    if (!from) continue;
    const Matrix to = result(input);
    const int64_t terms = is_bias(input) ? request_.chunks : 1;
    sums.push_back(
        {from.slice_rows(0, to.rows).slice_cols(0, to.cols), terms, from.row_stride, to});
  }
  rowwise::sum(sums, call_.stream());
  Tensors results;
  for (const OptionalTensor& tensor : tensors_) {
    if (tensor) results.push_back(*tensor);
  }
  return results;
}

Input Gradients::owner(Input input) const {
  return request_.packed && (input == kW2 || input == kB2) ? Input(input - 1) : input;
}

Sizes Gradients::sizes(Input input, int64_t h) const {
  if (input == kX) return request_.x_sizes;
  if (input == kW3) return {request_.o, h};
  if (input == kB3) return {request_.o};
  return is_bias(input) ? Sizes{h} : Sizes{h, request_.x_sizes.back()};
}

Matrix Gradients::result(Input input) {
  if (!wants(input)) return {};
  const Input whole = owner(input);
  const bool halved = request_.packed && (whole == kW1 || whole == kB1);
  const int64_t h = request_.h;
  if (!tensors_[whole])
    tensors_[whole] = call_.empty(sizes(whole, halved ? 2 * h : h), result_dtype(whole));
  const Matrix matrix = call_.view(tensors_[whole]);
  if (!halved) return matrix;
  const int64_t first = input == whole ? 0 : h;
  return is_bias(input) ? matrix.slice_cols(first, h) : matrix.slice_rows(first, h);
}

}  // namespace xops
