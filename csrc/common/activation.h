// The activations that a gate can have. activation.cuh holds their arithmetic.
#pragma once

namespace xops {

// The values are part of the op schemas: xops._ops.activation.Activation mirrors them.
enum class Activation { kSilu };
inline constexpr int kActivationCount = 1;

struct Silu;

// Calls f.template operator()<A>() with the struct A that implements `activation`.
template <class F>
void with_activation(Activation activation, F&& f) {
  switch (activation) {
    case Activation::kSilu:
      return f.template operator()<Silu>();
  }
}

}  // namespace xops
