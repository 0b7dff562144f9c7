"""[a @ b, a.sum(1)] in one pass over a."""

from torch import Tensor

from xops._ops.errors import check_alike, check_shape
from xops._ops.library import define


def check(a: Tensor, b: Tensor) -> None:
    check_alike({"a": a, "b": b}, {})
    check_shape("a", a, "[M, K]", None, None)
    check_shape("b", b, "[K, N], with K from a", a.shape[1], None)


def plain(a: Tensor, b: Tensor) -> list[Tensor]:
    return [a @ b, a.sum(1, dtype=a.dtype)]


forward = define(
    "operand_sum_forward(Tensor a, Tensor b) -> Tensor[]",
    reference=plain,
    fake=lambda a, b: [a.new_empty((a.shape[0], b.shape[1])), a.new_empty(a.shape[0])],
    flops=lambda a, b: 2 * a.numel() * b.shape[1],
    check=check,
)
