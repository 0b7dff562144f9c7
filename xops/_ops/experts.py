"""Routed experts, one op each way. E is the number of experts, and K how many each token chooses.

Each expert's gate_up and down layer is x @ weight.T + bias + scale * x @ a.T @ b.T. With
`transposed`, the weights and factors are given as their transposes, and so are their gradients.
`settings` are the gate's limit, slope and up_offset, and then the two layers' scales.

`forward` returns y and, if it `saves`, gate and up as [T * K, 2H], sorted by expert. `hidden` and
`down` are its two halves. The first returns the sorted hidden values as [..., K * H] in place of y,
and the second takes those in place of x.

`backward` returns the wanted gradients in the order of `INPUTS`. Without `saved` it computes gate
and up again, and `backward_overwriting` may destroy `saved`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xops._ops.errors import check_alike, check_beside, check_has_rows, check_indices, check_shape
from xops._ops.expert_gate import Gate
from xops._ops.grouped import Sorted
from xops._ops.library import define_by
from xops._ops.tensors import Maybe, given, own, widen

_FACTORS = ("lora_a12", "lora_b12", "lora_a3", "lora_b3")
INPUTS = ("x", "experts", "scores", "w12", "w3", "b12", "b3", *_FACTORS)
ID_TYPES = (torch.int32, torch.int64)
SCHEMA = (
    "Tensor experts, Tensor scores, Tensor w12, Tensor w3, Tensor? b12, Tensor? b3, "
    "Tensor? lora_a12, Tensor? lora_b12, Tensor? lora_a3, Tensor? lora_b3, int activation, "
    "float[] settings, bool interleaved, bool transposed"
)


class _Layer(NamedTuple):
    """With [E, outputs, inputs] as the shape of its weight, however that is given."""

    name: str  # that its arguments' names end in
    weight: Tensor
    bias: Maybe
    a: Maybe
    b: Maybe
    scale: float

    def u(self, rows: Sorted, x: Tensor) -> Tensor:
        return rows.product(x, given(self.a).mT) * self.scale

    def v(self, rows: Sorted, dy: Tensor) -> Tensor:
        return rows.product(dy, given(self.b)) * self.scale

    def forward(self, rows: Sorted, x: Tensor) -> Tensor:
        y = rows.product(x, self.weight.mT, self.bias)
        return y if self.b is None else y.add_(rows.product(self.u(rows, x), self.b.mT))

    def unrounded_forward(self, rows: Sorted, x: Tensor) -> Tensor:
        y = rows.unrounded_product(x, self.weight.mT)
        if self.bias is not None:
            y += rows.of_expert(self.bias)
        return y if self.b is None else y.add_(rows.product(self.u(rows, x), self.b.mT))

    def backward(self, rows: Sorted, dy: Tensor, unrounded: bool = False) -> Tensor:
        dx = (rows.unrounded_product if unrounded else rows.product)(dy, self.weight)
        return dx if self.a is None else dx.add_(rows.product(self.v(rows, dy), self.a))

    def of_one(self, expert: int, x: Tensor) -> Tensor:
        y = F.linear(x, self.weight[expert], None if self.bias is None else self.bias[expert])
        if self.a is None:
            return y
        return y + F.linear(F.linear(x, self.a[expert]), given(self.b)[expert]) * self.scale

    def multiplies(self) -> int:
        """For each row."""
        return sum(
            one.shape[1] * one.shape[2] for one in (self.weight, self.a, self.b) if one is not None
        )


@dataclass
class _Experts:
    x: Any  # which a backward may lack
    experts: Tensor
    scores: Tensor
    w12: Tensor
    w3: Tensor
    b12: Maybe
    b3: Maybe
    lora_a12: Maybe
    lora_b12: Maybe
    lora_a3: Maybe
    lora_b3: Maybe
    activation: int
    settings: Sequence[float]
    interleaved: bool
    transposed: bool

    @property
    def gate(self) -> Gate:
        limit, slope, up_offset = self.settings[:3]
        return Gate(self.activation, limit, slope, up_offset, self.interleaved)

    @property
    def gate_up(self) -> _Layer:
        return self._layer("12", self.settings[3])

    @property
    def down(self) -> _Layer:
        return self._layer("3", self.settings[4])

    def _layer(self, name: str, scale: float) -> _Layer:
        weight, a, b = (
            self._turned(getattr(self, kind + name)) for kind in ("w", "lora_a", "lora_b")
        )
        return _Layer(name, weight, getattr(self, "b" + name), a, b, scale)

    def _turned(self, stack: Any) -> Any:
        return stack.mT if self.transposed and stack is not None and stack.dim() > 1 else stack

    def _sort(self) -> Sorted:
        return Sorted(self.experts, len(self.w12))


@dataclass
class Forward(_Experts):
    saves: bool = False

    def check(self) -> None:
        x = self.x
        optional = {name: getattr(self, name) for name in INPUTS[5:]}
        check_alike({"x": x, "w12": self.w12, "w3": self.w3}, optional)
        check_has_rows(x)
        check_indices("x", x, "experts", self.experts, ID_TYPES)
        check_beside("x", x, {"scores": self.scores})
        check_shape("experts", self.experts, "[..., K], as x", *x.shape[:-1], None)
        check_shape("scores", self.scores, "as experts", *self.experts.shape)
        w12, w3 = self.gate_up.weight, self.down.weight
        check_shape("w12", w12, "[E, 2H, D], with D from x", None, None, x.shape[-1])
        if w12.shape[1] % 2 or w12.shape[0] == 0:
            raise ValueError(
                f"w12 has shape {list(w12.shape)}, expected at least one expert, and an even "
                "number of rows (2H) in each"
            )
        check_shape(
            "w3", w3, "[E, O, H], with E and H from w12", w12.shape[0], None, w12.shape[1] // 2
        )
        for name, weight, bias, a, b, _ in (self.gate_up, self.down):
            count, outputs, inputs = weight.shape
            check_shape(f"b{name}", bias, f"one for each row of w{name}", count, outputs)
            if (a is None) != (b is None):
                raise ValueError(f"the adapter of w{name} has one factor, expected both")
            check_shape(f"lora_a{name}", a, "[E, rank, inputs]", count, None, inputs)
            rank = None if a is None else a.shape[1]
            check_shape(f"lora_b{name}", b, "[E, outputs, rank]", count, outputs, rank)

    def y_shape(self) -> tuple[int, ...]:
        return *self.x.shape[:-1], self.down.weight.shape[1]

    def plain(self) -> Tensor:
        """Every expert takes every token, so that no shape depends on the routing."""
        self.check()
        # A transform cannot raise for a value, so a negative id makes its token's result NaN.
        y = torch.where((self.experts < 0).any(-1, keepdim=True), torch.nan, 0)
        for expert in range(len(self.w12)):
            chosen = self.experts == expert
            x = self.x.where(is_used := chosen.any(-1, keepdim=True), 0)
            halves = self.gate.split(self.gate_up.of_one(expert, x))
            result = self.down.of_one(expert, self.gate.multiply(*self.gate.clamp(*halves)))
            score = self.scores.where(chosen, 0).sum(-1, keepdim=True)
            y = y + widen(result.where(is_used, 0)) * score
        return y.to(result.dtype)

    def reference(self) -> list[Tensor]:
        rows = self._sort()
        both = self.gate_up.forward(rows, rows.spread(self.x))
        y = self._finish(rows, self.gate.forward(both).to(both.dtype))
        return [y, both] if self.saves else [y]

    def _finish(self, rows: Sorted, hidden: Tensor) -> Tensor:
        results = rows.unsort(self.down.forward(rows, hidden))
        scores = self.scores.where(self.experts < rows.count, 0).reshape(*rows.choices.shape, 1)
        return own((results * widen(scores)).sum(1).to(self.x.dtype), self.y_shape())

    def fake(self) -> list[Tensor]:
        saved = self.experts.numel(), self.gate_up.weight.shape[1]
        return [self.x.new_empty(shape) for shape in (self.y_shape(), saved)[: 1 + self.saves]]

    def flops(self) -> int:
        return 2 * self.experts.numel() * (self.gate_up.multiplies() + self.down.multiplies())


class _Hidden(Forward):
    def y_shape(self) -> tuple[int, ...]:
        return *self.x.shape[:-1], self.experts.shape[-1] * self.down.weight.shape[2]

    def _finish(self, rows: Sorted, hidden: Tensor) -> Tensor:
        return own(hidden, self.y_shape())

    def flops(self) -> int:
        return 2 * self.experts.numel() * self.gate_up.multiplies()


class _Down(Forward):
    def check(self) -> None:
        """`hidden` has checked the other arguments."""
        width = self.experts.shape[-1] * self.down.weight.shape[2]
        check_shape("x", self.x, "[..., K * H]", *self.experts.shape[:-1], width)

    def reference(self) -> list[Tensor]:
        hidden = self.x.reshape(self.experts.numel(), self.down.weight.shape[2])
        return [self._finish(self._sort(), hidden)]

    def flops(self) -> int:
        return 2 * self.experts.numel() * self.down.multiplies()


class Needs(NamedTuple):
    """What the wanted gradients are computed from."""

    x: bool
    dgate_up: bool
    dhidden: bool
    hidden: bool
    gate_up: bool

    @staticmethod
    def of(wanted: Sequence[bool]) -> "Needs":
        dx, _, dscores, dw12, dw3, db12, _, *factors = wanted[: len(INPUTS)]
        x = dw12 or any(factors[:2])
        dgate_up = x or dx or db12
        dhidden, hidden = dgate_up or dscores, dw3 or any(factors[2:])
        return Needs(x, dgate_up, dhidden, hidden, dhidden or hidden)


@dataclass
class _Backward(_Experts):
    dy: Tensor
    saved: Maybe
    wanted: Sequence[bool]
    in_float: Sequence[bool]
    limit_has_gradient: bool

    def _wanted(self) -> list[str]:
        return [name for name, wants in zip(INPUTS, self.wanted, strict=False) if wants]

    def _is_in_float(self, name: str) -> bool:
        return any(self.in_float[(index := INPUTS.index(name)) : index + 1])

    def _like(self, name: str) -> tuple[tuple[int, ...], torch.dtype]:
        """The shape and the dtype of a gradient."""
        dtype = (self.scores if name == "scores" else self.dy).dtype
        dtype = torch.float32 if self._is_in_float(name) else dtype
        if name == "x":
            return (*self.dy.shape[:-1], self.gate_up.weight.shape[2]), dtype
        return getattr(self, name).shape, dtype

    def _parameter_gradients(
        self, rows: Sorted, layer: _Layer, dy: Tensor, x: Any
    ) -> dict[str, Tensor]:
        factors: dict[str, Callable[[], tuple[Tensor, Tensor]]] = {
            f"lora_a{layer.name}": lambda: (layer.v(rows, dy), x),
            f"lora_b{layer.name}": lambda: (dy, layer.u(rows, x)),
            f"w{layer.name}": lambda: (dy, x),
        }
        grads = {}
        for name in filter(factors.__contains__, self._wanted()):
            left, right = factors[name]()[:: -1 if self.transposed else 1]
            grads[name] = rows.outer_product(left, right, self._is_in_float(name))
        return grads

    def _scores_dy(self) -> bool:
        """Whether the scores go on dy, as in eager PyTorch. csrc/layers/experts.cpp says why."""
        return self.dy.dtype == torch.float16

    def _through_down(self, rows: Sorted, both: Any, grads: dict[str, Tensor]) -> Any:
        """Returns the gradient of gate and up, if that is needed."""
        needs, wanted = Needs.of(self.wanted), self._wanted()
        dy, scores = rows.spread(self.dy), rows.sort(self.scores)
        if "b3" in wanted:
            grads["b3"] = rows.sums(widen(dy) * scores, dy.itemsize == 2)
        if not needs.gate_up:
            return None
        through = self._with_scores_on_dy if self._scores_dy() else self._with_late_scores
        dhidden = through(rows, dy, scores, self.gate.forward(widen(both)), grads)
        if not needs.dgate_up:
            return None
        return self.gate.backward(given(dhidden), both, self.limit_has_gradient)

    # These two add the gradients of the scores and of the down projection's weight and factors.
    # They return that of the hidden values, if it is needed.

    def _with_scores_on_dy(
        self, rows: Sorted, dy: Tensor, scores: Tensor, hidden: Tensor, grads: dict[str, Tensor]
    ) -> Maybe:
        down, hidden, scored = self.down, hidden.to(dy.dtype), (dy * scores).to(dy.dtype)
        grads |= self._parameter_gradients(rows, down, scored, hidden)
        if "scores" in self._wanted():
            results = down.unrounded_forward(rows, hidden)
            grads["scores"] = rows.unsort((dy * results).sum(1, keepdim=True))
        return down.backward(rows, scored) if Needs.of(self.wanted).dgate_up else None

    def _with_late_scores(
        self, rows: Sorted, dy: Tensor, scores: Tensor, hidden: Tensor, grads: dict[str, Tensor]
    ) -> Maybe:
        needs, wants_scores, down = Needs.of(self.wanted), "scores" in self._wanted(), self.down
        if needs.hidden:
            grads |= self._parameter_gradients(rows, down, dy, (hidden * scores).to(dy.dtype))
        if not needs.dhidden:
            return None
        # The gradient of scores that are wider than dy would show this product's rounding.
        dhidden = down.backward(rows, dy, wants_scores and scores.itemsize > dy.itemsize)
        if wants_scores:
            sums = (dhidden * hidden).sum(1, keepdim=True)
            if down.bias is not None:
                sums += (widen(dy) * rows.of_expert(down.bias)).sum(1, keepdim=True)
            grads["scores"] = rows.unsort(sums)
        return widen(dhidden) * scores if needs.dgate_up else None

    def reference(self) -> list[Tensor]:
        rows, needs, wanted, both = self._sort(), Needs.of(self.wanted), self._wanted(), self.saved
        if both is None and needs.gate_up:
            both = self.gate_up.forward(rows, rows.spread(given(self.x)))
        grads: dict[str, Tensor] = {}
        dboth = self._through_down(rows, both, grads)
        if "x" in wanted:
            grads["x"] = rows.unsort(self.gate_up.backward(rows, dboth)).sum(1)
        if "b12" in wanted:
            grads["b12"] = rows.sums(dboth, dboth.itemsize == 2)
        if needs.x:
            grads |= self._parameter_gradients(
                rows, self.gate_up, dboth, rows.spread(given(self.x))
            )
        likes = {name: self._like(name) for name in wanted}
        return [own(grads[name].to(dtype), shape) for name, (shape, dtype) in likes.items()]

    def fake(self) -> list[Tensor]:
        return [
            self.dy.new_empty(shape, dtype=dtype)
            for shape, dtype in map(self._like, self._wanted())
        ]

    def flops(self) -> int:
        needs, wanted = Needs.of(self.wanted), self._wanted()
        stacks = [getattr(self, name) for name in wanted if name.startswith(("w", "lora"))]
        passes = ("x" in wanted) + (self.saved is None and needs.gate_up)
        each = sum(one.shape[1] * one.shape[2] for one in stacks)
        downs = needs.dgate_up + ("scores" in wanted) if self._scores_dy() else needs.dhidden
        each += passes * self.gate_up.multiplies() + downs * self.down.multiplies()
        return int(2 * self.experts.numel() * each)


forward, hidden, down = (
    define_by(record, f"experts_{name}(Tensor x, {SCHEMA}, bool saves) -> Tensor[]")
    for name, record in (("forward", Forward), ("hidden", _Hidden), ("down", _Down))
)

backward, backward_overwriting = (
    define_by(
        _Backward,
        f"{name}(Tensor? x, {SCHEMA}, Tensor dy, {saved}? saved, bool[] wanted, "
        "bool[] in_float, bool limit_has_gradient) -> Tensor[]",
    )
    for name, saved in (("experts_backward", "Tensor"), ("experts_backward_", "Tensor(a!)"))
)
