"""Registers ops. The extension adds their CUDA kernels; everything else comes from here."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils.flop_counter import register_flop_formula

from xops._ops import extension
from xops._ops.compile_cache import tag_compiled_graphs
from xops._ops.errors import keeping_errors, raise_better
from xops._ops.recorded import Kernel, for_graphs

LIBRARY = torch.library.Library("xops", "DEF")


def _refuse_batches(*_: object) -> None:
    raise RuntimeError(
        "xops' fused backward takes one gradient at a time, so is_grads_batched=True and "
        "vectorize=True are not supported. Pass False, or use torch.func.jacrev or torch.func.vjp, "
        "under which xops runs plain PyTorch."
    )


def no_flops(*_: object) -> int:
    """PyTorch's counter counts matrix products alone, so this matches it on the eager code."""
    return 0


def define(
    schema: str, *, reference: Kernel, fake: Kernel, flops: Kernel, check: Kernel | None = None
) -> Kernel:
    """Defines an op, and returns a function that calls it without autograd.

    All four callables take the op's arguments. `check` raises for bad ones; on a GPU it runs only
    after the extension has refused them, so that good calls do not pay for it.
    """
    name = schema[: schema.index("(")]

    def run_reference(*args: Any) -> Any:
        if check:
            check(*args)
        with torch._C._DisableAutocast():
            return reference(*args)

    def run_fake(*args: Any) -> Any:
        tag_compiled_graphs()
        if check:
            check(*args)
        return fake(*args)

    def run_without_extension(*args: Any) -> Any:
        extension.warn_once()
        return run_reference(*args)

    # The CUDA kernel hands the calls that it cannot take to the op's twin.
    for prefix, kernel in (("", run_reference), ("_reference_", keeping_errors(run_reference))):
        LIBRARY.define(prefix + schema, tags=(torch.Tag.pt2_compliant_tag,))
        LIBRARY.impl(prefix + name, kernel, "CompositeExplicitAutograd")
        LIBRARY.impl(prefix + name, torch.library.fallthrough_kernel, "Autograd")
    for key in ("Batched", "FuncTorchBatched"):
        LIBRARY.impl(name, _refuse_batches, key)
    if extension.PROBLEM:
        LIBRARY.impl(name, run_without_extension, "CUDA")
    packet = getattr(torch.ops.xops, name)
    op = packet.default
    dispatch = op._op

    def call(*args: Any) -> Any:
        if is_dynamo_compiling():
            return op(*args)
        try:
            return dispatch(*args)
        except RuntimeError as error:
            raise_better(error, check, args)
            raise

    # Traced and compiled graphs call the op itself, and so get gradients and the errors' types.
    # An Autograd kernel in the dispatcher would do that too, but add microseconds to every call.
    op._op = packet._op = for_graphs(op._schema, call, run_reference)
    # Only now, since the line above changes the op's hash.
    torch.library.register_fake(f"xops::{name}", run_fake, lib=LIBRARY)
    register_flop_formula(packet, get_raw=True)(lambda *args, out_val=None: flops(*args))
    return call


def define_by(record: Any, schema: str) -> Kernel:
    """`define` for a class that takes the op's arguments, and has those callables as methods."""

    def method(name: str) -> Kernel:
        return lambda *args: getattr(record(*args), name)()

    check = method("check") if hasattr(record, "check") else None
    return define(
        schema,
        reference=method("reference"),
        fake=method("fake"),
        flops=method("flops"),
        check=check,
    )
