#include "gemm/gemm.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "gemm/tensor_map.h"

namespace xops::gemm {
namespace {

int64_t k_blocks(const Matrix& operand) { return ceil_div(operand.cols, kTileK); }

Shape shape_of(const Matrix& a, const Matrix& b) {
  return {a.rows, b.rows, k_blocks(a), !row_major(b)};
}

Shape with_low_rank(Shape shape, const LowRank& term) {
  shape.k_blocks += k_blocks(term.a) * (term.masks ? 2 : 1);
  if (term.masks) shape.masking = Masking::kTerm;
  return shape;
}

template <class Act, class Args>
void run_typed(DType dtype, std::span<const Args> problems, const Plan& plan,
               const Stream& stream) {
  if (dtype == DType::kBFloat16)
    launch_instance<__nv_bfloat16, Act>(problems, plan, stream);
  else
    launch_instance<__half, Act>(problems, plan, stream);
}

}  // namespace

Shape shape_of(const LinearArgs& args) {
  Shape shape = shape_of(args.terms[0].a, args.terms[0].b);
  for (const Term& term : std::span(args.terms).subspan(1)) shape.k_blocks += k_blocks(term.a);
  shape.float_out = args.out.dtype == DType::kFloat32;
  if (args.a_mask) shape.masking = Masking::kOperand;
  return with_low_rank(shape, args.low_rank);
}

Shape shape_of(const LiveArgs& args) {
  Shape shape = shape_of(static_cast<const LinearArgs&>(args));
  shape.live_m = !args.extent.is_k;
  return shape;
}

Shape shape_of(const SoftmaxArgs& args) { return shape_of(args.x, args.weight); }

Shape shape_of(const GateUpArgs& args) {
  return with_low_rank(shape_of(args.x, args.w1), {args.u});
}

Shape shape_of(const GateUpGradArgs& args) {
  return with_low_rank(shape_of(args.dy, args.w3.t()), args.low_rank);
}

void run(std::span<const LinearArgs> problems, const Plan& plan, const Stream& stream) {
  run_typed<void>(problems[0].terms[0].a.dtype, problems, plan, stream);
}

void run(std::span<const LiveArgs> problems, const Plan& plan, const Stream& stream) {
  run_typed<void>(problems[0].terms[0].a.dtype, problems, plan, stream);
}

void run(const SoftmaxArgs& args, const Plan& plan, const Stream& stream) {
  const std::span problems(&args, 1);
  if (args.tilts)
    launch_instance<__nv_bfloat16, WithTilt>(problems, plan, stream);
  else if (args.statistics)
    run_typed<WithStatistics>(args.x.dtype, problems, plan, stream);
  else
    run_typed<void>(args.x.dtype, problems, plan, stream);
}

void run(const GateUpArgs& args, Activation activation, const Plan& plan, const Stream& stream) {
  with_activation(activation, [&]<class Act>() {
    run_typed<Act>(args.x.dtype, std::span(&args, 1), plan, stream);
  });
}

void run(const GateUpGradArgs& args, Activation activation, const Plan& plan,
         const Stream& stream) {
  with_activation(activation, [&]<class Act>() {
    run_typed<Act>(args.dy.dtype, std::span(&args, 1), plan, stream);
  });
}

}  // namespace xops::gemm
