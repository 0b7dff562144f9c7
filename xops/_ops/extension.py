"""The compiled extension, which xops can do without."""

import functools
import importlib
import warnings

import torch

PROBLEM: str | None = None
"""Why the extension is not loaded, and the remedy. None once it is."""

try:
    importlib.import_module("xops._C")
except ImportError as error:
    _cause = (
        "was not built" if isinstance(error, ModuleNotFoundError) else f"failed to load ({error})"
    )
    PROBLEM = (
        f"the xops CUDA extension {_cause}. To build it for torch {torch.__version__}, run "
        "`pip install --no-build-isolation --force-reinstall --no-deps .` in a checkout of xops"
    )


@functools.cache
def warn_once() -> None:
    warnings.warn(f"xops is running plain PyTorch on the GPU: {PROBLEM}.", RuntimeWarning, 2)
