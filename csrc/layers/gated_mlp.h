// The gated MLP: y = down(act(gate(x)) * up(x)).
#pragma once

#include <array>

#include "layers/linear.h"

namespace xops {

struct GatedMlp {
  Linear gate, up, down;
  Activation activation;
};

// What the forward keeps for the backward. Each is [T, H] or absent.
struct MlpActivations {
  Matrix gate, up;  // both or neither
  Matrix hidden;
  // Whether each row has room for padded(H) elements. The forward needs that.
  bool are_padded = true;
};

struct MlpForward {
  Matrix x;
  Matrix y;         // if it is absent, the forward stops at the hidden values
  Matrix residual;  // optional, and added to y
  MlpActivations kept;
  Matrix u;
};
void gated_mlp_forward(Queue& queue, GatedMlp mlp, const MlpForward& pass);

struct MlpBackward {
  Matrix dy, x, u;
  MlpActivations kept;  // without any, they are computed again from x
  bool may_overwrite;   // those
  Result dx;
};
void gated_mlp_backward(Queue& queue, GatedMlp mlp, const MlpBackward& pass);

}  // namespace xops
