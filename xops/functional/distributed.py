"""DTensor arguments: the fused ops run on the local shards, and no weight is ever gathered."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def is_distributed(*values: object) -> bool:
    """Whether any is a DTensor, without the time that importing that class takes."""
    for value in values:  # noqa: SIM110 (a generator would cost each small call a microsecond)
        if type(value).__name__ == "DTensor":
            return True
    return False


def _check_one_mesh(tensors: dict[str, Any]) -> None:
    given = {name: value for name, value in tensors.items() if value is not None}
    first = next(name for name, value in given.items() if is_distributed(value))
    for name, value in given.items():
        if not is_distributed(value) or value.device_mesh != given[first].device_mesh:
            raise TypeError(f"{name} must be a DTensor on the mesh of {first}")


def _by_tokens(x: Any) -> list[Any]:
    """x's placements, as far as they leave each rank whole rows."""
    from torch.distributed.tensor import Replicate

    return [p if p.is_shard() and p.dim < x.dim() - 1 else Replicate() for p in x.placements]


def _local(tensor: Any, divided: Sequence[bool]) -> Any:
    """Where the ranks divide the work on a tensor that each has whole, its gradient is a sum."""
    from torch.distributed.tensor import Partial

    if tensor is None:
        return None
    pairs = zip(tensor.placements, divided, strict=True)
    return tensor.to_local(
        grad_placements=[Partial() if work and p.is_replicate() else p for p, work in pairs]
    )


def _joined(local: Tensor, x: Any, placements: Sequence[Any]) -> Tensor:
    from torch.distributed.tensor import DTensor

    whole = torch.empty((*x.shape[:-1], local.shape[-1]), device="meta")
    return DTensor.from_local(
        local, x.device_mesh, placements, shape=whole.shape, stride=whole.stride()
    )


def gated_mlp(
    fused: Callable[..., Tensor], x: Any, w1: Any, w2: Any, w3: Any, b1: Any, b2: Any, b3: Any,
    *settings: Any,
) -> Tensor:  # fmt: skip
    """Along each dimension of the mesh, either H is sharded or the weights are replicated."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    sharded_by = {"w1": 0, "w2": 0, "w3": 1, "b1": 0, "b2": 0}
    parameters = dict(zip(sharded_by, (w1, w2, w3, b1, b2), strict=True))
    _check_one_mesh({"x": x, **parameters, "b3": b3})
    by_hidden = [not p.is_replicate() for p in w1.placements]
    for name, value in parameters.items():
        expected = tuple(Shard(sharded_by[name]) if split else Replicate() for split in by_hidden)
        if value is not None and value.placements != expected:
            raise ValueError(f"{name} has placements {value.placements}, expected {expected}")

    pairs = list(zip(_by_tokens(x), by_hidden, strict=True))
    x = x.redistribute(placements=[Replicate() if split else p for p, split in pairs])
    divided = [split or p.is_shard() for p, split in pairs]
    y = fused(*(_local(value, divided) for value in (x, *parameters.values())), None, *settings)
    y = _joined(y, x, [Partial() if split else p for p, split in pairs])
    return y if b3 is None else y + b3.to(y.dtype)


def rms_norm(
    fused: Callable[..., Sequence[Tensor]], x: Any, weight: Any, residual: Any, *settings: Any
) -> list[Tensor]:
    _check_one_mesh({"x": x, "weight": weight, "residual": residual})
    if weight is not None and not all(p.is_replicate() for p in weight.placements):
        raise ValueError(f"weight has placements {weight.placements}, expected it replicated")
    placements = _by_tokens(x if residual is None else residual)
    x, residual = (t if t is None else t.redistribute(placements=placements) for t in (x, residual))
    divided = [p.is_shard() for p in placements]
    results = fused(*(_local(value, divided) for value in (x, weight, residual)), *settings)
    return [_joined(result, x, placements) for result in results]
