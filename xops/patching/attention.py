"""Self-attention's projections and rotary embedding.

Attention itself goes to the implementation that the model's configuration names.
"""

import inspect
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor

from xops.functional.adapted import project
from xops.functional.rope import rope
from xops.patching.config import PatchConfig
from xops.patching.fusion import SWITCHED_OFF, Fusion, Module, original
from xops.patching.layers import Group, outcome, read_group
from xops.patching.sdpa import grouped_attention

_OUTPUT = ("o_proj",)


def _project(module: Module, names: Sequence[str], found: Group | str, x: Tensor) -> Any:
    if isinstance(found, str) or not found.takes(x):
        return [module._modules[name](x) for name in names]
    return found.run(project, x)


@dataclass(frozen=True)
class Attention(Fusion):
    switches = ("qkv", "rope", "lora_output")

    packed: bool = False  # qkv_proj is one layer already
    # Whether q_norm and k_norm come before or after heads and positions change places.
    head_norms: Literal["before", "after"] | None = None
    # Further keywords for the implementation, and the attributes that hold them.
    from_module: tuple[tuple[str, str], ...] = ()
    from_config: tuple[str, ...] = ()

    # What bound() takes from the module's own code.
    renamed_cache: bool = False  # from transformers 5.25 on, past_key_values is called cache
    home: str = ""  # the Python module that defines it

    def bound(self, module: Module, config: PatchConfig) -> Fusion:
        forward = inspect.unwrap(type(module).forward)
        return replace(
            self,
            config=config,
            renamed_cache="cache" in inspect.signature(forward).parameters,
            home=forward.__globals__["__name__"],
        )

    @property
    def _inputs(self) -> tuple[str, ...]:
        return ("qkv_proj",) if self.packed else ("q_proj", "k_proj", "v_proj")

    def _read_inputs(self, module: Module) -> Group | str:
        config = self.config
        return read_group(module, self._inputs, config.lora_qkv) if config.qkv else SWITCHED_OFF

    def _read_output(self, module: Module) -> Group | str:
        group = read_group(module, _OUTPUT, self.config.lora_output)
        is_plain = isinstance(group, Group) and group.plain
        return SWITCHED_OFF if is_plain and not self.config.qkv else group

    def obstacles(self, module: Module) -> dict[str, str | None]:
        return {
            **outcome(module, "qkv", self._inputs, self._read_inputs(module)),
            "rope": None if self.config.rope else SWITCHED_OFF,
            **outcome(module, "output", _OUTPUT, self._read_output(module)),
        }

    def _qkv(self, module: Module, x: Tensor) -> Any:
        results = _project(module, self._inputs, self._read_inputs(module), x)
        if not self.packed:
            return results
        heads = module.config.num_attention_heads, *[module.num_key_value_heads] * 2
        return results[0].split([count * module.head_dim for count in heads], dim=-1)

    def _heads(self, module: Module, x: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        """q, k and v as [B, heads, S, head], with the positions rotated in."""
        shape = (*x.shape[:-1], -1, module.head_dim)
        q, k, v = [projected.view(shape) for projected in self._qkv(module, x)]
        if self.head_norms == "before":
            q, k = module.q_norm(q), module.k_norm(k)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if self.head_norms == "after":
            q, k = module.q_norm(q), module.k_norm(k)
        fits = x.dim() == cos.dim() == 3 and cos.shape[1] == x.shape[1] and q.dtype == k.dtype
        rotate = rope if self.config.rope and fits else sys.modules[self.home].apply_rotary_pos_emb
        return [*rotate(q, k, cos, sin), v]

    def __call__(self, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        renamed = self.renamed_cache
        if args or "attention_mask" not in kwargs or (renamed and "past_key_values" in kwargs):
            return original(module, *args, **kwargs)
        x, mask = kwargs.pop("hidden_states"), kwargs.pop("attention_mask")
        q, k, v = self._heads(module, x, *kwargs.pop("position_embeddings"))
        if (cache := kwargs.pop("cache" if renamed else "past_key_values", None)) is not None:
            k, v = cache.update(k, v, module.layer_idx, **({"kwargs": kwargs} if renamed else {}))

        settings, eager = module.config, sys.modules[self.home].eager_attention_forward
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(settings._attn_implementation, eager)
        options = dict(
            dropout=module.attention_dropout if module.training else 0.0,
            scaling=module.scaling,
            **{keyword: getattr(module, name) for keyword, name in self.from_module},
            **{name: getattr(settings, name, None) for name in self.from_config},
            **kwargs,
        )
        attended, weights = grouped_attention(attend, q, k, v, mask, options), None
        if attended is None:
            attended, weights = attend(module, q, k, v, mask, **options)
        attended = attended.reshape(*x.shape[:-1], -1).contiguous()
        return _project(module, _OUTPUT, self._read_output(module), attended)[0], weights
