"""Grouped heads under a mask, for which transformers repeats the keys and values."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from xops.functional.autocast import autocast_dtype
from xops.patching.fingerprint import recognise_once

SDPA = "sdpa_attention_forward"
_OTHER_EFFECTS = ("position_bias", "softcap", "cache", "output_attentions")


def grouped_attention(
    attend: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
) -> Tensor | None:
    """What `attend` returns, if it is transformers' SDPA and a fused kernel takes the groups."""
    if (
        mask is None
        or q.shape[1] == k.shape[1]
        or torch.compiler.is_compiling()
        or recognise_once(attend) != SDPA
        or any(
            options.get(name) is not None and options[name] is not False for name in _OTHER_EFFECTS
        )
    ):
        return None
    if q.dtype != torch.float64 and (dtype := autocast_dtype(q)):
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    arguments = (q, k, v, mask, options["dropout"])
    if torch._fused_sdp_choice(*arguments, enable_gqa=True) == SDPBackend.MATH.value:
        return None
    attended = F.scaled_dot_product_attention(*arguments, scale=options["scaling"], enable_gqa=True)
    return attended.transpose(1, 2)
