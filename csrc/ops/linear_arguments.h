// The linear layers of an op, from its arguments. xops/_ops/layer.py documents those.
#pragma once

#include "layers/linear.h"
#include "ops/arguments.h"

namespace xops {

using Floats = std::vector<double>;
using Flags = std::vector<uint8_t>;  // a bool[], for which the stable ABI cannot take vector<bool>

struct LoraArguments {
  const Floats& settings;
  const OptionalTensor& seed;
  const Tensors& factors;
};

// A flag for each input: x, three weights, three biases, and then the factors. A missing one is
// false.
struct GradientFlags {
  Flags wanted, in_float;
};

// A size that no tensor of the call shows, so that nothing in the call depends on it.
inline constexpr int64_t kUnknown = -1;

class LinearArguments {
 public:
  // `first` gives the device and the dtype.
  LinearArguments(Call& call, const Tensor& first, const LoraArguments& lora, size_t layer_count,
                  GradientFlags flags = {});

  Linear layer(int index, const OptionalTensor& weight, const OptionalTensor& bias, int64_t inputs,
               int64_t outputs);
  // Layers 0 and 1, as the halves of one weight and one bias.
  std::pair<Linear, Linear> packed_layers(const OptionalTensor& weight, const OptionalTensor& bias,
                                          int64_t inputs, int64_t outputs);
  Result dx(SizesView sizes) { return gradient(kX, "dx", sizes, call_.dtype()); }

  // A last result of the call, if it has adapters.
  Matrix new_u(int64_t tokens);
  Matrix saved_u(const OptionalTensor& u, int64_t tokens);

 private:
  enum Input {
    kX,
    kFirstWeight,
    kFirstBias = kFirstWeight + kMaxLayers,
    kFirstFactor = kFirstBias + kMaxLayers
  };

  Result gradient(size_t input, const char* name, SizesView sizes, DType dtype);
  Linear without_adapters(int index, const OptionalTensor& weight, const OptionalTensor& bias,
                          int64_t inputs, int64_t outputs);
  Linear with_adapters(int index, Linear layer) const;
  int64_t u_width() const { return adapters_.empty() ? 0 : adapters_.back().end; }

  Call& call_;
  const Tensor& first_;
  const GradientFlags flags_;
  std::vector<Adapter> adapters_;
  size_t counts_[kMaxLayers] = {};  // of each layer's adapters
};

}  // namespace xops
