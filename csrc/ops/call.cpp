#include "ops/call.h"

#include <torch/csrc/stable/ops.h>

#include <cstdlib>
#include <numeric>

#include "common/check.h"

namespace xops {
namespace {

constexpr int64_t kPoolBytes = 2 << 20;

int32_t shim_dtype(DType dtype) {
  if (dtype == DType::kFloat32) return aoti_torch_dtype_float32();
  return dtype == DType::kFloat16 ? aoti_torch_dtype_float16() : aoti_torch_dtype_bfloat16();
}

// A tensor's leading dimensions, merged into at most `Levels`, innermost first.
template <int Levels>
struct Leading {
  int64_t sizes[Levels], strides[Levels] = {};
  bool fit = true;

  explicit Leading(const Tensor& tensor) {
    std::ranges::fill(sizes, 1);
    const auto all_sizes = tensor.sizes(), all_strides = tensor.strides();
    for (int d = std::ssize(all_sizes) - 2, level = 0; d >= 0; --d) {
      if (all_sizes[d] == 1) continue;
      level += sizes[level] > 1 && all_strides[d] != sizes[level] * strides[level];
      if (!(fit = level < Levels)) return;
      if (sizes[level] == 1) strides[level] = all_strides[d];
      sizes[level] *= all_sizes[d];
    }
  }
};

}  // namespace

std::optional<DType> kernel_dtype(ScalarType type) {
  if (type == ScalarType::BFloat16) return DType::kBFloat16;
  if (type == ScalarType::Half) return DType::kFloat16;
  if (type == ScalarType::Float) return DType::kFloat32;
  return std::nullopt;
}

ScalarType scalar_type(DType dtype) {
  if (dtype == DType::kFloat32) return ScalarType::Float;
  return dtype == DType::kFloat16 ? ScalarType::Half : ScalarType::BFloat16;
}

Tier tier_for(const Tensor& tensor) {
  const int capability = device_properties(tensor.get_device_index()).capability;
  return choose_tier(capability, kernel_dtype(tensor.scalar_type())).tier;
}

Sizes sizes_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return {sizes.begin(), sizes.end()};
}

int64_t token_count(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return std::accumulate(sizes.begin(), sizes.end() - 1, int64_t{1}, std::multiplies{});
}

Sizes with_width(const Tensor& tensor, int64_t width) {
  Sizes sizes = sizes_of(tensor);
  sizes.back() = width;
  return sizes;
}

Call::Call(const Tensor& first)
    : guard_(first.get_device_index()),
      stream_{device_properties(first.get_device_index())},
      dtype_(kernel_dtype(first.scalar_type()).value()),
      hopper_(choose_tier(stream_.device.capability, dtype_).tier == Tier::kHopper) {
  // The guard makes no context current on a new thread, such as autograd's, and the driver cannot
  // encode a TMA descriptor without one.
  check_cuda(cudaSetDevice(stream_.device.index), "selecting the GPU");
  void* handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(stream_.device.index, &handle));
  stream_.handle = static_cast<cudaStream_t>(handle);
}

Tensor Call::empty(const Sizes& sizes, DType dtype) const {
  Sizes strides(sizes.size(), 1);
  for (int d = std::ssize(sizes) - 2; d >= 0; --d) strides[d] = strides[d + 1] * sizes[d + 1];
  return empty(sizes, strides, dtype);
}

Tensor Call::empty(const Sizes& sizes, const Sizes& strides, DType dtype) const {
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), shim_dtype(dtype),
                               aoti_torch_device_type_cuda(), stream_.device.index,
                               &handle) == AOTI_TORCH_SUCCESS) {
    return Tensor(handle);
  }
  // The stable ABI drops the exception. Its opening words are what batch-size finders look for,
  // and what xops._ops.errors turns back into torch.OutOfMemoryError.
  check_cuda(cudaGetLastError(), "allocating memory");
  const int64_t bytes = (sizes.empty() ? 1 : sizes[0] * strides[0]) * size_of(dtype);
  throw std::runtime_error("CUDA out of memory. xops tried to allocate " +
                           std::to_string(ceil_div(bytes, 1 << 20)) + " MiB on GPU " +
                           std::to_string(stream_.device.index) + ".");
}

Tensor Call::empty_padded(const Sizes& sizes, DType dtype) const {
  Sizes wide = sizes;
  wide.back() = padded(sizes.back());
  const Tensor whole = empty(wide, dtype);
  if (wide == sizes) return whole;
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(whole.get(), sizes.size(), sizes.data(),
                                                        whole.strides().data(), 0, &handle));
  return Tensor(handle);
}

Matrix Call::scratch(int64_t rows, int64_t cols, DType dtype) {
  const int64_t bytes = round_up(rows * padded(cols) * size_of(dtype), 256);
  void* start = pool_ && bytes <= std::min(pool_left_, kPoolBytes / 4)
                    ? data<char>(*pool_) + (pool_left_ -= bytes)
                    : kept_.emplace_back(empty({rows, padded(cols)}, dtype)).data_ptr();
  return {start, rows, cols, padded(cols), 1, dtype};
}

void Call::pool_scratch() {
  // This is how a memory checker gets to see each allocation.
  static const bool apart = std::getenv("PYTORCH_NO_CUDA_MEMORY_CACHING");
  if (pool_ || apart) return;
  pool_ = empty({kPoolBytes / 4}, DType::kFloat32);
  pool_left_ = kPoolBytes;
}

void Call::release(const Matrix& scratch) {
  std::erase_if(kept_, [&](const Tensor& kept) { return kept.data_ptr() == scratch.data; });
}

Matrix Call::view(const Tensor& tensor) {
  const DType dtype = kernel_dtype(tensor.scalar_type()).value();
  if (tensor.dim() == 0) return {tensor.data_ptr(), 1, 1, 1, 1, dtype};
  const Leading<1> leading(tensor);
  if (!leading.fit) return view(dense_copy(tensor));
  const int64_t rows = leading.sizes[0], cols = tensor.size(-1);
  const int64_t row_stride = rows == 1 ? cols : leading.strides[0];
  return {tensor.data_ptr(), rows, cols, row_stride, tensor.stride(-1), dtype};
}

NumberedRows Call::rows(const Tensor& tensor) {
  const Leading<3> leading(tensor);
  if (!leading.fit) return this->rows(dense_copy(tensor));
  NumberedRows rows{{tensor.data_ptr(), {}, tensor.stride(-1), *kernel_dtype(tensor.scalar_type())},
                    {Divisor(leading.sizes[0]), Divisor(leading.sizes[1])},
                    leading.sizes[1] == 1};
  std::ranges::copy(leading.strides, rows.strides);
  return rows;
}

const Tensor& Call::dense_copy(const Tensor& tensor) {
  kept_.push_back(empty(sizes_of(tensor), *kernel_dtype(tensor.scalar_type())));
  torch::stable::copy_(kept_.back(), tensor);
  return kept_.back();
}

Tensor Call::borrow(const Matrix& m, bool as_vector) const {
  const int64_t sizes[] = {m.rows, m.cols}, strides[] = {m.row_stride, m.col_stride};
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(
      m.data, 2 - as_vector, sizes + as_vector, strides + as_vector, 0, shim_dtype(m.dtype),
      aoti_torch_device_type_cuda(), stream_.device.index, &handle));
  return Tensor(handle);
}

}  // namespace xops
