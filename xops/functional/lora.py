"""Projections and gated MLPs with low-rank adapters."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from xops._ops.activation import SILU, gelu_activation
from xops._ops.errors import check_numbers, check_tensor
from xops._ops.layer import MOST_ADAPTERS
from xops._ops.tensors import Maybe
from xops.functional.layers import Layer, LoRA, mlp, project

AnyAdapters = LoRA | Sequence[LoRA] | None
NO_BIASES = (None, None, None)


def _layers(x: Tensor, names: Sequence[str], *columns: Any) -> list[Layer]:
    """Checks a public function's weights, adapters and biases, as far as the ops do not."""
    for name, values in zip(("weights", "adapters", "biases"), columns, strict=True):
        if type(values) not in (tuple, list) or len(values) != len(names):
            found = len(values) if type(values) in (tuple, list) else f"a {type(values).__name__}"
            raise TypeError(f"{name} must be a tuple or list of {len(names)}, but got {found}")
    for name, tensor in zip(("x", *names), (x, *columns[0]), strict=True):
        check_tensor(name, tensor)
    return [
        Layer(weight, bias, _checked(name, adapters))
        for name, weight, adapters, bias in zip(names, *columns, strict=True)
    ]


def _checked(name: str, given: Any) -> Sequence[LoRA]:
    adapters = [] if given is None else given if type(given) in (tuple, list) else [given]
    if len(adapters) > MOST_ADAPTERS:
        raise ValueError(f"{name} has {len(adapters)} adapters, expected at most {MOST_ADAPTERS}")
    for adapter in adapters:
        if not isinstance(adapter, LoRA):
            raise TypeError(
                f"{name}'s adapter is a {type(adapter).__name__}, expected an xops.LoRA"
            )
        for letter, factor in zip("ab", adapter, strict=False):
            check_tensor(f"{letter} of {name}'s adapter", factor)
        if type(adapter.scale) is not float or type(adapter.dropout) is not float:
            whose = f"of {name}'s adapter"
            check_numbers({f"scale {whose}": adapter.scale, f"dropout {whose}": adapter.dropout})
        if not 0 <= adapter.dropout <= 1:
            raise ValueError(f"dropout of {name}'s adapter is {adapter.dropout}, expected 0 to 1")
    return adapters


def lora_linear(x: Tensor, weight: Tensor, adapter: AnyAdapters, bias: Maybe = None) -> Tensor:
    """linear(x, weight, bias) plus the products of its adapters, fused.

    Args:
        x: [..., D].
        weight: [N, D], or a bitsandbytes Params4bit of that shape.
        adapter: a `LoRA`, a list of up to four, or None. Their dtype need not be x's.
        bias: [N].
    """
    return project(x, _layers(x, ["weight"], [weight], [adapter], [bias]), alone=True)[0]


def lora_qkv(
    x: Tensor,
    weights: Sequence[Tensor],
    adapters: Sequence[AnyAdapters],
    biases: Sequence[Maybe] = NO_BIASES,
) -> tuple[Tensor, ...]:
    """`lora_linear` for three projections of x at once. Each argument has one entry for each."""
    layers = _layers(x, ["wq", "wk", "wv"], weights, adapters, biases)
    return tuple(project(x, layers, alone=True))


def lora_swiglu(
    x: Tensor,
    weights: Sequence[Tensor],
    adapters: Sequence[AnyAdapters],
    biases: Sequence[Maybe] = NO_BIASES,
    *,
    recompute: bool = False,
) -> Tensor:
    """`swiglu` with `lora_linear` as its projections: gate, up and down, in each argument."""
    layers = _layers(x, ["w1", "w2", "w3"], weights, adapters, biases)
    return mlp(x, layers, SILU, recompute, alone=True)


def lora_geglu(
    x: Tensor,
    weights: Sequence[Tensor],
    adapters: Sequence[AnyAdapters],
    biases: Sequence[Maybe] = NO_BIASES,
    *,
    approximate: str = "none",
    recompute: bool = False,
) -> Tensor:
    """`lora_swiglu` with F.gelu(gate, approximate=approximate) as the activation."""
    layers = _layers(x, ["w1", "w2", "w3"], weights, adapters, biases)
    return mlp(x, layers, gelu_activation(approximate), recompute, alone=True)
