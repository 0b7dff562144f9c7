#include "layers/linear_group.h"

#include <functional>

#include "common/check.h"

namespace xops {

using gemm::Gemm;

LinearGroup::LinearGroup(Queue& queue, std::span<const Linear> layers, const LayerWork& work)
    : queue_(queue), work_(work), count_(layers.size()) {
  Matrix weights[kMaxLayers];
  for (size_t i = 0; i < count_; ++i) {
    Linear& layer = layers_[i] = layers[i];
    check(layer.weight || !(work.forward || work.dx), "a weight that the call needs is None");
    weights[i] = queue.widened(layer.weight, layer.outputs, layer.inputs);
    layer.bias = queue.widened(layer.bias, 1, layer.outputs);
    dweights_[i] =
        Gradient::of_matrix(queue, layer.dweight, layer.outputs, layer.inputs, work.chunks);
    dbiases_[i] = Gradient::of_vector(queue, layer.dbias, layer.outputs, work.chunks);
  }
  if (work.gated || work.dx) queue.make_operands({weights, count_});
  for (size_t i = 0; i < count_; ++i) layers_[i].weight = queue.operand(weights[i]);
  if (std::ranges::any_of(layers, [](const Linear& layer) { return !layer.adapters.empty(); }))
    lora_.emplace(queue, std::span(layers_, count_), work);
}

void LinearGroup::begin_chunk(const Chunk& chunk, const Matrix& u) {
  chunk_ = chunk;
  x_ = {};
  std::ranges::fill(sums_dy_, true);
  check(u || !lora_, "u is None, and the call has adapters");
  if (lora_) lora_->begin_chunk(chunk, chunk.of(u));
}

void LinearGroup::set_input(const Matrix& x) {
  const bool needs_input =
      std::any_of(layers_, layers_ + count_, std::mem_fn(&Linear::needs_input));
  check(x || !(needs_input || work_.forward || work_.fills_u),
        "an input that the call needs is None");
  // u and v lie by rows, so the operands beside them in a product have to.
  x_ = lora_ ? queue_.row_operand(x) : queue_.operand(x);
  if (lora_ && work_.fills_u) lora_->fill_u(x_);
}

Gemm LinearGroup::product(int layer, const char* name, const Matrix& out) const {
  return {.name = name,
          .terms = {{x_, layers_[layer].weight, work_.gated ? layers_[1].weight : Matrix{}}},
          .lora = lora_ ? lora_->forward_term(layer) : gemm::LoraTerm{},
          .bias = layers_[layer].bias,
          .out = out};
}

Gemm LinearGroup::backward(std::span<const Matrix> dys) {
  const bool has_products =
      work_.dx || lora_ || std::ranges::any_of(dweights_, &Gradient::operator bool);
  for (size_t i = 0; i < count_; ++i) dys_[i] = lora_ ? queue_.row_operand(dys[i]) : dys[i];
  if (has_products) queue_.make_operands({dys_, count_});
  Gemm dx{.lora = lora_ ? lora_->backward(dys_) : gemm::LoraTerm{}};
  for (size_t i = 0; i < count_ && work_.dx; ++i) dx.terms[i] = {dys_[i], layers_[i].weight.t()};
  return dx;
}

Matrix LinearGroup::take_bias_gradient(int layer) {
  sums_dy_[layer] = false;
  return dbiases_[layer].target(queue_, chunk_);
}

void LinearGroup::finish_backward(std::initializer_list<LinearGroup*> groups, Gemm dx_product,
                                  const Result& dx, bool frees_input) {
  const LinearGroup& front = **groups.begin();
  Queue& queue = front.queue_;
  const Chunk& chunk = front.chunk_;

  // The adapters go first, and are delivered before the wide products push their sums out of L2.
  std::vector<Gemm>& products = queue.empty_list();
  for (LinearGroup* group : groups) {
    if (group->lora_) group->lora_->add_gradient_products(group->x_, products);
  }
  queue.run_in_batches(products);
  products.clear();
  for (LinearGroup* group : groups) {
    if (group->lora_ && chunk.is_last) group->lora_->deliver_gradients();
  }

  const Gradient* gradients[2 * kMaxLayers];  // of the products before dx's
  for (const LinearGroup* group : groups) {
    for (size_t i = 0; i < group->count_; ++i) {
      const Gradient& dweight = group->dweights_[i];
      const Matrix dbias = group->sums_dy_[i] ? group->dbiases_[i].target(queue, chunk) : Matrix{};
      if (dbias && !dweight) queue.sum_columns(group->dys_[i], dbias);
      if (!dweight) continue;
      gradients[products.size()] = &dweight;
      products.push_back({.name = dweight.name(),
                          .terms = {{group->dys_[i].t(), group->x_.t()}},
                          .a_sums = dbias,
                          .out = {.dtype = dweight.dtype()},
                          .accumulate = chunk.index > 0});
    }
  }
  const size_t weight_count = products.size();
  if (dx) {
    dx_product.name = dx.name;
    dx_product.out.dtype = dx.dtype;
    products.push_back(dx_product);
  }

  // The first group's product comes first, so the results of later launches can have x's memory.
  bool frees = frees_input && front.dweights_[0];
  for (size_t first = 0, size; first < products.size(); first += size, frees = false) {
    size = queue.batch_size(std::span(products).subspan(first), frees);
    for (size_t p = first; p < first + size; ++p)
      products[p].out =
          p < weight_count ? gradients[p]->target(queue, chunk) : chunk.of(queue.place(dx));
    queue.run_together(std::span(products).subspan(first, size));
    if (frees_input && first == 0) queue.release(front.x_);
  }
}

void LinearGroup::deliver_gradients() const {
  for (size_t i = 0; i < count_; ++i) {
    dweights_[i].deliver(queue_);
    dbiases_[i].deliver(queue_);
  }
}

void linear_forward(Queue& queue, std::span<const Linear> layers, const Matrix& x,
                    std::span<const Matrix> ys, const Matrix& u) {
  LinearGroup group(queue, layers, {.forward = true, .fills_u = true});
  group.begin_chunk({0, 0, x.rows, true}, u);
  group.set_input(x);
  std::vector<Gemm>& products = queue.empty_list();
  for (size_t i = 0; i < ys.size(); ++i) products.push_back(group.product(i, "y", ys[i]));
  queue.run_together(products);
}

void linear_backward(Queue& queue, std::span<const Linear> layers, std::span<const Matrix> dys,
                     const Matrix& x, const Matrix& u, const Result& dx) {
  const std::span all(layers.front().adapters.begin(), layers.back().adapters.end());
  const int64_t tokens = dys[0].rows;
  const bool fills_u = !u && !all.empty();
  LinearGroup group(queue, layers, {.fills_u = fills_u, .dx = bool(dx)});
  group.begin_chunk({0, 0, tokens, true},
                    fills_u ? queue.scratch(tokens, all.back().end) : queue.row_operand(u));
  group.set_input(x);
  LinearGroup::finish_backward({&group}, group.backward(dys), dx);
}

}  // namespace xops
