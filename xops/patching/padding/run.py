"""One forward of a model whose batch is padded, or has several sequences in a row."""

from collections import UserDict
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from xops.patching.fusion import Module
from xops.patching.padding.layers import Survey, Verdicts
from xops.patching.padding.masks import (
    CAUSAL,
    SLIDING,
    LazyMask,
    PackedMask,
    dense,
    has_cache,
    lazy_mask,
)
from xops.patching.padding.packing import KeepsPadding, PackedCache, Packing
from xops.patching.padding.sequences import Sequences
from xops.patching.padding.shadow import CACHE, MASK, Shared, Sketch

_PLAIN_TYPES = (bool, int, float, str, type(None))


class SharedStates:
    """The keys and values that a layer leaves for later ones, in both shapes."""

    def __init__(self, padded: UserDict[Any, Any], packing: Packing) -> None:
        self.padded, self.packed, self.packing = padded, type(padded)(), packing
        self.mirrored: dict[Any, Any] = {}

    def sketch(self) -> Shared:
        def of(heads: Tensor) -> Sketch:
            return Sketch((1, heads.shape[1], None, heads.shape[3]), heads.dtype)

        return Shared(tuple((key, tuple(map(of, kv))) for key, kv in self.packed.items()))

    def mirror(self) -> None:
        for key, kv in self.packed.items():
            if self.mirrored.get(key) is not kv:
                self.padded[key], self.mirrored[key] = tuple(map(self.packing.unpack_heads, kv)), kv


class Run:
    """Each subclass makes the masks and calls the layers in its own way."""

    role: str  # its name in the report

    def __init__(self) -> None:
        self.obstacle: str | None = None
        self.is_used = False
        self.surveys: dict[Module, Survey] = {}

    def _lazy_mask(self, create: Any, kwargs: dict[str, Any]) -> LazyMask | None:
        raise NotImplementedError

    def _call(self, layers: Module, may_stay: bool, layer: Module, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def create_mask(self, create: Any, kwargs: dict[str, Any]) -> Any:
        is_causal = getattr(create, "__name__", "") in (CAUSAL, SLIDING)
        mask = self._lazy_mask(create, kwargs) if is_causal else None
        return create(**kwargs) if mask is None else mask

    def call_layer(
        self, layers: Module, may_stay: bool, layer: Module, args: Any, kwargs: Any
    ) -> Any:
        """With `may_stay`, nothing but the next layer and `leave_layers` sees the result."""
        if not self.obstacle:
            try:
                return self._call(layers, may_stay, layer, args, kwargs)
            except KeepsPadding as reason:
                self.obstacle = str(reason)
                if self.is_used:
                    self._check_new_start(reason)
                    raise
        args, kwargs = tree_map(dense, (args, kwargs))
        return layer(*args, **kwargs)

    def _check_new_start(self, reason: KeepsPadding) -> None:
        """A rank that called a sharded layer twice would wait for the other ranks for ever."""
        if any(survey.is_sharded for survey in self.surveys.values()):
            raise RuntimeError(
                f"xops found only after the first layer that this model {reason}, and under FSDP "
                "it cannot begin again with the padding. Patch it with skip_padding=False."
            ) from None

    def leave_layers(self, x: Any) -> Any:
        return x


class PackedRowsRun(Run):
    """Every tensor keeps its shape, and only the masks are lazy."""

    role = "packed rows"

    def __init__(self, position_ids: Tensor, sequences: Sequences) -> None:
        super().__init__()
        self.position_ids, self.sequences = position_ids, sequences
        self.has_lazy_mask = False

    def _lazy_mask(self, create: Any, kwargs: dict[str, Any]) -> LazyMask | None:
        """transformers looks for the sequences of a row only without a mask and a cache."""
        positions = kwargs.get("position_ids")
        if (
            kwargs.get("attention_mask") is not None
            or has_cache(kwargs)
            or not (isinstance(positions, Tensor) and positions.is_set_to(self.position_ids))
            or (mask := lazy_mask(create, kwargs)) is None
            or mask.shape[::2] != positions.shape
        ):
            return None
        mask.sequences, self.has_lazy_mask = self.sequences, True
        return mask

    def _call(self, layers: Module, may_stay: bool, layer: Module, args: Any, kwargs: Any) -> Any:
        if self.has_lazy_mask and not self.is_used:
            Survey(layers)
            self.is_used = True
        return layer(*args, **kwargs)


class PaddedRun(Run):
    """The layers get the real tokens alone. The model's own code sees padded tensors."""

    role = "padding"

    def __init__(self, mask: Tensor, packing: Packing, verdicts: Verdicts) -> None:
        super().__init__()
        self.mask, self.packing, self.verdicts = mask, packing, verdicts
        self.carried: Tensor | None = None  # the last layer's result, if it has stayed packed
        self.shared: SharedStates | None = None
        # By a tensor's identity: the tensor, what a layer gets for it, and its sketch.
        self.masks: dict[int, tuple[Tensor, Any, Any]] = {}
        self.latest: dict[Any, tuple[Tensor, Any, Any]] = {}
        self.earlier: dict[Any, tuple[Tensor, Any, Any]] = {}

    def _lazy_mask(self, create: Any, kwargs: dict[str, Any]) -> LazyMask | None:
        mask = lazy_mask(create, kwargs) if kwargs.get("attention_mask") is self.mask else None
        return mask if mask is not None and mask.shape[::2] == self.mask.shape else None

    def _is_mask(self, x: Tensor) -> bool:
        rows, length = self.mask.shape
        if x.dim() == 4:
            return x.shape[0] in (rows, 1) and x.shape[2:] == (length, length)
        return x.dtype is torch.bool and x.shape == (rows, length)

    def _tensor(self, x: Tensor) -> tuple[Any, Any]:
        if x is self.carried:
            return x, Sketch((1, None, *x.shape[2:]), x.dtype)
        if id(x) not in self.masks and self._is_mask(x):
            self.masks[id(x)] = x, PackedMask(self.packing, x), MASK
        if id(x) in self.masks:
            return self.masks[id(x)][1:]
        key = id(x), x.is_inference() or x._version
        entry = self.latest.get(key) or self.earlier.get(key)
        if entry is None:
            place = self.packing.token_axis(x)
            packed = x if place is None else self.packing.pack(x, *place)
            sizes = [None if place and place[0] == i else n for i, n in enumerate(packed.shape)]
            entry = x, packed, Sketch(tuple(sizes), x.dtype)
        self.latest[key] = entry
        return entry[1:]

    def _argument(self, value: Any) -> tuple[Any, Any]:
        """What the layer gets, and its sketch."""
        if type(value) in _PLAIN_TYPES:
            return value, value
        if type(value) in (Tensor, LazyMask):
            return self._tensor(value)
        if type(value) in (tuple, list):
            pairs = [self._argument(part) for part in value]
            return type(value)(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)
        if type(value).__name__ == "DynamicCache":
            return PackedCache(value, self.packing), CACHE
        if isinstance(value, UserDict) and not (value or self.shared):
            self.shared = SharedStates(value, self.packing)
        if self.shared and value is self.shared.padded:
            return self.shared.packed, self.shared.sketch()
        raise KeepsPadding(f"gives its layers a {type(value).__name__}")

    def _call(self, layers: Module, may_stay: bool, layer: Module, args: Any, kwargs: Any) -> Any:
        self.earlier, self.latest = self.latest, {}
        packed, sketches = self._argument(args)
        pairs = {name: self._argument(value) for name, value in kwargs.items()}
        sketches = sketches, tuple((name, pair[1]) for name, pair in pairs.items())
        survey = self._survey(layers, sketches)
        if layer not in survey.structures or not self.masks:
            raise KeepsPadding("calls its layers in a way of its own")
        self.verdicts.require(survey, layer, sketches)
        self.is_used = True
        result = layer(*packed, **{name: pair[0] for name, pair in pairs.items()})
        if self.shared:
            self.shared.mirror()
        if may_stay and self.packing.is_packed(result) and "hidden_states" not in survey.captured:
            self.carried = result
            self._restore(None, survey.captured)
            return result
        self.carried = None
        return self._restore(result, survey.captured)

    def _survey(self, layers: Module, sketches: Any) -> Survey:
        """Before the first layer runs, since a later one may need what the padding holds."""
        if layers not in self.surveys:
            survey = self.surveys[layers] = Survey(layers)
            if "attentions" in survey.captured:
                raise KeepsPadding("was asked for its attention weights")
            # A layer that reads shared states can be tried only once they are there.
            for layer in () if self.shared else survey.structures:
                self.verdicts.require(survey, layer, sketches)
        return self.surveys[layers]

    def _restore(self, result: Any, captured: dict[str, Any]) -> Any:
        """A captured hidden state is the very tensor that goes on, as it is without xops."""
        known = {id(packed): (packed, padded) for padded, packed, _ in self.latest.values()}

        def restore(x: Any) -> Any:
            if id(x) not in known:
                known[id(x)] = x, self.packing.restore(x)
            return known[id(x)][1]

        for values in captured.values():
            if isinstance(values, list):
                values[:] = map(restore, values)
        return tree_map(restore, result)

    def leave_layers(self, x: Any) -> Any:
        carried, self.carried = self.carried, None
        return self.packing.unpack(x) if carried is not None and x is carried else x
