"""What xops is compared with."""

import importlib.util

import torch

PEERS = ("eager", "compile", "liger", "quack", "axolotl", "trl", "batched")
_PACKAGES = {"liger": "liger_kernel", "quack": "quack", "axolotl": "axolotl", "trl": "trl"}


def installed(name: str) -> bool:
    if name not in _PACKAGES:
        return True
    return torch.cuda.is_available() and importlib.util.find_spec(_PACKAGES[name]) is not None
