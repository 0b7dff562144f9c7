#include "ops/call.h"

#include <algorithm>
#include <numeric>

#include "common/check.h"

namespace xops {
namespace {

constexpr int64_t kCublasBytes = 128 << 20;  // more than a new handle and its workspaces take

int64_t row_count(SizesView sizes) {
  return std::accumulate(sizes.begin(), sizes.end() - 1, int64_t{1}, std::multiplies{});
}

// A tensor's leading dimensions, merged into at most `Levels`, innermost first.
template <int Levels>
struct Leading {
  int64_t sizes[Levels], strides[Levels] = {};
  bool fit = true;

  Leading(SizesView all_sizes, SizesView all_strides) {
    std::ranges::fill(sizes, 1);
    for (int d = std::ssize(all_sizes) - 2, level = 0; d >= 0; --d) {
      if (all_sizes[d] == 1) continue;
      level += sizes[level] > 1 && all_strides[d] != sizes[level] * strides[level];
      if (!(fit = level < Levels)) return;
      if (sizes[level] == 1) strides[level] = all_strides[d];
      sizes[level] *= all_sizes[d];
    }
  }
};

const gemm::Backend& counted_backend(const Tensor& first) {
  const Tier tier = tier_for(first);
  count_call(tier);
  return tier == Tier::kHopper ? gemm::sm90_backend() : gemm::cublas_backend();
}

}  // namespace

TypeCode type_code(const Tensor& tensor) {
  TypeCode type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &type));
  return type;
}

TypeCode type_code(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return aoti_torch_dtype_bfloat16();
    case DType::kFloat16:
      return aoti_torch_dtype_float16();
    case DType::kFloat32:
      return aoti_torch_dtype_float32();
  }
  __builtin_unreachable();
}

std::optional<DType> kernel_dtype(TypeCode type) {
  for (int i = 0; i < kDTypeCount; ++i) {
    if (type == type_code(DType(i))) return DType(i);
  }
  return std::nullopt;
}

DType dtype_of(const Tensor& tensor) {
  const auto dtype = kernel_dtype(type_code(tensor));
  check(dtype.has_value(), "a tensor has a dtype that no kernel takes");
  return *dtype;
}

Tier tier_for(const Tensor& tensor) {
  check(tensor.is_cuda(), "the first tensor is not on a GPU, but another one is");
  const int capability = device_properties(tensor.get_device_index()).capability;
  return choose_tier(capability, kernel_dtype(type_code(tensor))).tier;
}

cudaStream_t current_stream(int device) {
  void* handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &handle));
  return static_cast<cudaStream_t>(handle);
}

int64_t token_count(const Tensor& tensor) { return row_count(tensor.sizes()); }

Sizes with_width(const Tensor& tensor, int64_t width) {
  Sizes sizes = tensor.sizes().vec();
  sizes.back() = width;
  return sizes;
}

Call::Call(const Tensor& first)
    : guard_(first.get_device_index()),
      stream_{device_properties(first.get_device_index())},
      queue(*this, counted_backend(first), stream_, dtype_of(first)) {
  // The guard makes no context current, and the driver cannot encode a TMA descriptor without one.
  stream_.context = current_context(stream_.device);
  stream_.handle = current_stream(stream_.device.index);
  owners_.reserve(32);
  results_.reserve(8);
}

void Call::require_product_sizes(std::initializer_list<int64_t> sizes) const {
  check_limit(std::max(sizes), queue.backend.max_extent, "a matrix dimension",
              queue.backend.max_extent_text);
}

// The stable ABI drops PyTorch's exception. If the cause was a lack of memory, asking for that
// memory fails too, and says so.
void Call::check_torch(int status, const char* action, int64_t bytes) const {
  if (status == AOTI_TORCH_SUCCESS) return;
  check_cuda(cudaGetLastError(), action);
  empty({(bytes + kCublasBytes) / 4}, type_code(DType::kFloat32));
  fail(std::string("PyTorch failed while ") + action);
}

Tensor Call::empty(SizesView sizes, TypeCode type) const {
  thread_local Sizes strides;  // to spare each tensor an allocation on the host
  strides.assign(sizes.size(), 1);
  for (int d = std::ssize(sizes) - 2; d >= 0; --d) strides[d] = strides[d + 1] * sizes[d + 1];
  return empty(sizes, strides, type);
}

Tensor Call::empty(SizesView sizes, SizesView strides, TypeCode type) const {
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), type,
                               aoti_torch_device_type_cuda(), stream_.device.index,
                               &handle) == AOTI_TORCH_SUCCESS) {
    return Tensor(handle);
  }
  // The stable ABI drops the exception. Its opening words are what batch-size finders look for,
  // and what xops._ops.errors turns back into torch.OutOfMemoryError.
  check_cuda(cudaGetLastError(), "allocating memory");
  const int64_t count = sizes.empty() ? 1 : sizes[0] * strides[0];
  const int64_t bytes = count * aoti_torch_dtype_element_size(type);
  throw std::runtime_error("CUDA out of memory. xops tried to allocate " +
                           std::to_string(ceil_div(bytes, 1 << 20)) + " MiB on GPU " +
                           std::to_string(stream_.device.index) + ".");
}

Matrix Call::new_result(SizesView sizes, DType dtype) {
  void* start = results_.emplace_back(empty(sizes, type_code(dtype))).data_ptr();
  if (sizes.empty()) return {start, 1, 1, 1, 1, dtype};
  return {start, row_count(sizes), sizes.back(), sizes.back(), 1, dtype};
}

const Tensor& Call::new_strided_result(SizesView sizes, SizesView strides) {
  return results_.emplace_back(empty(sizes, strides, type_code(dtype())));
}

const Tensor& Call::new_padded_result(SizesView sizes) {
  Sizes wide = sizes.vec();
  wide.back() = padded(sizes.back());
  const Tensor whole = empty(wide, type_code(dtype()));
  if (wide.back() == sizes.back()) return results_.emplace_back(whole);
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(whole.get(), sizes.size(), sizes.data(),
                                                        whole.strides().data(), 0, &handle));
  return results_.emplace_back(handle);
}

Result Call::declare(int index, const char* name, SizesView sizes, DType dtype) {
  declared_.reserve(8);
  declared_.insert(std::ranges::lower_bound(declared_, index, {}, &Declared::index),
                   {index, sizes.vec(), dtype});
  return {name, index, row_count(sizes), sizes.back(), dtype};
}

Call::Declared& Call::declared(int index) {
  return *std::ranges::find(declared_, index, &Declared::index);
}

void* Call::result(int index) {
  Declared& own = declared(index);
  if (!own.tensor) note_owner(own.tensor.emplace(empty(own.sizes, type_code(own.dtype))));
  return own.tensor->data_ptr();
}

Tensors Call::finish() {
  queue.settle();
  for (const Declared& own : declared_) results_.push_back(own.tensor.value());
  return std::move(results_);
}

void* Call::allocate(int64_t bytes) {
  return scratch_.emplace_back(empty({ceil_div(bytes, 4)}, type_code(DType::kFloat32))).data_ptr();
}

void Call::release(void* memory) {
  std::erase_if(scratch_, [&](const Tensor& tensor) { return tensor.data_ptr() == memory; });
}

Matrix Call::view(const Tensor& tensor) {
  const DType dtype = dtype_of(tensor);
  note_owner(tensor);
  const SizesView sizes = tensor.sizes(), strides = tensor.strides();
  if (sizes.empty()) return {tensor.data_ptr(), 1, 1, 1, 1, dtype};
  const Leading<1> leading(sizes, strides);
  if (!leading.fit) return view(contiguous(tensor));
  const int64_t rows = leading.sizes[0], cols = sizes.back();
  return {tensor.data_ptr(), rows, cols, rows == 1 ? cols : leading.strides[0],
          strides.back(),    dtype};
}

NumberedRows Call::rows(const Tensor& tensor) {
  const Leading<3> leading(tensor.sizes(), tensor.strides());
  if (!leading.fit) return this->rows(contiguous(tensor));
  NumberedRows rows{{tensor.data_ptr(), {}, tensor.stride(-1), dtype_of(tensor)},
                    {Divisor(leading.sizes[0]), Divisor(leading.sizes[1])},
                    leading.sizes[1] == 1};
  std::ranges::copy(leading.strides, rows.strides);
  return rows;
}

Tensor Call::copy(const Tensor& tensor) {
  const Tensor& copy = owners_.emplace_back(empty(tensor.sizes(), type_code(tensor)));
  check_torch(aoti_torch_copy_(copy.get(), tensor.get(), false), "copying a tensor");
  return copy;
}

}  // namespace xops
