#include "common/activation.cuh"
#include "common/launch.cuh"
#include "rowwise/access.cuh"
#include "rowwise/rowwise.h"

namespace xops::rowwise {

template <class T, class Args>
struct Params {
  Args args;
  Division<kWidth<T>> division;
};

template <class T, class Act>
__global__ void __launch_bounds__(kThreads) gated_forward_kernel(const Params<T, GatedArgs> p) {
  await_previous_kernel();
  if (thread_index() >= p.division.shares()) return;
  const auto share = p.division.share(thread_index());
  float gate[kWidth<T>], up[kWidth<T>], hidden[kWidth<T>];
  share.template load<T>(p.args.gate, gate);
  share.template load<T>(p.args.up, up);
#pragma unroll
  for (int i = 0; i < kWidth<T>; ++i) hidden[i] = gated<T, Act>(gate[i], up[i]);
  share.template store<T>(p.args.hidden, hidden);
}

template <class T, class Act>
__global__ void __launch_bounds__(kThreads)
    gated_backward_kernel(const Params<T, GatedGradArgs> p) {
  await_previous_kernel();
  if (thread_index() >= p.division.shares()) return;
  const auto share = p.division.share(thread_index());
  float dhidden[kWidth<T>], gate[kWidth<T>], up[kWidth<T>];
  share.template load<T>(p.args.dhidden, dhidden);
  share.template load<T>(p.args.gate, gate);
  share.template load<T>(p.args.up, up);
  float dgate[kWidth<T>], dup[kWidth<T>], hidden[kWidth<T>];
#pragma unroll
  for (int i = 0; i < kWidth<T>; ++i) {
    const GatedGrad grad = gated_grad<T, Act>(dhidden[i], gate[i], up[i]);
    dgate[i] = grad.dgate;
    dup[i] = grad.dup;
    hidden[i] = grad.hidden;
  }
  if (p.args.dgate) share.template store<T>(p.args.dgate, dgate);
  if (p.args.dup) share.template store<T>(p.args.dup, dup);
  if (p.args.hidden) share.template store<T>(p.args.hidden, hidden);
}

template <class T, class Args>
void launch_shares(void (*kernel)(Params<T, Args>), const Params<T, Args>& params,
                   const Stream& stream) {
  launch(kernel, params, {ceil_div(params.division.shares(), kThreads), kThreads}, stream);
}

void gated_forward(const GatedArgs& args, Activation activation, const Stream& stream) {
  with_type(args.gate.dtype, [&]<class T>(T) {
    GatedArgs a = args;
    const Division<kWidth<T>> division({&a.gate, &a.up, &a.hidden});
    with_activation(activation, [&]<class Act>() {
      launch_shares(gated_forward_kernel<T, Act>, {a, division}, stream);
    });
  });
}

void gated_backward(const GatedGradArgs& args, Activation activation, const Stream& stream) {
  with_type(args.gate.dtype, [&]<class T>(T) {
    GatedGradArgs a = args;
    const Division<kWidth<T>> division({&a.gate, &a.up, &a.dhidden, &a.dgate, &a.dup, &a.hidden});
    with_activation(activation, [&]<class Act>() {
      launch_shares(gated_backward_kernel<T, Act>, {a, division}, stream);
    });
  });
}

}  // namespace xops::rowwise
