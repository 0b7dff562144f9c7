"""A causal language model's output projection and loss."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xops.functional.cross_entropy import linear_cross_entropy
from xops.nn.bypass import linear_obstacle
from xops.patching.fingerprint import recognise_once
from xops.patching.fusion import SWITCHED_OFF, Fusion, Module, first_obstacle, original
from xops.patching.lazy_logits import lazy_logits

LOSS = "ForCausalLMLoss"
_PASSED_ON = ("past_key_values", "cache", "hidden_states", "attentions")


@dataclass(frozen=True)
class Head(Fusion):
    """The fields name settings of the model's configuration."""

    switches = ("loss",)

    divisor: str | None = None
    softcap: str | None = None

    def _obstacle(self, model: Module) -> str | None:
        if not self.config.loss:
            return SWITCHED_OFF
        if recognise_once(model.loss_function) != LOSS:
            return "has a loss function that xops does not know"
        return first_obstacle(model, ["lm_head"], linear_obstacle)

    def obstacles(self, module: Module) -> dict[str, str | None]:
        return {"loss": self._obstacle(module)}

    def _fuses(self, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        keep, as_dict = kwargs.get("logits_to_keep", 0), kwargs.get("return_dict")
        return (
            # A traced graph has to compute every output that it returns, the logits too.
            not torch.compiler.is_compiling()
            and len(args) <= 1
            and kwargs.get("labels") is not None
            and isinstance(keep, int)
            and keep == 0
            and as_dict is not False
            and model.config.return_dict
            and not self._obstacle(model)
        )

    def __call__(self, model: Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._fuses(model, args, kwargs):
            return original(model, *args, **kwargs)
        from transformers.modeling_outputs import CausalLMOutputWithPast

        labels = kwargs.pop("labels")
        for name in ("logits_to_keep", "return_dict"):
            kwargs.pop(name, None)
        rest = dict(model.model(**dict(zip(["input_ids"], args, strict=False)), **kwargs))
        hidden, head = rest.pop("last_hidden_state"), model.lm_head
        divisor = getattr(model.config, self.divisor) if self.divisor else 1
        softcap = getattr(model.config, self.softcap) if self.softcap else None
        loss = _loss(hidden, head, labels, 1 / divisor, softcap, kwargs)
        logits: Any = lazy_logits(hidden, head, divisor, softcap, loss)
        passed_on = {name: rest[name] for name in _PASSED_ON if name in rest}
        return CausalLMOutputWithPast(loss=loss, logits=logits, **passed_on)


def _loss(
    hidden: Tensor, head: Module, labels: Tensor, scale: float, softcap: float | None,
    options: dict[str, Any],
) -> Any:  # fmt: skip
    ignored, count = options.get("ignore_index", -100), options.get("num_items_in_batch")
    targets = options.get("shift_labels")
    if targets is None:
        targets = F.pad(labels[..., 1:], (0, 1), value=ignored)
    loss = linear_cross_entropy(
        hidden,
        head.weight,
        targets.to(hidden.device).reshape(hidden.shape[:-1]),
        bias=head.bias,
        ignore_index=ignored,
        reduction="mean" if count is None else "sum",
        logit_scale=scale,
        softcap=softcap,
    ).float()
    if count is None:
        return loss
    return loss / (count.to(loss.device) if isinstance(count, Tensor) else count)
