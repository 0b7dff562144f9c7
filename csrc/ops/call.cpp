#include "ops/call.h"

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <numeric>

#include "common/check.h"
#include "gemm/planner.h"

namespace xops {
namespace {

constexpr int64_t kPoolBytes = 2 << 20;
constexpr int64_t kCublasBytes = 128 << 20;  // more than a new handle and its workspaces take

int32_t shim_dtype(DType dtype) {
  if (dtype == DType::kFloat32) return aoti_torch_dtype_float32();
  return dtype == DType::kFloat16 ? aoti_torch_dtype_float16() : aoti_torch_dtype_bfloat16();
}

Sizes dense_strides(const Sizes& sizes) {
  Sizes strides(sizes.size(), 1);
  for (int d = std::ssize(sizes) - 2; d >= 0; --d) strides[d] = strides[d + 1] * sizes[d + 1];
  return strides;
}

// How many bytes after the tensor's first element `address` lies, if it is in the same storage.
std::optional<int64_t> offset_in(const Tensor& tensor, const void* address) {
  const int64_t offset = static_cast<const char*>(address) - data<char>(tensor);
  if (offset < 0) return std::nullopt;
  int64_t bytes;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  bytes -= tensor.storage_offset() * tensor.element_size();
  return offset < bytes ? std::optional(offset) : std::nullopt;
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
  // The guard makes no context current, and the driver cannot encode a TMA descriptor without one.
  stream_.context = current_context(stream_.device);
  void* handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(stream_.device.index, &handle));
  stream_.handle = static_cast<cudaStream_t>(handle);
  count_call(hopper_ ? Tier::kHopper : Tier::kPortable);
  owners_.reserve(32);
}

void Call::require_product_sizes(std::initializer_list<int64_t> sizes) const {
  if (hopper_)
    check_limit(std::max(sizes), gemm::kMaxExtent, "a matrix dimension", "2^28");
  else
    check_limit(std::max(sizes), INT_MAX - 1, "a matrix dimension", "2^31 - 2");
}

// The stable ABI drops PyTorch's exception. If the cause was a lack of memory, asking for that
// memory fails too, and says so.
void Call::check_torch(int status, const char* action, int64_t bytes) const {
  if (status == AOTI_TORCH_SUCCESS) return;
  check_cuda(cudaGetLastError(), action);
  empty({(bytes + kCublasBytes) / 4}, DType::kFloat32);
  throw std::runtime_error(std::string("xops: PyTorch failed while ") + action);
}

Tensor Call::empty(const Sizes& sizes, DType dtype) const {
  return empty(sizes, dense_strides(sizes), dtype);
}

Tensor Call::empty(const Sizes& sizes, const Sizes& strides, DType dtype) const {
  return allocate(sizes, strides, shim_dtype(dtype));
}

Tensor Call::empty_int32() const { return allocate({}, {}, aoti_torch_dtype_int32()); }

Tensor Call::empty_int64(const Sizes& sizes) const {
  return allocate(sizes, dense_strides(sizes), aoti_torch_dtype_int64());
}

Tensor Call::allocate(const Sizes& sizes, const Sizes& strides, int32_t shim_dtype) const {
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), shim_dtype,
                               aoti_torch_device_type_cuda(), stream_.device.index,
                               &handle) == AOTI_TORCH_SUCCESS) {
    return Tensor(handle);
  }
  // The stable ABI drops the exception. Its opening words are what batch-size finders look for,
  // and what xops._ops.errors turns back into torch.OutOfMemoryError.
  check_cuda(cudaGetLastError(), "allocating memory");
  const int64_t count = sizes.empty() ? 1 : sizes[0] * strides[0];
  const int64_t bytes = count * aoti_torch_dtype_element_size(shim_dtype);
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
  if (pool_ || std::getenv("PYTORCH_NO_CUDA_MEMORY_CACHING")) return;
  pool_ = empty({kPoolBytes / 4}, DType::kFloat32);
  pool_left_ = kPoolBytes;
}

void Call::release(const Matrix& scratch) {
  std::erase_if(kept_, [&](const Tensor& kept) { return kept.data_ptr() == scratch.data; });
}

Matrix Call::view(const Tensor& tensor) {
  const DType dtype = kernel_dtype(tensor.scalar_type()).value();
  note_owner(tensor);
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

Tensor Call::contiguous(const Tensor& tensor) const {
  if (tensor.is_contiguous()) return tensor;
  int32_t dtype;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &dtype));
  const Sizes sizes = sizes_of(tensor);
  const Tensor copy = allocate(sizes, dense_strides(sizes), dtype);
  check_torch(aoti_torch_copy_(copy.get(), tensor.get(), false), "copying a tensor");
  return copy;
}

const Tensor& Call::dense_copy(const Tensor& tensor) {
  return kept_.emplace_back(contiguous(tensor));
}

// A tensor over a bare address would make PyTorch ask the driver which device that is on. During
// the capture of a graph, memory from cudaMallocAsync is on none yet.
Tensor Call::borrow(const Matrix& m, bool as_vector) const {
  const int64_t all_sizes[] = {m.rows, m.cols}, all_strides[] = {m.row_stride, m.col_stride};
  const int64_t dim = 2 - as_vector, *sizes = all_sizes + as_vector,
                *strides = all_strides + as_vector;
  AtenTensorHandle handle;
  if (const auto offset = pool_ ? offset_in(*pool_, m.data) : std::nullopt) {
    TORCH_ERROR_CODE_CHECK(aoti_torch__alloc_from_pool(pool_->get(), *offset, shim_dtype(m.dtype),
                                                       dim, sizes, strides, &handle));
    return Tensor(handle);
  }
  for (const Tensors* tensors : {&kept_, &owners_}) {
    for (const Tensor& owner : *tensors) {
      const auto offset = offset_in(owner, m.data);
      if (!offset || owner.scalar_type() != scalar_type(m.dtype)) continue;
      TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(owner.get(), dim, sizes, strides,
                                                            *offset / size_of(m.dtype), &handle));
      return Tensor(handle);
    }
  }
  throw std::logic_error("xops: a matrix lies in no tensor of this call");
}

}  // namespace xops
