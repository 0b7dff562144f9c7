"""The gated MLP, one op each way. T is tokens, D the input width, H hidden and O output.

`forward` returns y and, if `planes` is not 0, what the backward will need as [planes, T, H]: gate
and up (2), or the hidden values (1), which are enough for the down projection's gradients. With w2
None, w1 and b1 are packed: [2H, D] and [2H], gate first. `hidden` stops before the down
projection, and returns the hidden values as [1, T, H], and then gate and up if `planes` is 2.

`backward` returns the gradients whose bits are set in `wanted`, in the order of the bits, and in
fp32 where `in_float` has the bit too. Arguments that these do not need may be None. Without
`saved`, it computes gate and up again. `backward_overwriting` may destroy `saved`.

The adapters' projections are gate, up and down, also where the first two are packed.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xops._ops import adapters
from xops._ops.activation import gated, gated_grads
from xops._ops.adapters import Adapters
from xops._ops.errors import check_alike, check_has_rows, check_shape
from xops._ops.library import define
from xops._ops.tensors import Maybe, any_width, as_matrix, given, new_padded, own, token_count

X, W1, W2, W3, B1, B2, B3 = BITS = tuple(1 << i for i in range(7))
BELOW_HIDDEN = X | W1 | W2 | B1 | B2


def check(
    x: Tensor, w1: Tensor, w2: Maybe, w3: Tensor, b1: Maybe, b2: Maybe, b3: Maybe, *rest: Any
) -> None:
    packed = w2 is None
    w, b = ("w12", "b12") if packed else ("w1", "b1")
    check_alike({"x": x, w: w1, "w3": w3}, {"w2": w2, b: b1, "b2": b2, "b3": b3})
    check_has_rows(x)
    d = x.shape[-1]
    check_shape(w, w1, f"[{'2H' if packed else 'H'}, D], with D from x", None, d)
    if packed and w1.shape[0] % 2:
        raise ValueError(f"w12 has shape {list(w1.shape)}, expected an even number of rows (2H)")
    h = w1.shape[0] // 2 if packed else w1.shape[0]
    meaning = "the up projection, as w1"
    if w2 is not None and w2.dim() == 2 and w2.shape != w1.shape and w3.shape == w1.shape:
        meaning += "; Meta's Llama checkpoints call the down projection w2: pass their w1, w3, w2"
    check_shape("w2", w2, meaning, h, d)
    check_shape("w3", w3, f"[O, H], with H from {w}", None, h)
    check_shape(b, b1, f"one for each row of {w}", w1.shape[0])
    check_shape("b2", b2, "one for each row of w2", h)
    check_shape("b3", b3, "one for each row of w3", w3.shape[0])
    layers = [("w1", h, d), ("w2", h, d), ("w3", w3.shape[0], h)]
    adapters.check(x, layers, *rest[2:] or adapters.NONE)


def project(
    x: Tensor, w1: Tensor, w2: Maybe, b1: Maybe, b2: Maybe, lora: Adapters
) -> tuple[Tensor, ...]:
    """Gate and up."""
    first = F.linear(x, w1, b1)
    gate, up = first.tensor_split(2, dim=-1) if w2 is None else (first, F.linear(x, w2, b2))
    return lora.add(0, x, gate), lora.add(1, x, up)


def _as_planes(*matrices: Tensor) -> Tensor:
    planes = new_padded(matrices[0], len(matrices), *matrices[0].shape)
    for index, values in enumerate(matrices):
        planes[index] = values
    return planes


def _forward(
    x: Tensor, w1: Tensor, w2: Maybe, w3: Tensor, b1: Maybe, b2: Maybe, b3: Maybe,
    activation: int, planes: int, *rest: Any,
) -> list[Tensor]:  # fmt: skip
    lora = Adapters(*rest)
    gate, up = project(as_matrix(x), w1, w2, b1, b2, lora)
    hidden = gated(gate, up, activation)
    y = own(lora.add(2, hidden, F.linear(hidden, w3, b3)), (*x.shape[:-1], w3.shape[0]))
    saved = [_as_planes(gate, up) if planes == 2 else _as_planes(hidden)] if planes else []
    return [y, *saved, *lora.new_u(x)]


def _hidden(
    x: Tensor, w1: Tensor, w2: Maybe, w3: Tensor, b1: Maybe, b2: Maybe, b3: Maybe,
    activation: int, planes: int, *rest: Any,
) -> list[Tensor]:  # fmt: skip
    lora = Adapters(*rest)
    gate, up = project(as_matrix(x), w1, w2, b1, b2, lora)
    hidden = gated(gate, up, activation)
    lora.reduce(2, hidden)
    return [_as_planes(hidden), *([_as_planes(gate, up)] if planes == 2 else []), *lora.new_u(x)]


def _fake_hidden(x: Tensor, w1: Tensor, w2: Maybe, w3: Tensor, *rest: Any) -> list[Tensor]:
    counts = (1, 2) if rest[4] == 2 else (1,)
    planes = [new_padded(x, count, token_count(x), w3.shape[1]) for count in counts]
    return [*planes, *Adapters(*rest[5:]).new_u(x)]


def _hidden_flops(x: Tensor, w1: Tensor, w2: Maybe, w3: Tensor, *rest: Any) -> int:
    down = w3.numel() + sum(adapter.b.numel() for adapter in Adapters(*rest[5:]).of(2))
    return _forward_flops(x, w1, w2, w3, *rest) - 2 * token_count(x) * down


def _fake_forward(
    x: Tensor, w1: Tensor, w2: Maybe, w3: Tensor, b1: Maybe, b2: Maybe, b3: Maybe,
    activation: int, planes: int, *lora: Any,
) -> list[Tensor]:  # fmt: skip
    saved = [new_padded(x, planes, token_count(x), w3.shape[1])] if planes else []
    return [x.new_empty((*x.shape[:-1], w3.shape[0])), *saved, *Adapters(*lora).new_u(x)]


def _forward_flops(x: Tensor, w1: Tensor, w2: Maybe, w3: Tensor, *rest: Any) -> int:
    (o, h), tokens = w3.shape, token_count(x)
    return 2 * tokens * h * (2 * x.shape[-1] + o) + Adapters(*rest[5:]).forward_flops(tokens)


def _backward(
    dy: Tensor, saved: Maybe, x: Maybe, w1: Maybe, w2: Maybe, w3: Maybe, b1: Maybe, b2: Maybe,
    activation: int, packed: bool, wanted: int, in_float: int, *rest: Any,
) -> list[Tensor]:  # fmt: skip
    lora, u = Adapters(*rest[:3]), rest[3]
    needs, shape, dy = adapters.needs(wanted, lora.settings), dy.shape[:-1], as_matrix(dy)
    x = None if x is None else as_matrix(x)
    planes: tuple[Tensor, ...] = ()
    if saved is not None:
        planes = saved.unbind()
    elif needs & ~B3:
        planes = project(given(x), given(w1), w2, b1, b2, lora)

    grads, hidden = {B3: dy.sum(0)} if wanted & B3 else {}, None
    if needs & W3:
        hidden = gated(planes[0], planes[1], activation) if planes[1:] else planes[0]
    if wanted & W3:
        grads[W3] = dy.T @ given(hidden)
    dhidden = dy @ given(w3) if needs & BELOW_HIDDEN else None
    dhidden = lora.backward(2, dy, hidden, u, dhidden, wanted, grads)
    if dhidden is not None:
        halves = gated_grads(dhidden, planes[0], planes[1], activation)
        parts, dx = [torch.cat(halves, dim=1)] if packed else halves, None
        for part, weight, w_bit, b_bit in zip(parts, (w1, w2), (W1, W2), (B1, B2), strict=False):
            if wanted & X:
                dx = part @ given(weight) if dx is None else dx + part @ given(weight)
            if wanted & w_bit:
                grads[w_bit] = part.T @ given(x)
            if wanted & b_bit:
                grads[b_bit] = part.sum(0)
        for projection, half in enumerate(halves):
            dx = lora.backward(projection, half, x, u, dx, wanted, grads)
        if dx is not None:
            grads[X] = own(dx, (*shape, dx.shape[1]))
    return [grads[bit].float() if in_float & bit else grads[bit] for bit in sorted(grads)]


def _fake_backward(
    dy: Tensor, saved: Maybe, x: Maybe, w1: Maybe, w2: Maybe, w3: Maybe, b1: Maybe, b2: Maybe,
    activation: int, packed: bool, wanted: int, in_float: int, *rest: Any,
) -> list[Tensor]:  # fmt: skip
    d, h, o = any_width(x, w1), any_width(saved, w3), dy.shape[-1]
    h1 = 2 * h if packed else h
    shapes = ((*dy.shape[:-1], d), (h1, d), (h, d), (o, h), (h1,), (h,), (o,))
    return [
        dy.new_empty(shape, dtype=torch.float32 if in_float & bit else dy.dtype)
        for bit, shape in zip(BITS, shapes, strict=True)
        if wanted & bit
    ] + Adapters(*rest[:3]).new_gradients(wanted)


def _backward_flops(
    dy: Tensor, saved: Maybe, x: Maybe, w1: Maybe, w2: Maybe, w3: Maybe, b1: Maybe, b2: Maybe,
    activation: int, packed: bool, wanted: int, in_float: int, *rest: Any,
) -> int:  # fmt: skip
    d, h, o = any_width(x, w1), any_width(saved, w3), dy.shape[-1]
    lora, tokens = Adapters(*rest[:3]), token_count(dy)
    needs = adapters.needs(wanted, lora.settings)
    feeding_dx = [0, 1, 2] if wanted & X else [2] if needs & BELOW_HIDDEN else []
    widths = [
        (saved is None and needs & ~B3, 2 * d),
        (needs & BELOW_HIDDEN, o),
        (wanted & X, 2 * d),
        (wanted & W1, 2 * d if packed else d),
        (wanted & W2, d),
        (wanted & W3, o),
    ]
    base = 2 * tokens * h * sum(width for runs, width in widths if runs)
    return base + lora.backward_flops(tokens, wanted, feeding_dx)


_FORWARD_SCHEMA = (
    "(Tensor x, Tensor w1, Tensor? w2, Tensor w3, Tensor? b1, Tensor? b2, Tensor? b3, "
    f"int activation, int planes, {adapters.SCHEMA}) -> Tensor[]"
)

forward = define(
    f"gated_mlp_forward{_FORWARD_SCHEMA}",
    reference=_forward,
    fake=_fake_forward,
    flops=_forward_flops,
    check=check,
)

hidden = define(
    f"gated_mlp_hidden{_FORWARD_SCHEMA}",
    reference=_hidden,
    fake=_fake_hidden,
    flops=_hidden_flops,
    check=check,
)

backward, backward_overwriting = (
    define(
        f"{name}(Tensor dy, {saved}? saved, Tensor? x, Tensor? w1, Tensor? w2, Tensor? w3, "
        "Tensor? b1, Tensor? b2, int activation, bool packed, int wanted, int in_float, "
        f"{adapters.SCHEMA}, Tensor? u) -> Tensor[]",
        reference=_backward,
        fake=_fake_backward,
        flops=_backward_flops,
    )
    for name, saved in (("gated_mlp_backward", "Tensor"), ("gated_mlp_backward_", "Tensor(a!)"))
)
