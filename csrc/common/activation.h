// The activations that a gate can have. activation.cuh holds their arithmetic.
#pragma once

namespace xops {

// The values are part of the op schemas: xops/_ops/activation.py mirrors them.
enum class Activation { kSilu, kGelu, kGeluTanh };
inline constexpr int kActivationCount = 3;

struct Silu;
struct Gelu;
struct GeluTanh;

// Calls f.template operator()<A>() with the struct A that implements `activation`.
template <class F>
void with_activation(Activation activation, F&& f) {
  switch (activation) {
    case Activation::kSilu:
      return f.template operator()<Silu>();
    case Activation::kGelu:
      return f.template operator()<Gelu>();
    case Activation::kGeluTanh:
      return f.template operator()<GeluTanh>();
  }
}

}  // namespace xops
