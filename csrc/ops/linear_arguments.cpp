#include "ops/linear_arguments.h"

#include <numeric>

namespace xops {
namespace {

struct Settings {  // of one adapter
  double layer, stream, threshold, scale;
};
constexpr size_t kSettings = sizeof(Settings) / sizeof(double);
constexpr size_t kMostInLayer = gemm::kMaxMasks / kMaxLayers;

constexpr const char *kWeights[] = {"w1", "w2", "w3"}, *kDWeights[] = {"dw1", "dw2", "dw3"};
constexpr const char *kBiases[] = {"b1", "b2", "b3"}, *kDBiases[] = {"db1", "db2", "db3"};

bool is_set(const Flags& flags, size_t input) { return input < flags.size() && flags[input]; }

}  // namespace

LinearArguments::LinearArguments(Call& call, const Tensor& first, const LoraArguments& lora,
                                 size_t layer_count, GradientFlags flags)
    : call_(call), first_(first), flags_(std::move(flags)) {
  const auto& [settings, seed, factors] = lora;
  const size_t count = factors.size() / 2;
  XOPS_REQUIRE(factors.size() == 2 * count && settings.size() == kSettings * count);
  if (seed) require_beside("seed", first, *seed, {}, type_code(ScalarType::Long));
  adapters_.reserve(count);
  for (size_t i = 0, previous = 0; i < count; ++i) {
    const Tensor &a = factors[2 * i], &b = factors[2 * i + 1];
    const double* numbers = &settings[kSettings * i];
    const Settings own{numbers[0], numbers[1], numbers[2], numbers[3]};
    XOPS_REQUIRE(own.layer >= previous && own.layer < layer_count);
    XOPS_REQUIRE(++counts_[previous = own.layer] <= kMostInLayer);
    XOPS_REQUIRE(seed || own.threshold == 0);
    XOPS_REQUIRE(a.dim() == 2 && b.dim() == 2 && a.size(0) > 0);
    const SizesView a_sizes = a.sizes();
    const std::array b_sizes{b.size(0), a_sizes[0]};
    require_beside("an adapter's a", first, a, a_sizes);
    require_beside("an adapter's b", first, b, b_sizes);
    Adapter adapter{.a = call.view(a),
                    .b = call.view(b),
                    .scale = float(own.scale),
                    .seed = seed ? data<int64_t>(*seed) : nullptr,
                    .stream = uint32_t(own.stream),
                    .threshold = uint32_t(own.threshold),
                    .first = u_width(),
                    .end = u_width() + round_up(a_sizes[0], gemm::kRankStep)};
    adapter.da = gradient(kFirstFactor + 2 * i, "dA", a_sizes, adapter.a.dtype);
    adapter.db = gradient(kFirstFactor + 2 * i + 1, "dB", b_sizes, adapter.b.dtype);
    adapters_.push_back(adapter);
  }
}

Result LinearArguments::gradient(size_t input, const char* name, SizesView sizes, DType dtype) {
  if (!is_set(flags_.wanted, input)) return {};
  if (std::ranges::count(sizes, kUnknown)) fail(std::string(name) + " needs a tensor that is None");
  return call_.declare(input, name, sizes,
                       is_set(flags_.in_float, input) ? DType::kFloat32 : dtype);
}

Linear LinearArguments::without_adapters(int index, const OptionalTensor& weight,
                                         const OptionalTensor& bias, int64_t inputs,
                                         int64_t outputs) {
  const std::array weight_sizes{outputs, inputs};
  const std::array bias_sizes{outputs};
  require_like(kWeights[index], first_, weight, weight_sizes);
  require_like(kBiases[index], first_, bias, bias_sizes);
  return {.inputs = inputs,
          .outputs = outputs,
          .weight = call_.view(weight),
          .bias = call_.view(bias),
          .dweight = gradient(kFirstWeight + index, kDWeights[index], weight_sizes, call_.dtype()),
          .dbias = gradient(kFirstBias + index, kDBiases[index], bias_sizes, call_.dtype())};
}

Linear LinearArguments::with_adapters(int index, Linear layer) const {
  layer.adapters =
      std::span(adapters_).subspan(std::reduce(counts_, counts_ + index), counts_[index]);
  for (const Adapter& adapter : layer.adapters) {
    XOPS_REQUIRE(layer.outputs == kUnknown || adapter.b.rows == layer.outputs);
    XOPS_REQUIRE(layer.inputs == kUnknown || adapter.a.cols == layer.inputs);
  }
  return layer;
}

Linear LinearArguments::layer(int index, const OptionalTensor& weight, const OptionalTensor& bias,
                              int64_t inputs, int64_t outputs) {
  return with_adapters(index, without_adapters(index, weight, bias, inputs, outputs));
}

std::pair<Linear, Linear> LinearArguments::packed_layers(const OptionalTensor& weight,
                                                         const OptionalTensor& bias, int64_t inputs,
                                                         int64_t outputs) {
  XOPS_REQUIRE(!is_set(flags_.wanted, kFirstWeight + 1) && !is_set(flags_.wanted, kFirstBias + 1));
  const Linear whole =
      without_adapters(0, weight, bias, inputs, outputs == kUnknown ? kUnknown : 2 * outputs);
  const auto half = [&](int index) {
    Linear layer = whole;
    const int64_t first = index * outputs;
    layer.outputs = layer.dweight.rows = layer.dbias.cols = outputs;
    layer.weight = whole.weight.slice_rows(first, outputs);
    layer.bias = whole.bias.slice_cols(first, outputs);
    layer.dweight.first_element = first * inputs;
    layer.dbias.first_element = first;
    return with_adapters(index, layer);
  };
  return {half(0), half(1)};
}

Matrix LinearArguments::new_u(int64_t tokens) {
  return adapters_.empty() ? Matrix{} : call_.new_result({tokens, u_width()});
}

Matrix LinearArguments::saved_u(const OptionalTensor& u, int64_t tokens) {
  if (u) require_like("u", first_, u, {tokens, u_width()});
  return call_.view(u);
}

}  // namespace xops
