"""Errors that name the argument, what came and what was expected."""

import threading
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

_NUMBER_TYPES = (float, int, Real, torch.SymFloat, torch.SymInt)
_kept = threading.local()


def keeping_errors(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """For a kernel that C++ calls. Nothing of its exception gets back through that call."""

    def run(*args: Any) -> Any:
        try:
            return kernel(*args)
        except BaseException as error:
            _kept.error = error
            raise

    return run


def raise_better(
    error: RuntimeError, check: Callable[..., Any] | None, args: Sequence[Any]
) -> None:
    """Raises in place of an error that crossed LibTorch's stable ABI, which keeps only its text."""
    if type(error) is not RuntimeError:
        return
    if "error" in vars(_kept):
        # In a variable, it would form a cycle with its traceback, which holds the kernel's tensors.
        raise vars(_kept).pop("error") from None
    if str(error).startswith("CUDA out of memory"):
        raise torch.OutOfMemoryError(str(error)) from None
    try:
        if check:
            check(*args)
    except (TypeError, ValueError) as better:
        raise better from None


def check_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, but got {type(value).__name__}")
    return value


def check_numbers(values: dict[str, object]) -> None:
    """The ops would take a tensor's value too, and lose its gradient."""
    for name, value in values.items():
        if not isinstance(value, _NUMBER_TYPES):
            raise TypeError(f"{name} is a {type(value).__name__}, expected a number")


def check_alike(required: dict[str, object], optional: dict[str, object]) -> None:
    """All are dense floating-point tensors, with the dtype and device of the first."""
    given = required | {name: value for name, value in optional.items() if value is not None}
    first_name, first = next(iter(given.items()))
    for name, argument in given.items():
        value = check_tensor(name, argument)
        assert isinstance(first, Tensor)
        if value.dtype not in FLOAT_TYPES:
            raise TypeError(
                f"{name} has dtype {value.dtype}, expected bfloat16, float16, float32 or float64"
            )
        if value.layout != torch.strided or value.is_nested:
            kind = "nested" if value.is_nested else value.layout
            raise TypeError(f"{name} is a {kind} tensor, expected a dense one")
        if value.dtype != first.dtype:
            raise TypeError(
                f"{name} has dtype {value.dtype}, expected {first_name}'s {first.dtype}"
            )
        _check_device(first_name, first, name, value)


def _check_device(first_name: str, first: Tensor, name: str, value: Tensor) -> None:
    if value.device != first.device:
        raise ValueError(f"{name} is on {value.device}, expected {first_name}'s {first.device}")


def check_beside(first_name: str, first: Tensor, others: dict[str, Any]) -> None:
    """`others` are alike among themselves, and on the device of the first."""
    check_alike(others, {})
    _check_device(first_name, first, *next(iter(others.items())))


def check_indices(
    first_name: str,
    first: Tensor,
    name: str,
    value: object,
    dtypes: Sequence[torch.dtype] = (torch.int64,),
) -> None:
    if not isinstance(value, Tensor) or value.dtype not in dtypes:
        found = value.dtype if isinstance(value, Tensor) else type(value).__name__
        expected = " or ".join(map(str, dtypes))
        raise TypeError(f"{name} must be a tensor of {expected}, but got {found}")
    _check_device(first_name, first, name, value)


def check_has_rows(x: Tensor) -> None:
    if x.dim() == 0:
        raise ValueError("x has shape [], expected [..., D]")


def check_shape(name: str, value: Tensor | None, meaning: str, *sizes: int | None) -> None:
    """`value`, if given, has these sizes. None stands for any, and `meaning` explains them."""
    if value is None:
        return
    if value.dim() == len(sizes) and all(
        size is None or size == actual for size, actual in zip(sizes, value.shape, strict=True)
    ):
        return
    expected = ", ".join("any" if size is None else str(size) for size in sizes)
    raise ValueError(f"{name} has shape {list(value.shape)}, expected [{expected}] ({meaning})")
