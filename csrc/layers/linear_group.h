// One to three linear layers that share an input, forward and backward.
//
// A group returns its widest products to its owner, which adds epilogue parts and runs them.
#pragma once

#include <optional>

#include "layers/gradient.h"
#include "layers/lora.h"

namespace xops {

class LinearGroup {
 public:
  LinearGroup(Queue& queue, std::span<const Linear> layers, const LayerWork& work);

  // `u` is that of all tokens, and is absent without adapters.
  void begin_chunk(const Chunk& chunk, const Matrix& u);
  // The chunk's x, which may be absent if nothing needs it.
  void set_input(const Matrix& x);
  // In a gated group, layer 0's product has both weights, and lacks only its Gate.
  gemm::Gemm product(int layer, const char* name, const Matrix& out) const;
  const Matrix& bias(int layer) const { return layers_[layer].bias; }

  // Takes the chunk's dy of each layer. Returns the product for dx, if that is part of the work.
  gemm::Gemm backward(std::span<const Matrix> dys);
  // For an owner that sums dy's columns itself: where they go for this chunk.
  Matrix take_bias_gradient(int layer);

  // Computes what backward() has left of the groups' gradients for this chunk, and `dx` from the
  // last group's product. With `frees_input`, the first group's x is released on the way.
  static void finish_backward(std::initializer_list<LinearGroup*> groups, gemm::Gemm dx_product,
                              const Result& dx, bool frees_input = false);
  // After the last chunk.
  void deliver_gradients() const;

 private:
  Queue& queue_;
  const LayerWork work_;
  const size_t count_;
  Linear layers_[kMaxLayers];  // with operands as their weights
  Gradient dweights_[kMaxLayers], dbiases_[kMaxLayers];
  std::optional<Lora> lora_;

  Chunk chunk_;
  Matrix x_, dys_[kMaxLayers];
  bool sums_dy_[kMaxLayers];
};

// ys = the layers' results for x. With adapters, u is filled too.
void linear_forward(Queue& queue, std::span<const Linear> layers, const Matrix& x,
                    std::span<const Matrix> ys, const Matrix& u);

// An absent u is computed again from x.
void linear_backward(Queue& queue, std::span<const Linear> layers, std::span<const Matrix> dys,
                     const Matrix& x, const Matrix& u, const Result& dx);

}  // namespace xops
