"""The gated MLP, one op each way. T is tokens, D the input width, H hidden and O output.

`forward` returns y and, if `planes` is not 0, what the backward will need as [planes, T, H]: gate
and up (2), or the hidden values (1), which are enough for the down projection's gradients. With w2
None, w1 and b1 are packed: [2H, D] and [2H], gate first.

`backward` returns the gradients whose bits are set in `wanted`, in the order of the bits, and in
fp32 where `in_float` has the bit too. Arguments that these do not need may be None. Without
`saved`, it computes gate and up again. `backward_overwriting` may destroy `saved`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from xops._ops.activation import gated, gated_grads
from xops._ops.errors import check_alike, check_has_rows, check_shape
from xops._ops.library import define
from xops._ops.tensors import Maybe, as_matrix, own, token_count

X, W1, W2, W3, B1, B2, B3 = BITS = tuple(1 << i for i in range(7))
BELOW_HIDDEN = X | W1 | W2 | B1 | B2


def check(
    x: Tensor, w1: Tensor, w2: Maybe, w3: Tensor, b1: Maybe, b2: Maybe, b3: Maybe, *_: object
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


def project(x: Tensor, w1: Tensor, w2: Maybe, b1: Maybe, b2: Maybe) -> tuple[Tensor, ...]:
    """Gate and up."""
    if w2 is None:
        return tuple(F.linear(x, w1, b1).tensor_split(2, dim=-1))
    return F.linear(x, w1, b1), F.linear(x, w2, b2)


def _new_saved(x: Tensor, planes: int, h: int) -> Tensor:
    pitch = (h + 63) // 64 * 64  # as padded() in csrc/ops/call.h
    t = token_count(x)
    return x.new_empty_strided((planes, t, h), (t * pitch, pitch, 1))


def _forward(
    x: Tensor, w1: Tensor, w2: Maybe, w3: Tensor, b1: Maybe, b2: Maybe, b3: Maybe,
    activation: int, planes: int,
) -> list[Tensor]:  # fmt: skip
    gate, up = project(as_matrix(x), w1, w2, b1, b2)
    hidden = gated(gate, up, activation)
    y = own(F.linear(hidden, w3, b3), (*x.shape[:-1], w3.shape[0]))
    if planes == 0:
        return [y]
    saved = _new_saved(x, planes, w3.shape[1])
    for index, values in enumerate((gate, up) if planes == 2 else (hidden,)):
        saved[index] = values
    return [y, saved]


def _fake_forward(
    x: Tensor, w1: Tensor, w2: Maybe, w3: Tensor, b1: Maybe, b2: Maybe, b3: Maybe,
    activation: int, planes: int,
) -> list[Tensor]:  # fmt: skip
    y = x.new_empty((*x.shape[:-1], w3.shape[0]))
    return [y, _new_saved(x, planes, w3.shape[1])] if planes else [y]


def _forward_flops(x: Tensor, w1: Tensor, w2: Maybe, w3: Tensor, *_: object) -> int:
    o, h = w3.shape
    return 2 * token_count(x) * h * (2 * x.shape[-1] + o)


def _backward(
    dy: Tensor, saved: Maybe, x: Maybe, w1: Maybe, w2: Maybe, w3: Maybe, b1: Maybe, b2: Maybe,
    activation: int, packed: bool, wanted: int, in_float: int,
) -> list[Tensor]:  # fmt: skip
    shape, dy = dy.shape[:-1], as_matrix(dy)
    x = None if x is None else as_matrix(x)
    planes: tuple[Tensor, ...] = ()
    if saved is not None:
        planes = saved.unbind()
    elif wanted & ~B3:
        planes = project(_given(x), _given(w1), w2, b1, b2)

    grads = {B3: dy.sum(0)} if wanted & B3 else {}
    if wanted & W3:
        grads[W3] = dy.T @ (gated(planes[0], planes[1], activation) if planes[1:] else planes[0])
    if wanted & BELOW_HIDDEN:
        parts = gated_grads(dy @ _given(w3), planes[0], planes[1], activation)
        if packed:
            parts = [torch.cat(parts, dim=1)]
        for part, weight, w_bit, b_bit in zip(parts, (w1, w2), (W1, W2), (B1, B2), strict=False):
            if wanted & X:
                dx = part @ _given(weight)
                grads[X] = grads[X] + dx if X in grads else dx
            if wanted & w_bit:
                grads[w_bit] = part.T @ _given(x)
            if wanted & b_bit:
                grads[b_bit] = part.sum(0)
    if wanted & X:
        grads[X] = own(grads[X], (*shape, grads[X].shape[1]))
    return [grads[bit].float() if in_float & bit else grads[bit] for bit in sorted(grads)]


def _given(tensor: Maybe) -> Tensor:
    if tensor is None:
        raise ValueError("a tensor that the wanted gradients need is None")
    return tensor


def _widths(saved: Maybe, x: Maybe, w1: Maybe, w3: Maybe) -> tuple[int, int]:
    """D and H, or 0 for one that no wanted gradient depends on."""
    d = next((tensor.shape[-1] for tensor in (x, w1) if tensor is not None), 0)
    h = next((tensor.shape[-1] for tensor in (saved, w3) if tensor is not None), 0)
    return d, h


def _fake_backward(
    dy: Tensor, saved: Maybe, x: Maybe, w1: Maybe, w2: Maybe, w3: Maybe, b1: Maybe, b2: Maybe,
    activation: int, packed: bool, wanted: int, in_float: int,
) -> list[Tensor]:  # fmt: skip
    (d, h), o = _widths(saved, x, w1, w3), dy.shape[-1]
    h1 = 2 * h if packed else h
    shapes = ((*dy.shape[:-1], d), (h1, d), (h, d), (o, h), (h1,), (h,), (o,))
    return [
        dy.new_empty(shape, dtype=torch.float32 if in_float & bit else dy.dtype)
        for bit, shape in zip(BITS, shapes, strict=True)
        if wanted & bit
    ]


def _backward_flops(
    dy: Tensor, saved: Maybe, x: Maybe, w1: Maybe, w2: Maybe, w3: Maybe, b1: Maybe, b2: Maybe,
    activation: int, packed: bool, wanted: int, in_float: int,
) -> int:  # fmt: skip
    (d, h), o = _widths(saved, x, w1, w3), dy.shape[-1]
    widths = [
        (saved is None and wanted & ~B3, 2 * d),
        (wanted & BELOW_HIDDEN, o),
        (wanted & X, 2 * d),
        (wanted & W1, 2 * d if packed else d),
        (wanted & W2, d),
        (wanted & W3, o),
    ]
    return 2 * token_count(dy) * h * sum(width for runs, width in widths if runs)


forward = define(
    "gated_mlp_forward(Tensor x, Tensor w1, Tensor? w2, Tensor w3, Tensor? b1, Tensor? b2, "
    "Tensor? b3, int activation, int planes) -> Tensor[]",
    reference=_forward,
    fake=_fake_forward,
    flops=_forward_flops,
    check=check,
)

backward, backward_overwriting = (
    define(
        f"{name}(Tensor dy, {saved}? saved, Tensor? x, Tensor? w1, Tensor? w2, Tensor? w3, "
        "Tensor? b1, Tensor? b2, int activation, bool packed, int wanted, int in_float) "
        "-> Tensor[]",
        reference=_backward,
        fake=_fake_backward,
        flops=_backward_flops,
    )
    for name, saved in (("gated_mlp_backward", "Tensor"), ("gated_mlp_backward_", "Tensor(a!)"))
)
