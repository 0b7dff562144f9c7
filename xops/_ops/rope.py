"""Rotary position embedding of q and k, [B, heads, S, head], by cos and sin, [B or 1, S, R].

`forward` returns both, each with its heads and positions in the order that they had in memory. With
`backward` it applies the transposed rotation, which gives the gradients.
"""

from typing import Any

import torch
from torch import Tensor

from xops._ops.errors import check_alike, check_beside, check_shape
from xops._ops.library import define, no_flops
from xops._ops.tensors import widen


def check(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *_: object) -> None:
    check_alike({"q": q, "k": k}, {})
    check_beside("q", q, {"cos": cos, "sin": sin})
    check_shape("q", q, "[B, heads, S, head]", None, None, None, None)
    batch, _heads, length, width = q.shape
    check_shape("k", k, "as q, with any number of heads", batch, None, length, width)
    shared = cos.dim() == 3 and cos.shape[0] == 1
    check_shape("cos", cos, "[B or 1, S, R], from q", 1 if shared else batch, length, None)
    check_shape("sin", sin, "as cos", *cos.shape)
    if cos.shape[2] % 2 or cos.shape[2] > width:
        raise ValueError(
            f"cos has shape {list(cos.shape)}, expected an even width of at most q's {width}"
        )


def _check_in_place(q: Tensor, k: Tensor, *rest: Any) -> None:
    check(q, k, *rest)
    for name, x in (("q", q), ("k", k)):
        if any(size > 1 and stride == 0 for size, stride in zip(x.shape, x.stride(), strict=True)):
            raise ValueError(f"{name} is an expanded tensor, which cannot be rotated in place")


def quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    """Each pair (a, b) as (-b, a)."""
    if interleaved:
        return torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)
    first, second = x.tensor_split(2, dim=-1)
    return torch.cat([-second, first], dim=-1)


def rotate(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, backward: bool = False
) -> Tensor:
    rotary = cos.shape[-1]
    wide, cos, sin = widen(x[..., :rotary]), cos[:, None], sin[:, None]
    if backward:
        turned = wide * cos - quarter_turn(wide * sin, interleaved)
    else:
        turned = wide * cos + quarter_turn(wide, interleaved) * sin
    return torch.cat([turned.to(x.dtype), x[..., rotary:]], dim=-1)


def _empty_alike(x: Tensor) -> Tensor:
    _, heads, length, width = x.shape
    if x.stride(1) >= x.stride(2) or heads == 0:
        return x.new_empty(x.shape)
    return x.new_empty_strided(x.shape, (length * heads * width, width, heads * width, 1))


def _forward(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *flags: bool) -> list[Tensor]:
    return [_empty_alike(x).copy_(rotate(x, cos, sin, *flags)) for x in (q, k)]


def _in_place(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> None:
    for x, rotated in [(x, rotate(x, cos, sin, interleaved)) for x in (q, k)]:
        x.copy_(rotated)


forward = define(
    "rope_forward(Tensor q, Tensor k, Tensor cos, Tensor sin, bool interleaved, bool backward) "
    "-> Tensor[]",
    reference=_forward,
    fake=lambda q, k, *_: [_empty_alike(q), _empty_alike(k)],
    flops=no_flops,
    check=check,
)

forward_in_place = define(
    "rope_forward_(Tensor(a!) q, Tensor(b!) k, Tensor cos, Tensor sin, bool interleaved) -> ()",
    reference=_in_place,
    fake=lambda *_: None,
    flops=no_flops,
    check=_check_in_place,
)
