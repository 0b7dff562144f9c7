"""Takes the real tokens out of a padded batch, and puts them back."""

from typing import Any

import torch
from torch import Tensor

from xops.patching.logits.source import is_capturing
from xops.patching.padding.batch import Batch
from xops.patching.padding.sequences import Sequences

_IGNORED = -100
# Sizes tell which of a tensor's axes count tokens, and smaller ones would be ambiguous.
_LEAST_LENGTH = 5


class KeepsPadding(Exception):
    """Its text says why a call runs on its padding too."""


class Packing:
    """A packed tensor has one row, in which the real tokens of all rows follow each other."""

    def __init__(self, real: Tensor, on_host: Tensor) -> None:
        self.real = real  # [rows, length], boolean
        self.rows, self.length = real.shape
        places = on_host.flatten().nonzero()[:, 0]
        self.places, self.tokens = places.to(real.device), len(places)
        self.sequences = Sequences(on_host.sum(1).tolist(), real.device)
        starts = on_host[:, 1:] & ~on_host[:, :-1]
        self.has_gaps = bool((starts.sum(1) + on_host[:, 0] > 1).any())

    @staticmethod
    def of(batch: Batch) -> "Packing | None":
        """None if there is no padding. It waits for the GPU once."""
        mask = batch.attention_mask
        if type(mask) is not Tensor or mask.dim() != 2 or mask.is_meta or is_capturing(mask):
            return None
        real = mask != 0
        needed, fits = torch.zeros_like(real), True
        for labels, is_shifted in ((batch.labels, False), (batch.shift_labels, True)):
            if type(labels) is Tensor and labels.shape == mask.shape:
                counts = labels.to(mask.device) != _IGNORED
                needed |= counts
                if not is_shifted:  # some models predict a label from its own position
                    needed[:, :-1] |= counts[:, 1:]
            elif labels is not None:
                fits = False
        on_host, needed = torch.stack([real, needed]).cpu()
        if on_host.all():
            return None
        if not fits:
            raise KeepsPadding("has labels of another shape than its mask")
        if (needed & ~on_host).any():
            raise KeepsPadding("has a label that counts at a masked position, or right after one")
        if mask.shape[1] < _LEAST_LENGTH or on_host.sum() <= max(len(mask), _LEAST_LENGTH):
            raise KeepsPadding("has too few tokens")
        return Packing(real, on_host)

    def token_axis(self, x: Tensor) -> tuple[int, bool] | None:
        """Where a padded tensor counts positions, and whether the axis before that counts rows."""
        axes = [axis for axis, size in enumerate(x.shape) if size == self.length]
        for axis in axes:
            if axis and x.shape[axis - 1] in (self.rows, 1):
                return axis, True
        return (axes[0], False) if axes else None

    def pack(self, x: Tensor, axis: int = 1, has_rows: bool = True) -> Tensor:
        places = self.places.to(x.device)
        if not has_rows or x.shape[axis - 1] != self.rows:
            return x.index_select(axis, places % self.length)
        return x.flatten(axis - 1, axis).index_select(axis - 1, places).unsqueeze(axis - 1)

    def _spread(self, tokens: Tensor) -> Tensor:
        padded = tokens.new_zeros(self.rows * self.length, *tokens.shape[1:])
        return padded.index_copy_(0, self.places.to(tokens.device), tokens)

    def unpack(self, x: Tensor) -> Tensor:
        """[1, tokens, ...] to [rows, length, ...], with zeros for the padding."""
        return self._spread(x.squeeze(0)).view(self.rows, self.length, *x.shape[2:])

    def unpack_heads(self, x: Tensor) -> Tensor:
        return self.unpack(x.transpose(1, 2)).transpose(1, 2)

    def is_packed(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x.shape[:2] == (1, self.tokens)

    def restore(self, x: Any) -> Any:
        """A layer's result in its padded shape. A router's has one axis for rows and positions."""
        if self.is_packed(x):
            return self.unpack(x)
        return self._spread(x) if isinstance(x, Tensor) and x.shape[:1] == (self.tokens,) else x


class PackedCache:
    """Stands in for an empty cache, which gets the keys and values in their padded shape."""

    def __init__(self, cache: Any, packing: Packing) -> None:
        self._cache, self._packing = cache, packing

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._cache.update(*map(self._packing.unpack_heads, (keys, values)), *args, **kwargs)
        return keys, values
