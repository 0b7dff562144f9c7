"""RMSNorm over the last dimension.

`forward` returns y and, with a residual, the sum that it normalised. `backward` takes whichever was
normalised as x, adds `dsum` to its gradient, and returns the wanted gradients of x and the weight.
"""

import torch
from torch import Tensor

from xops._ops.errors import check_alike, check_beside, check_has_rows, check_shape
from xops._ops.library import define, no_flops
from xops._ops.tensors import Maybe, widen


def check(x: Tensor, weight: Maybe, residual: Maybe, eps: float, offset: float) -> None:
    check_alike({"x": x}, {"residual": residual})
    check_has_rows(x)
    check_shape("residual", residual, "as x", *x.shape)
    if not eps >= 0:
        raise ValueError(f"eps is {eps}, expected 0 or more")
    if weight is not None:
        check_beside("x", x, {"weight": weight})
        check_shape("weight", weight, "[D], with D from x", x.shape[-1])
    elif offset != 0:
        raise ValueError(f"offset is {offset}, but there is no weight to add it to")


def _scale(wide: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)


def _gained(wide: Tensor, weight: Maybe, offset: float) -> Tensor:
    return wide if weight is None else wide * (weight.to(wide.dtype) + offset)


def plain(x: Tensor, weight: Maybe, residual: Maybe, eps: float, offset: float) -> list[Tensor]:
    total = x if residual is None else (x + residual).contiguous()
    wide = widen(total)
    y = _gained(wide * _scale(wide, eps), weight, offset).to(x.dtype).contiguous()
    return [y] if residual is None else [y, total]


def _fake_forward(x: Tensor, weight: Maybe, residual: Maybe, *_: float) -> list[Tensor]:
    return [x.new_empty(x.shape) for _ in range(1 if residual is None else 2)]


def _backward(
    dy: Tensor, dsum: Maybe, x: Tensor, weight: Maybe, eps: float, offset: float,
    wants_x: bool, wants_weight: bool,
) -> list[Tensor]:  # fmt: skip
    dy, wide = widen(dy), widen(x)
    scale = _scale(wide, eps)
    normal, grads = wide * scale, []
    if wants_x:
        dnormal = _gained(dy, weight, offset)
        dx = scale * (dnormal - normal * (dnormal * normal).mean(-1, keepdim=True))
        grads.append((dx if dsum is None else dx + dsum).to(x.dtype).contiguous())
    if wants_weight and weight is not None:
        grads.append((dy * normal).sum_to_size(weight.shape).to(weight.dtype))
    return grads


def _fake_backward(
    dy: Tensor, dsum: Maybe, x: Tensor, weight: Tensor, eps: float, offset: float, *wanted: bool
) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, wants in zip((x, weight), wanted, strict=True) if wants]


forward = define(
    "rms_norm_forward(Tensor x, Tensor? weight, Tensor? residual, float eps, float offset) "
    "-> Tensor[]",
    reference=plain,
    fake=_fake_forward,
    flops=no_flops,
    check=check,
)

backward = define(
    "rms_norm_backward(Tensor dy, Tensor? dsum, Tensor x, Tensor? weight, float eps, float offset, "
    "bool wants_x, bool wants_weight) -> Tensor[]",
    reference=_backward,
    fake=_fake_backward,
    flops=no_flops,
)
