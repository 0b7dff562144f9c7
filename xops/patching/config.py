"""What `patch` fuses."""

from dataclasses import dataclass, field, fields
from typing import Any


def _switch(default: bool, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass(frozen=True)
class PatchConfig:
    """A switch for each fusion. HfArgumentParser turns each into a flag and a YAML key."""

    mlp: bool = _switch(True, "Fuse the gated MLPs.")
    norm: bool = _switch(True, "Fuse the RMSNorms, and the residual adds before them.")
    qkv: bool = _switch(True, "Run Q, K and V as one launch, and the output projection as one.")
    rope: bool = _switch(True, "Fuse the rotary position embedding.")
    loss: bool = _switch(True, "Fuse the output projection with the loss.")
    lora_mlp: bool = _switch(True, "Fuse the MLPs that have adapters or 4-bit weights too.")
    lora_qkv: bool = _switch(True, "Fuse Q, K and V where they have adapters or 4-bit weights too.")
    lora_output: bool = _switch(True, "Fuse attention's output projection with its adapters.")
    recompute_mlp: bool = _switch(False, "Keep no MLP activations, and compute them again.")
    skip_padding: bool = _switch(True, "Run the layers on real tokens, and packed rows unmasked.")
    experts: bool = _switch(True, "Fuse the routed experts.")

    def __post_init__(self) -> None:
        for name in (switch.name for switch in fields(self)):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} is {getattr(self, name)!r}, expected True or False")
