#include "layers/explain.h"

#include "layers/gated_mlp.h"

namespace xops {
namespace {

// Hands out addresses that are far apart, and have no memory behind them.
class Pretence final : public Runtime {
 public:
  void* allocate(int64_t) override { return result(next_++); }
  void release(void*) override {}
  void* result(int index) override { return reinterpret_cast<void*>(int64_t{index + 256} << 48); }
  void multiply(const Matrix&, const Matrix&, const Matrix&, const Matrix&) override {}
  Matrix multiply_groups(const gemm::Term&, const gemm::Grouping&, const Result&) override {
    return {};
  }
  void sum_columns(const Matrix&, const Matrix&) override {}

 private:
  int next_ = 4;  // after the gradients
};

}  // namespace

std::vector<gemm::Launch> explain_gated_mlp(const ExplainedInput& x, const ExplainedInput& w1,
                                            const ExplainedInput& w2, const ExplainedInput& w3,
                                            int sm_count) {
  std::vector<gemm::Launch> launches;
  Pretence runtime;
  const Stream stream{{.capability = 90, .sm_count = sm_count}};
  Queue queue(runtime, gemm::sm90_backend(), stream, x.values.dtype, &launches);
  int index = 0;
  const auto gradient = [&](const char* name, const ExplainedInput& of) {
    return Result{name, index++, of.values.rows, of.values.cols, of.gradient_dtype};
  };
  const auto layer = [&](const ExplainedInput& w, const Result& dweight) {
    return Linear{
        .inputs = w.values.cols, .outputs = w.values.rows, .weight = w.values, .dweight = dweight};
  };
  const int64_t t = x.values.rows, h = w1.values.rows;
  const MlpActivations kept{queue.scratch(t, h), queue.scratch(t, h)};
  const Matrix y = queue.dense_scratch(t, w3.values.rows, queue.dtype);
  const GatedMlp mlp{layer(w1, gradient("dw1", w1)), layer(w2, gradient("dw2", w2)),
                     layer(w3, gradient("dw3", w3)), Activation::kSilu};
  gated_mlp_forward(queue, mlp, {.x = x.values, .y = y, .kept = kept});
  gated_mlp_backward(queue, mlp, {.dy = y, .x = x.values, .kept = kept, .dx = gradient("dx", x)});
  return launches;
}

}  // namespace xops
