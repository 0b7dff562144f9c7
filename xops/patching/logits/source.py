"""The hidden states and the weight that logits come from, as they were in the forward."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from xops._ops.errors import FLOAT_TYPES
from xops.functional.autocast import autocast_dtype, product_dtype
from xops.functional.saving import WithValues
from xops.nn.bypass import tensor_obstacle

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16}
_latest_copies: weakref.WeakValueDictionary[int, "_Copy"] = weakref.WeakValueDictionary()


class ModelCall:
    """One forward of a patched model, and what became of its loss, for the report."""

    def __init__(self, counts: dict[tuple[str, str | None], int]) -> None:
        self.counts, self.is_running = counts, True
        self.is_fused, self.obstacle = False, ""

    def note(self, obstacle: str) -> None:
        if self.is_running:
            self.obstacle = self.obstacle or obstacle
        else:
            self.counts["logits", obstacle] += 1

    def end(self) -> None:
        self.is_running = False
        if not self.is_fused:
            self.counts[
                "loss", self.obstacle or "no cross-entropy met the projection's logits"
            ] += 1
            return
        self.counts["loss", None] += 1
        if self.obstacle:
            self.note(self.obstacle)


def linear_call_obstacle(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> str | None:
    """Why F.linear of these has to run now, if it has."""
    tensors = [x, weight] if bias is None else [x, weight, bias]
    for tensor in tensors:
        if type(tensor) not in (Tensor, nn.Parameter):
            return tensor_obstacle(tensor) or "runs on a tracer's tensors"
    if hasattr(weight, "ds_id"):
        return "has a projection that DeepSpeed's ZeRO-3 gathers"
    dtypes, dtype = {tensor.dtype for tensor in tensors}, product_dtype(x)
    is_cast = dtype == autocast_dtype(x) and torch.float64 not in dtypes
    if (
        (dtypes <= set(FLOAT_TYPES) and (is_cast or dtypes == {dtype}))
        and all(t.device == x.device and t.layout == torch.strided for t in tensors)
        and (x.dim() > 1 and x.numel() > 0 and not x.is_meta and not x.is_nested)
        and (weight.shape[1:] == x.shape[-1:] and (bias is None or bias.shape == weight.shape[:1]))
    ):
        return None
    return "has a projection with unusual arguments"


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _checksums(tensor: Tensor) -> Tensor:
    """The sum of each row's bits. A version counter would miss fused optimizers and `.data`."""
    tensor = tensor.detach().contiguous()
    places = tensor.shape[-1] * tensor.itemsize, tensor.storage_offset() * tensor.itemsize
    word = next(dtype for size, dtype in _WORDS.items() if all(n % size == 0 for n in places))
    return tensor.view(word).sum(-1, dtype=word).flatten()


class _Copy:
    def __init__(self, parameters: list[Tensor]) -> None:
        self.values = [parameter.detach().clone() for parameter in parameters]


class Source:
    """What one product's lazy logits, and all that are derived from them, have in common."""

    def __init__(self, call: ModelCall, hidden: Tensor, parameters: list[Tensor]) -> None:
        self.call, self.hidden, self._parameters = call, hidden, parameters
        self.dtype, self.autocast = product_dtype(hidden), autocast_dtype(hidden)
        self.vocabulary = len(parameters[0])
        self.is_captured = is_capturing(hidden)
        self.is_watched = False  # someone wants to see the logits' gradient
        self.tensors: list[weakref.ref[Any]] = []  # the lazy ones
        self._checksums = [_checksums(tensor) for tensor in (hidden, *parameters)]
        self._copy: _Copy | None = None

    def living_tensors(self) -> list[Any]:
        return [tensor for reference in self.tensors if (tensor := reference()) is not None]

    def keep(self) -> None:
        """Copies the parameters, before something changes or frees them."""
        if self._copy is None:
            with torch.inference_mode(False):
                self._copy = _Copy(self._parameters)

    def keep_if_trained(self, may_wait: bool) -> None:
        """With `may_wait`, asks the GPU whether an earlier batch's copy serves this one too."""
        weight = self._parameters[0]
        if self._copy or not any(p.requires_grad and p.is_leaf for p in self._parameters):
            return
        if not may_wait or self.is_captured:
            return self.keep()
        earlier = _latest_copies.get(id(weight))
        if earlier is not None and self._matches(earlier.values):
            self._copy = earlier
        self.keep()
        assert self._copy is not None
        _latest_copies[id(weight)] = self._copy

    def _matches(self, parameters: list[Tensor]) -> bool:
        if [p.shape for p in parameters] != [p.shape for p in self._parameters]:
            return False
        pairs = zip((self.hidden, *parameters), self._checksums, strict=True)
        return all(
            tensor.untyped_storage().nbytes() > 0
            and tensor.device == sums.device
            and torch.equal(_checksums(tensor), sums)
            for tensor, sums in pairs
        )

    def parameters(self) -> list[Tensor]:
        """The weight and any bias, with the values that they had in the forward."""
        values = self._copy.values if self._copy else self._parameters
        # Nothing changes them within the forward, and the check has to wait for the GPU.
        if not (self.call.is_running or is_capturing(self.hidden) or self._matches(values)):
            raise RuntimeError(
                "xops computes these logits when they are first read, but the output projection or "
                "its input has been modified since. Read them sooner, or use "
                "PatchConfig(loss=False)."
            )
        if self._copy is None:
            return values
        pairs = zip(self._parameters, values, strict=True)
        return [WithValues.apply(parameter, copy.detach) for parameter, copy in pairs]
