"""Several tensors times two fp32 scalars, from one launch. In place, a product of 1 is free."""

from torch import Tensor

from xops._ops.library import define, no_flops
from xops._ops.tensors import widen


def _scale(tensors: list[Tensor], first: Tensor, second: Tensor) -> list[Tensor]:
    return [(widen(tensor) * (first * second)).to(tensor.dtype).contiguous() for tensor in tensors]


def _scale_in_place(tensors: list[Tensor], first: Tensor, second: Tensor) -> None:
    for tensor, scaled in zip(tensors, _scale(tensors, first, second), strict=True):
        tensor.copy_(scaled)


scale = define(
    "scale(Tensor[] tensors, Tensor first, Tensor second) -> Tensor[]",
    reference=_scale,
    fake=lambda tensors, *_: [tensor.new_empty(tensor.shape) for tensor in tensors],
    flops=no_flops,
)

scale_in_place = define(
    "scale_(Tensor(a!)[] tensors, Tensor first, Tensor second) -> ()",
    reference=_scale_in_place,
    fake=lambda *_: None,
    flops=no_flops,
)
