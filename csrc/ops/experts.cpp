// xops/_ops/experts.py documents these ops.
#include "layers/experts.h"

#include "ops/linear_arguments.h"

namespace xops {
namespace {

// The inputs that can have a gradient, in the order of `wanted`.
enum Input { kX, kExperts, kScores, kW12, kW3, kB12, kB3, kLoraA12, kLoraB12, kLoraA3, kLoraB3 };
constexpr const char* kGradientNames[] = {"dx",  "",   "dscores", "dw12", "dw3", "db12",
                                          "db3", "dA", "dB",      "dA",   "dB"};

struct LayerTensors {
  const Tensor& weight;
  const OptionalTensor &bias, &a, &b;
};

// What both ops take. The first tensor is x or dy.
struct Arguments {
  const Tensor &first, &experts, &scores;
  LayerTensors gate_up, down;
  int64_t activation;
  const Floats& settings;
  bool interleaved, transposed;

  int64_t count() const { return down.weight.size(0); }
  int64_t inputs(const Tensor& stack) const { return stack.size(transposed ? 1 : 2); }
  int64_t outputs(const Tensor& stack) const { return stack.size(transposed ? 2 : 1); }
  bool has_adapters() const { return gate_up.a || down.a; }

  // The reference tier takes all sizes and dtypes that the kernels do not.
  Tier tier() const {
    XOPS_REQUIRE(first.dim() >= 1 && experts.dim() == first.dim() && settings.size() == 5);
    const Tier own = tier_for(first);
    bool suit = first.numel() > 0 && experts.numel() > 0 && kernel_dtype(type_code(scores)) &&
                own != Tier::kReference && size_of(dtype_of(first)) == 2;
    for (const LayerTensors* layer : {&gate_up, &down}) {
      XOPS_REQUIRE(layer->weight.dim() == 3 && layer->a.has_value() == layer->b.has_value());
      XOPS_REQUIRE(!layer->a || layer->a->dim() == 3);
      const int64_t rank = layer->a ? outputs(*layer->a) : 8;
      for (const int64_t size : {layer->weight.size(1), layer->weight.size(2), rank})
        suit &= size > 0 && size % 8 == 0;
    }
    return suit && count() > 0 && count() <= rowwise::kMaxExperts ? own : Tier::kReference;
  }
};

class Unpacker {
 public:
  Unpacker(Call& call, const Arguments& arguments, GradientFlags flags = {})
      : call_(call), arguments_(arguments), flags_(std::move(flags)) {}

  Experts experts() {
    const Arguments& a = arguments_;
    const Sizes sizes = with_width(a.first, a.experts.size(-1));
    const bool are_64_bit = type_code(a.experts) == type_code(ScalarType::Long);
    require_beside("experts", a.first, a.experts, sizes,
                   type_code(are_64_bit ? ScalarType::Long : ScalarType::Int));
    require_beside("scores", a.first, a.scores, sizes);
    const int64_t d = a.inputs(a.gate_up.weight), h = a.inputs(a.down.weight),
                  o = a.outputs(a.down.weight);
    call_.require_product_sizes({a.experts.numel(), a.count() * std::max({d, 2 * h, o})});
    const Floats& numbers = a.settings;
    return {layer(0, a.gate_up, d, 2 * h, numbers[3]),
            layer(1, a.down, h, o, numbers[4]),
            {to_activation(a.activation), numbers[0] ? float(numbers[0]) : INFINITY,
             float(numbers[1]), float(numbers[2]), a.interleaved},
            {call_.contiguous(a.experts).data_ptr(), are_64_bit,
             call_.view(call_.contiguous(a.scores)), int(a.count())}};
  }

  Result gradient(int input, SizesView sizes, DType dtype) {
    if (input >= std::ssize(flags_.wanted) || !flags_.wanted[input]) return {};
    const bool in_float = input < std::ssize(flags_.in_float) && flags_.in_float[input];
    return call_.declare(input, kGradientNames[input], sizes, in_float ? DType::kFloat32 : dtype);
  }

 private:
  ExpertLinear layer(int index, const LayerTensors& tensors, int64_t inputs, int64_t outputs,
                     float scale) {
    ExpertLinear layer{.scale = scale, .transposed = arguments_.transposed};
    layer.weight = stack(kW12 + index, tensors.weight, outputs, inputs, layer.dweight);
    if (tensors.bias) {
      const std::array sizes{arguments_.count(), outputs};
      require_like(index ? "b3" : "b12", arguments_.first, *tensors.bias, sizes);
      layer.bias = call_.view(addressable(*tensors.bias));
      layer.dbias = gradient(kB12 + index, sizes, call_.dtype());
    }
    if (tensors.a) {
      const int64_t rank = arguments_.outputs(*tensors.a);
      layer.a = stack(kLoraA12 + 2 * index, *tensors.a, rank, inputs, layer.da);
      layer.b = stack(kLoraB12 + 2 * index, *tensors.b, outputs, rank, layer.db);
    }
    return layer;
  }

  gemm::Operand stack(int input, const Tensor& given, int64_t rows, int64_t cols, Result& wanted) {
    if (arguments_.transposed) std::swap(rows, cols);
    const std::array sizes{arguments_.count(), rows, cols};
    require_like(kGradientNames[input] + 1, arguments_.first, given, sizes);
    wanted = gradient(input, sizes, call_.dtype());
    const Tensor tensor = addressable(given);
    call_.note_owner(tensor);
    gemm::Operand first = Matrix{tensor.data_ptr(), rows, cols, tensor.stride(1), 1, call_.dtype()};
    first.group_stride = tensor.stride(0);
    return arguments_.transposed ? first.t() : first;
  }

  // The tensor itself if its rows are contiguous and aligned, and else a copy.
  Tensor addressable(const Tensor& tensor) {
    const SizesView strides = tensor.strides();
    const auto is_aligned = [&](int64_t stride) {
      return stride >= tensor.size(-1) && stride % 8 == 0;
    };
    const bool will_do = strides.back() == 1 &&
                         std::all_of(strides.begin(), strides.end() - 1, is_aligned) &&
                         reinterpret_cast<uintptr_t>(tensor.data_ptr()) % 16 == 0;
    return will_do ? tensor : call_.copy(tensor);
  }

  Call& call_;
  const Arguments& arguments_;
  const GradientFlags flags_;
};

// Streaming reads an expert's weights once for each choice. That beats a sort and a GEMM while few
// choices meet in one expert, and PyTorch's grouped product for somewhat longer.
bool streams(const Arguments& a, Tier tier) {
  const int64_t most = tier == Tier::kHopper ? a.count() / 2 : 2 * a.count();
  return !a.transposed && !a.has_adapters() &&
         (token_count(a.first) == 1 || a.experts.numel() <= most);
}

// Whether the call goes to csrc/layers/experts.cpp, unless it streams.
//
// Off Hopper its products are PyTorch's. Those wait for the GPU and loop over the experts, unless
// they have a kernel. In a CUDA graph or for few rows, the reference kernel has a better way.
bool sorts(const Arguments& a, Tier tier) {
  if (tier != Tier::kPortable) return tier == Tier::kHopper;
  if (a.count() == rowwise::kMaxExperts) return false;  // one more than PyTorch takes
  const int device = a.first.get_device_index(),
            generation = device_properties(device).capability / 10;
  if (dtype_of(a.first) == DType::kBFloat16 && (generation == 9 || generation == 10)) return true;
  cudaStreamCaptureStatus capture;
  check_cuda(cudaStreamIsCapturing(current_stream(device), &capture), "asking about the stream");
  return capture == cudaStreamCaptureStatusNone && a.experts.numel() > a.count();
}

enum Span { kWhole, kToHidden, kFromHidden };
constexpr const char* kForwardNames[] = {"experts_forward", "experts_hidden", "experts_down"};

template <Span Part>
Tensors forward(Tensor x, Tensor experts, Tensor scores, Tensor w12, Tensor w3, OptionalTensor b12,
                OptionalTensor b3, OptionalTensor lora_a12, OptionalTensor lora_b12,
                OptionalTensor lora_a3, OptionalTensor lora_b3, int64_t activation, Floats settings,
                bool interleaved, bool transposed, bool saves) {
  const Arguments arguments{x,
                            experts,
                            scores,
                            {w12, b12, lora_a12, lora_b12},
                            {w3, b3, lora_a3, lora_b3},
                            activation,
                            settings,
                            interleaved,
                            transposed};
  const Tier tier = arguments.tier();
  const bool is_streamed =
      Part == kWhole && tier != Tier::kReference && !saves && streams(arguments, tier);
  if (!is_streamed && !sorts(arguments, tier)) {
    return run_reference<Tensors>(kForwardNames[Part], x, experts, scores, w12, w3, b12, b3,
                                  lora_a12, lora_b12, lora_a3, lora_b3, activation, settings,
                                  interleaved, transposed, saves);
  }
  const int64_t rows = experts.numel(), h = arguments.inputs(w3), k = experts.size(-1);
  XOPS_REQUIRE(x.size(-1) == (Part == kFromHidden ? k * h : arguments.inputs(w12)));
  Call call(x);
  const Experts layer = Unpacker(call, arguments).experts();
  const auto as_hidden = [&](const Matrix& dense) {
    return Matrix{dense.data, rows, h, h, 1, dense.dtype};
  };
  ExpertsForward pass;
  if (Part == kFromHidden)
    pass.hidden = as_hidden(call.view(call.contiguous(x)));
  else
    pass.x = call.view(x);
  if (Part == kToHidden)
    pass.hidden = as_hidden(call.new_result(with_width(x, k * h)));
  else
    pass.y = call.new_result(with_width(x, arguments.outputs(w3)));
  if (saves && pass.x) pass.kept = call.new_result({rows, arguments.outputs(w12)});
  is_streamed ? stream_experts(call.queue, layer, pass.x, pass.y)
              : experts_forward(call.queue, layer, pass);
  return call.finish();
}

template <bool Overwrite>
Tensors backward(OptionalTensor x, Tensor experts, Tensor scores, Tensor w12, Tensor w3,
                 OptionalTensor b12, OptionalTensor b3, OptionalTensor lora_a12,
                 OptionalTensor lora_b12, OptionalTensor lora_a3, OptionalTensor lora_b3,
                 int64_t activation, Floats settings, bool interleaved, bool transposed, Tensor dy,
                 OptionalTensor saved, Flags wanted, Flags in_float, bool limit_has_gradient) {
  const Arguments arguments{dy,
                            experts,
                            scores,
                            {w12, b12, lora_a12, lora_b12},
                            {w3, b3, lora_a3, lora_b3},
                            activation,
                            settings,
                            interleaved,
                            transposed};
  if (!sorts(arguments, arguments.tier())) {
    return run_reference<Tensors>("experts_backward", x, experts, scores, w12, w3, b12, b3,
                                  lora_a12, lora_b12, lora_a3, lora_b3, activation, settings,
                                  interleaved, transposed, dy, saved, wanted, in_float,
                                  limit_has_gradient);
  }
  XOPS_REQUIRE(dy.size(-1) == arguments.outputs(w3));
  const Sizes x_sizes = with_width(dy, arguments.inputs(w12));
  require_like("x", dy, x, x_sizes);
  require_like("saved", dy, saved, {experts.numel(), arguments.outputs(w12)});
  Call call(dy);
  Unpacker unpacker(call, arguments, {std::move(wanted), std::move(in_float)});
  Experts layer = unpacker.experts();
  layer.gate.limit_has_gradient = limit_has_gradient;
  experts_backward(call.queue, layer,
                   {.dy = call.view(dy),
                    .x = call.view(x),
                    .kept = call.view(saved),
                    .may_overwrite = Overwrite,
                    .dx = unpacker.gradient(kX, x_sizes, call.dtype()),
                    .dscores = unpacker.gradient(kScores, scores.sizes(), dtype_of(scores))});
  return call.finish();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(xops, CUDA, m) {
  m.impl("experts_forward", TORCH_BOX(&forward<kWhole>));
  m.impl("experts_hidden", TORCH_BOX(&forward<kToHidden>));
  m.impl("experts_down", TORCH_BOX(&forward<kFromHidden>));
  m.impl("experts_backward", TORCH_BOX(&backward<false>));
  m.impl("experts_backward_", TORCH_BOX(&backward<true>));
}

}  // namespace xops
