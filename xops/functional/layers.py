"""From linear layers, with or without adapters, to the ops that run them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from xops._ops.activation import activate
from xops._ops.dropout import LEVELS
from xops._ops.layer import MOST_ADAPTERS, NO_LORA, Layers
from xops._ops.projections import names_of
from xops._ops.tensors import Maybe
from xops.functional.autocast import autocast_dtype
from xops.functional.entry import is_recorded
from xops.functional.gated_mlp import gated_mlp
from xops.functional.gated_mul import gated_mul
from xops.functional.projections import projections
from xops.functional.quantized import Quantized, dense, is_4bit


class LoRA(NamedTuple):
    """Adds scale * linear(linear(dropout(x), a), b) to a projection's result."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float = 1.0
    dropout: float = 0.0  # a probability; pass 0 for evaluation


class Layer(NamedTuple):
    weight: Any
    bias: Maybe
    adapters: Sequence[LoRA]


def draw_seed(device: torch.device) -> Tensor:
    """On the device and from its generator, so that checkpointing and CUDA graphs see to it."""
    return torch.randint((1 << 63) - 1, (), device=device)


def _seed(x: Tensor, layers: Sequence[Layer]) -> Maybe:
    for layer in layers:
        for adapter in layer.adapters:
            if adapter.dropout:
                return draw_seed(x.device)
    return None


def _encode(layers: Sequence[Layer], seed: Maybe, streams: Iterator[int]) -> tuple[Any, ...]:
    """The adapters as the ops take them."""
    settings: list[float] = []
    factors: list[Tensor] = []
    for index, layer in enumerate(layers):
        for a, b, scale, dropout in layer.adapters:
            threshold = 0
            if dropout:
                threshold = min(round(dropout * LEVELS), LEVELS - 1)
                scale = scale / (1 - dropout) if dropout < 1 else 0.0
            settings += index, next(streams), threshold, scale
            factors += a, b
    return settings, seed, factors


def _factors(layers: Sequence[Layer]) -> list[Tensor]:
    return [factor for layer in layers for adapter in layer.adapters for factor in adapter[:2]]


def _weights(x: Tensor, layers: Sequence[Layer]) -> Sequence[Any]:
    """Only our own autograd functions can let go of a dequantised weight."""
    weights = [Quantized(w) if is_4bit(w) else w for w, _, _ in layers]
    if Quantized not in map(type, weights) or is_recorded(x, *_factors(layers)):
        return weights
    return dense(weights, autocast_dtype(x) or x.dtype)


def _needs_fp32(x: Tensor, layers: Sequence[Layer], alone: bool) -> bool:
    """Whether the adapters' gradients must be computed in fp32, as plain PyTorch would.

    That is so without autocast, for adapters of another dtype, in a call that stands `alone`. In a
    model, x and dy carry bf16's error already, and only fp16's range is a reason to pay for it.
    """
    if not (x.dtype is torch.float16 or (alone and x.dtype is torch.bfloat16)) or autocast_dtype(x):
        return False
    return any(factor.dtype != x.dtype and factor.requires_grad for factor in _factors(layers))


def project_plainly(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Maybe]) -> Any:
    """`project` for ordinary weights without adapters, in a fraction of its time on the host."""
    absent = [None] * (3 - len(weights))
    return projections(x, *weights, *absent, *biases, *absent, False, *NO_LORA)


def _project(x: Tensor, layers: Sequence[Layer], wide: bool, *masks: Any) -> Sequence[Tensor]:
    absent = [None] * (3 - len(layers))
    parameters = *_weights(x, layers), *absent, *[layer.bias for layer in layers], *absent
    results: Sequence[Tensor] = projections(x, *parameters, wide, *_encode(layers, *masks))
    return results


def _project_apart(x: Tensor, layers: Sequence[Layer], *masks: Any) -> Sequence[Tensor]:
    """The adapters run in plain PyTorch and their own dtype, so they round as PEFT's do."""
    ys = _project(x, [layer._replace(adapters=()) for layer in layers], False, *masks)
    results = []
    linears = Layers((), (), *_encode(layers, *masks)).linears
    for (name, _), linear, y in zip(names_of(len(ys)), linears, ys, strict=False):
        linear.check_adapters(x, name, y.shape[-1], x.shape[-1])
        results.append(linear.forward(x, y))
    return results


def _project_in_fp32(
    x: Tensor, layers: Sequence[Layer], alone: bool, *masks: Any
) -> Sequence[Tensor]:
    return _project_apart(x, layers, *masks) if alone else _project(x, layers, True, *masks)


def _streams() -> Iterator[int]:
    return iter(range(3 * MOST_ADAPTERS))


def project(x: Tensor, layers: Sequence[Layer], alone: bool = False) -> Sequence[Tensor]:
    """The results of one to three layers on x."""
    if _needs_fp32(x, layers, alone):
        return _project_in_fp32(x, layers, alone, _seed(x, layers), _streams())
    return _project(x, layers, False, _seed(x, layers), _streams())


def _mlp_by_parts(
    x: Tensor, layers: Sequence[Layer], activation: int, alone: bool, seed: Maybe
) -> Any:
    streams = _streams()
    gate, *up = _project_in_fp32(x, layers[:-1], alone, seed, streams)
    if alone:  # which rounds as PEFT does throughout
        gate, other = (gate, up[0]) if up else gate.chunk(2, -1)
        hidden = activate(gate, activation) * other
    else:
        hidden = gated_mul(gate, up[0] if up else None, activation)
    return _project_in_fp32(hidden, layers[-1:], alone, seed, streams)[0]


def mlp(
    x: Tensor,
    layers: Sequence[Layer],
    activation: int,
    recompute: bool,
    residual: Maybe = None,
    alone: bool = False,
) -> Tensor:
    """The layers are gate, up and down; or gate and up packed, and down."""
    seed, streams, packed = _seed(x, layers), _streams(), len(layers) == 2
    if _needs_fp32(x, layers, alone):
        again = functools.partial(checkpoint, _mlp_by_parts, use_reentrant=False)
        run: Callable[..., Tensor] = again if recompute else _mlp_by_parts
        y = run(x, layers, activation, alone, seed)
        return y if residual is None else y + residual

    weights, biases = [*_weights(x, layers)], [layer.bias for layer in layers]
    if packed:
        # Both halves of an adapter have the same A and the same mask.
        inner, down = layers
        halves = [[one._replace(b=one.b.chunk(2)[i]) for one in inner.adapters] for i in (0, 1)]
        layers = [*(inner._replace(adapters=half) for half in halves), down]
        streams = iter([*range(len(inner.adapters)), *streams])
        weights.insert(1, None)
        biases.insert(1, None)
    lora = _encode(layers, seed, streams)
    result: Tensor = gated_mlp(x, *weights, *biases, activation, recompute, *lora, residual)
    return result
