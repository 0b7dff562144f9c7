"""The gated MLP, one op each way. T is tokens, D the input width, H hidden and O output.

Its layers are gate, up and down; layer.py describes their arguments. With w2 None, w1 and b1 are
packed: [2H, D] and [2H], gate first. The adapters of gate and up stay apart even then.

`forward` returns y plus the residual and, if `planes` is not 0, what the backward will need as
[planes, T, H]: gate and up (2), or the hidden values (1), which are enough for the down
projection's gradients. `hidden` stops before the down projection, and returns the hidden values as
[1, T, H], and then gate and up if `planes` is 2.

For `backward`, arguments that the wanted gradients do not need may be None. Without `saved`, it
computes gate and up again. `backward_overwriting` may destroy `saved`.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xops._ops.activation import activate, gated, gated_grads
from xops._ops.errors import check_alike, check_has_rows, check_shape
from xops._ops.layer import LORA_SCHEMA, Layers, Linear
from xops._ops.library import define_by
from xops._ops.tensors import Maybe, any_width, as_matrix, given, new_padded, own, token_count


class Needs(NamedTuple):
    """What the wanted gradients are computed from."""

    dx: bool  # is wanted, and needs w1 and w2
    x: bool
    gate_and_up: bool  # and w3, for the gradients below the activation
    hidden: bool
    planes: int


@functools.lru_cache(maxsize=256)
def needs_of(wanted: tuple[bool, ...], settings: tuple[float, ...]) -> Needs:
    layers = Layers.without_values(wanted, settings)
    gate, up, down = layers.linears
    dx, hidden = layers.x.wanted, down.needs_input()
    gate_and_up = dx or gate.has_gradients() or up.has_gradients()
    x = gate.needs_input() or up.needs_input()
    return Needs(dx, x, gate_and_up, hidden, planes=2 if gate_and_up else int(hidden))


def _gate_and_up(layers: Layers, x: Tensor) -> Sequence[Tensor]:
    gate, up, _ = layers.linears
    is_packed = up.weight.value is None
    bases = gate.base(x).tensor_split(2, dim=-1) if is_packed else (gate.base(x), up.base(x))
    return [layer.forward(x, base) for layer, base in zip((gate, up), bases, strict=True)]


@dataclass
class Forward:
    x: Tensor
    w1: Tensor
    w2: Maybe
    w3: Tensor
    b1: Maybe = None
    b2: Maybe = None
    b3: Maybe = None
    activation: int = 0
    planes: int = 0
    settings: Sequence[float] = ()
    seed: Maybe = None
    factors: Sequence[Tensor] = ()
    residual: Maybe = None

    def __post_init__(self) -> None:
        weights, biases = (self.w1, self.w2, self.w3), (self.b1, self.b2, self.b3)
        self.layers = Layers(weights, biases, self.settings or (), self.seed, self.factors or ())
        *_, self.down = self.layers.linears

    def check(self) -> None:
        x, w1, w2, w3, packed = self.x, self.w1, self.w2, self.w3, self.w2 is None
        w, b = ("w12", "b12") if packed else ("w1", "b1")
        biases = {b: self.b1, "b2": self.b2, "b3": self.b3}
        check_alike({"x": x, w: w1, "w3": w3}, {"w2": w2, **biases, "residual": self.residual})
        check_has_rows(x)
        d = x.shape[-1]
        check_shape(w, w1, f"[{'2H' if packed else 'H'}, D], with D from x", None, d)
        if packed and w1.shape[0] % 2:
            raise ValueError(
                f"w12 has shape {list(w1.shape)}, expected an even number of rows (2H)"
            )
        h = w1.shape[0] // 2 if packed else w1.shape[0]
        meaning = "the up projection, as w1"
        if w2 is not None and w2.dim() == 2 and w2.shape != w1.shape and w3.shape == w1.shape:
            meaning += (
                "; Meta's Llama checkpoints call the down projection w2: pass their w1, w3, w2"
            )
        check_shape("w2", w2, meaning, h, d)
        check_shape("w3", w3, f"[O, H], with H from {w}", None, h)
        check_shape(b, self.b1, f"one for each row of {w}", w1.shape[0])
        check_shape("b2", self.b2, "one for each row of w2", h)
        check_shape("b3", self.b3, "one for each row of w3", w3.shape[0])
        check_shape("residual", self.residual, "as the result", *self._y_shape())
        shapes = {"w1": (h, d), "w2": (h, d), "w3": (w3.shape[0], h)}
        for layer, (name, shape) in zip(self.layers.linears, shapes.items(), strict=True):
            layer.check_adapters(x, name, *shape)

    def _y_shape(self) -> tuple[int, ...]:
        return *self.x.shape[:-1], self.w3.shape[0]

    def _plus_residual(self, y: Tensor) -> Tensor:
        return y if self.residual is None else y + self.residual.reshape(y.shape)

    def _planes(self, count: int, matrices: Sequence[Tensor] = ()) -> Tensor:
        planes = new_padded(self.x, count, token_count(self.x), self.w3.shape[1])
        for index, values in enumerate(matrices):
            planes[index] = values
        return planes

    def _results(self, first: Tensor, values: Sequence[Tensor] = ()) -> list[Tensor]:
        saved = [self._planes(self.planes, values)] if self.planes else []
        return [first, *saved, *self.layers.new_u(self.x)]

    def plain(self) -> Tensor:
        """It rounds as eager PyTorch does."""
        gate, up = _gate_and_up(self.layers, self.x)
        return self._plus_residual(self.down.forward(activate(gate, self.activation) * up))

    def reference(self) -> list[Tensor]:
        gate, up = _gate_and_up(self.layers, as_matrix(self.x))
        hidden = gated(gate, up, self.activation)
        return self._results(self._finish(hidden), [gate, up] if self.planes == 2 else [hidden])

    def _finish(self, hidden: Tensor) -> Tensor:
        return own(self._plus_residual(self.down.forward(hidden)), self._y_shape())

    def fake(self) -> list[Tensor]:
        return self._results(self.x.new_empty(self._y_shape()))

    def flops(self) -> int:
        return 2 * token_count(self.x) * sum(layer.multiplies() for layer in self.layers.linears)


class _Hidden(Forward):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.planes = 2 if self.planes == 2 else 0  # the hidden values are the first result anyway

    def _finish(self, hidden: Tensor) -> Tensor:
        for adapter in self.down.adapters:
            adapter.fill_u(hidden)
        return self._planes(1, [hidden])

    def fake(self) -> list[Tensor]:
        return self._results(self._planes(1))

    def flops(self) -> int:
        left_out = self.w3.numel() + sum(one.b.value.numel() for one in self.down.adapters)
        return super().flops() - 2 * token_count(self.x) * left_out


@dataclass
class _Backward:
    dy: Tensor
    saved: Maybe
    x: Maybe
    w1: Maybe
    w2: Maybe
    w3: Maybe
    b1: Maybe
    b2: Maybe
    activation: int
    packed: bool
    wanted: Sequence[bool]
    in_float: Sequence[bool]
    settings: Sequence[float]
    seed: Maybe
    factors: Sequence[Tensor]
    u: Maybe

    def __post_init__(self) -> None:
        rest: Any = self.settings, self.seed, self.factors, self.wanted, self.in_float
        self.layers = Layers((self.w1, self.w2, self.w3), (self.b1, self.b2), *rest)
        self.needs = needs_of(tuple(self.wanted), tuple(self.settings))
        d, h = any_width(self.x, self.w1), any_width(self.saved, self.w3)
        inner = [(2 * h, d), (0, d)] if self.packed else [(h, d), (h, d)]
        self.shapes = [*inner, (self.dy.shape[-1], h)]

    def reference(self) -> list[Tensor]:
        (gate, up, down), needs = self.layers.linears, self.needs
        dy, x = as_matrix(self.dy), None if self.x is None else as_matrix(self.x)
        planes: Any = [None] if self.saved is None else self.saved.unbind()
        if self.saved is None and needs.planes:
            planes = _gate_and_up(self.layers, given(x))
        self.layers.load_u(self.u)
        hidden = planes[0]
        if needs.hidden and len(planes) == 2:
            hidden = gated(planes[0], planes[1], self.activation)
        dhidden = down.base_backward(dy, hidden, needs.gate_and_up)
        dhidden = down.adapters_backward(dy, hidden, dhidden)
        if needs.gate_and_up:
            dgate, dup = gated_grads(dhidden, planes[0], planes[1], self.activation)
            if self.packed:
                dx = gate.base_backward(torch.cat([dgate, dup], dim=1), x, needs.dx)
            else:
                dx, of_up = (
                    gate.base_backward(dgate, x, needs.dx),
                    up.base_backward(dup, x, needs.dx),
                )
                dx = dx + of_up if needs.dx else None
            self.layers.x.grad = up.adapters_backward(dup, x, gate.adapters_backward(dgate, x, dx))
        return self.layers.gradients(self.dy, self.shapes, fake=False)

    def fake(self) -> list[Tensor]:
        return self.layers.gradients(self.dy, self.shapes, fake=True)

    def flops(self) -> int:
        sizes, needs = [rows * columns for rows, columns in self.shapes], self.needs
        wants_dx = needs.dx, needs.dx, needs.gate_and_up
        each = map(Linear.backward_multiplies, self.layers.linears, sizes, wants_dx)
        again = sum(sizes[:2]) if self.saved is None and needs.planes else 0
        return 2 * token_count(self.dy) * (sum(each) + again)


forward, hidden = (
    define_by(
        record,
        f"{name}(Tensor x, Tensor w1, Tensor? w2, Tensor w3, Tensor? b1, Tensor? b2, Tensor? b3, "
        f"int activation, int planes, {LORA_SCHEMA}, Tensor? residual=None) -> Tensor[]",
    )
    for name, record in (("gated_mlp_forward", Forward), ("gated_mlp_hidden", _Hidden))
)

backward, backward_overwriting = (
    define_by(
        _Backward,
        f"{name}(Tensor dy, {saved}? saved, Tensor? x, Tensor? w1, Tensor? w2, Tensor? w3, "
        "Tensor? b1, Tensor? b2, int activation, bool packed, bool[] wanted, bool[] in_float, "
        f"{LORA_SCHEMA}, Tensor? u) -> Tensor[]",
    )
    for name, saved in (("gated_mlp_backward", "Tensor"), ("gated_mlp_backward_", "Tensor(a!)"))
)
