"""Small random tensors that allow only smooth arithmetic and the moving of elements.

Two functions made of such operations that agree on random float64 inputs agree everywhere. So one
comparison recognises a formula however it is written. A clamp, a comparison or a rounding could
hide between the random values, and is refused.
"""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.float16}
_CASTS |= {"bfloat16": torch.bfloat16}
# Autocast runs these in fp32, whatever their input is.
_AUTOCAST_WIDENS = {"pow", "rsqrt", "reciprocal", "rdiv", "sum", "norm", "rms_norm", "square"}
_ARITHMETIC = {"add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "neg", "sqrt", "mean"}
_ACTIVATIONS = {"silu", "gelu", "sigmoid", "tanh", "erf", "exp", "dropout"}
_MOVES = {
    *("getitem", "chunk", "split", "unbind", "cat", "concat", "stack", "repeat_interleave"),
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose"),
    *("contiguous", "clone", "view_as_complex", "view_as_real"),
}
OPERATIONS = _AUTOCAST_WIDENS | _ARITHMETIC | _ACTIVATIONS | _MOVES


class Unsupported(Exception):
    """Its text completes a sentence about the module, such as "uses clamp"."""


class Clamp(NamedTuple):
    """Its result is a new random tensor, so the rest of the function is still smooth."""

    values: Tensor
    bounds: tuple[Any, Any]
    result: Tensor


class Experiment:
    """Makes probes, and notes what is done with them."""

    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)
        self.numbers: list[float] = []  # that met a probe
        self.dtypes: set[torch.dtype] = set()  # that any probe had
        self.depends_on_autocast = False
        self.clamps: list[Clamp] | None = None  # where they are allowed

    def random(self, shape: tuple[int, ...], dtype: torch.dtype, scale: Any = 1.0) -> "Probe":
        exact = torch.complex128 if dtype.is_complex else torch.float64
        return self.probe(torch.randn(shape, dtype=exact, generator=self.generator) * scale, dtype)

    def probe(self, exact: Tensor, dtype: torch.dtype) -> "Probe":
        probe: Probe = torch.empty(0, dtype=dtype).as_subclass(Probe)
        vars(probe).update(exact=exact, claimed=dtype, experiment=self)
        self.dtypes.add(dtype)
        return probe

    def require_no_rounding_below(self, *given: torch.dtype) -> None:
        for dtype in self.dtypes - {*given, torch.float32, torch.float64, torch.complex64}:
            raise Unsupported(f"rounds to {dtype}")


def agree(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    return bool(((actual - expected).abs() <= 1e-9 * expected.abs().amax(-1, True)).all())


class _Count(int):
    """A number of tokens or heads. It may be passed on, but nothing may depend on it."""

    def _refuse(self, *_: object) -> NoReturn:
        raise Unsupported("depends on the number of tokens")

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __int__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __float__ = _refuse
    __floordiv__ = __truediv__ = __mod__ = __hash__ = _refuse


class Probe(Tensor):
    """It claims a dtype, which follows PyTorch's rules, but computes in float64."""

    exact: Tensor
    claimed: torch.dtype
    experiment: Experiment

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__
        if name.startswith("__") and not name.startswith("__i"):
            name = name.strip("_")
        leaves = tree_leaves((args, kwargs))
        probes = [leaf for leaf in leaves if isinstance(leaf, Probe)]
        first, experiment = probes[0], probes[0].experiment
        if not torch.is_grad_enabled():
            raise Unsupported("stops gradients")
        if name == "dtype":
            return first.claimed
        if name in ("shape", "size"):
            sizes = (*map(_Count, first.exact.shape[:-1]), first.exact.shape[-1])
            return sizes[leaves[1]] if len(leaves) > 1 else sizes
        if name in ("to", "type", "type_as", *_CASTS):
            (target,) = [_CASTS[name]] if name in _CASTS else leaves[1:]
            dtype = target.claimed if isinstance(target, Probe) else target
            if not isinstance(dtype, torch.dtype):
                raise Unsupported("moves a tensor to another device")
            return first if dtype == first.claimed else experiment.probe(first.exact, dtype)
        if name == "dropout":
            if kwargs["training"] and kwargs["p"]:
                raise Unsupported("has an active dropout")
            return first
        if name == "clamp" and experiment.clamps is not None and len(probes) == 1:
            bounds = dict(zip(("min", "max"), args[1:], strict=False)) | kwargs
            result = experiment.random(first.exact.shape, first.claimed, 3.0)
            experiment.clamps.append(
                Clamp(
                    first.exact.clone(),
                    (bounds.get("min"), bounds.get("max")),
                    result.exact.clone(),
                )
            )
            return result
        # A dtype argument, a rounding mode or writing in place would make it another operation.
        is_other = any(isinstance(leaf, torch.dtype) for leaf in leaves) or any(
            kwargs.get(option) not in (None, False) for option in ("rounding_mode", "out")
        )
        if name not in OPERATIONS or is_other:
            raise Unsupported(f"uses {name}")
        return _compute(name, func, args, kwargs, probes)


def _compute(name: str, func: Any, args: Any, kwargs: Any, probes: list[Probe]) -> Any:
    first, experiment = probes[0], probes[0].experiment
    experiment.numbers += [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is float]
    dtype = {"view_as_complex": torch.complex64, "view_as_real": torch.float32}.get(name)
    if dtype is None:
        dtype = first.claimed
        for probe in () if name == "rms_norm" else probes:
            dtype = torch.promote_types(dtype, probe.claimed)
    if name in _AUTOCAST_WIDENS and dtype.itemsize < 4:
        experiment.depends_on_autocast = True
    if name == "norm" and [*args[1:2], kwargs.get("p", 2)][0] not in (2, "fro"):
        raise Unsupported("takes another norm than the Euclidean")
    args, kwargs = tree_map_only(Probe, lambda probe: probe.exact, (args, kwargs))
    args, kwargs = tree_map_only(_Count, int.__index__, (args, kwargs))
    return tree_map_only(Tensor, lambda t: experiment.probe(t, dtype), func(*args, **kwargs))
