"""Registers ops. The extension adds their CUDA kernels; everything else comes from here."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from xops._ops import extension
from xops._ops.errors import raise_better

LIBRARY = torch.library.Library("xops", "DEF")

Kernel = Callable[..., Any]


def no_flops(*_: object) -> int:
    """PyTorch's counter counts matrix products alone, so this matches it on the eager code."""
    return 0


def define(
    schema: str, *, reference: Kernel, fake: Kernel, flops: Kernel, check: Kernel | None = None
) -> Kernel:
    """Defines an op without autograd, and returns a function that calls it.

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
        if check:
            check(*args)
        return fake(*args)

    def run_without_extension(*args: Any) -> Any:
        extension.warn_once()
        return run_reference(*args)

    # The CUDA kernel hands the calls that it cannot take to the op's twin.
    for prefix in ("", "_reference_"):
        LIBRARY.define(prefix + schema, tags=(torch.Tag.pt2_compliant_tag,))
        LIBRARY.impl(prefix + name, run_reference, "CompositeExplicitAutograd")
    if extension.PROBLEM:
        LIBRARY.impl(name, run_without_extension, "CUDA")
    torch.library.register_fake(f"xops::{name}", run_fake, lib=LIBRARY)
    packet = getattr(torch.ops.xops, name)
    register_flop_formula(packet, get_raw=True)(lambda *args, out_val=None: flops(*args))
    op = packet.default

    def call(*args: Any) -> Any:
        try:
            return op(*args)
        except RuntimeError as error:
            raise_better(error, check, args)
            raise

    return call
