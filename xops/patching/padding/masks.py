"""Attention masks that name their sequences, and hold no entry for each pair of tokens."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from xops.patching.padding.packing import KeepsPadding, Packing
from xops.patching.padding.sequences import Sequences, attention, causal_mask
from xops.patching.sdpa import grouping

_HOME, _DEPRECATION = "transformers.masking_utils", "transformers.utils.deprecation"
CAUSAL, SLIDING = "create_causal_mask", "create_sliding_window_causal_mask"
# A model's arguments for each token that reach its attention function among the other keywords.
PASSED_ON = "position_ids", "labels", "shift_labels"
_CACHES = {"cache", "past_key_values"}  # the argument's name in later and in earlier releases
_USUAL_ARGUMENTS = {"config", "inputs_embeds", "attention_mask", "position_ids", *_CACHES}
_HIDDEN = -1e4  # an additive mask hides a key with this, or with less
_METADATA = {"shape", "size", "dim", "ndim", "dtype", "device", "is_cuda", "is_floating_point"}
_METADATA |= {"requires_grad"}


class LazyMask(Tensor):
    """A boolean causal mask, which is built only if something other than SDPA reads it."""

    build: Callable[[], Tensor]
    window: int | None
    sequences: Sequences | None  # that fill the rows; None if there is padding between them
    built: Tensor | None = None

    @staticmethod
    def __new__(cls, x: Tensor, **fields: Any) -> "LazyMask":  # noqa: ANN001
        """`x` is [rows, length, ...]."""
        shape = x.shape[0], 1, x.shape[1], x.shape[1]
        mask = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.bool, device=x.device)
        torch._C._set_storage_access_error_msg(mask, "xops' lazy mask has no memory to share.")
        vars(mask).update(fields)
        return mask

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def dense(self) -> Tensor:
        if self.built is None:
            with torch.inference_mode(False):  # so that it counts changes
                self.built = self.build().expand(self.shape).clone()
        return self.built

    def is_unchanged(self) -> bool:
        return self.built is None or self.built._version == 0

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        heads, (rows, _, length, _) = (query, key, value), self.shape
        fits = all(x.dim() == 4 and x.shape[::2] == (rows, length) for x in heads)
        if self.sequences is None or not (fits and attn_mask is self and self.is_unchanged()):
            return None
        return attention(self.sequences, self.window, heads, dropout_p, scale)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = (func.__self__ if func.__name__ in ("__get__", "__set__") else func).__name__
        with torch._C.DisableTorchFunctionSubclass():
            if name in _METADATA:
                return func(*args, **kwargs)
            # Checkpoints and device maps do these to each of a layer's arguments.
            is_own_method = bool(args) and isinstance(args[0], LazyMask)
            if is_own_method and name in ("detach", "to"):
                probe = torch.empty(0, dtype=torch.bool, device=args[0].device)
                if name == "detach" or func(probe, *args[1:], **kwargs) is probe:
                    return args[0]
        mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
        is_attention = name == "scaled_dot_product_attention" and isinstance(mask, LazyMask)
        if is_attention and (result := mask._attend(*args, **kwargs)) is not None:
            return result
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(LazyMask, LazyMask.dense, (args, kwargs or {}))
        return func(*args, **kwargs)


def dense(mask: Any) -> Any:
    return mask.dense() if isinstance(mask, LazyMask) else mask


def has_cache(kwargs: dict[str, Any]) -> bool:
    return any(kwargs.get(name) is not None for name in _CACHES)


def _scope_of(function: Any) -> dict[str, Any]:
    """Its globals. The one wrapper that does not count is transformers' for a renamed argument."""
    scope: dict[str, Any] = getattr(function, "__globals__", {})
    return _scope_of(function.__wrapped__) if scope.get("__name__") == _DEPRECATION else scope


def lazy_mask(create: Any, kwargs: dict[str, Any]) -> LazyMask | None:
    """For `create(**kwargs)`, if that is transformers' plain causal mask for SDPA."""
    config, scope = kwargs.get("config"), _scope_of(create)
    if (
        scope.get("__name__") != _HOME
        or getattr(config, "_attn_implementation", None) != "sdpa"
        or scope["ALL_MASK_ATTENTION_FUNCTIONS"]["sdpa"].__module__ != _HOME
        or not getattr(config, "is_causal", True)
        or any(value is not None for name, value in kwargs.items() if name not in _USUAL_ARGUMENTS)
        or (create.__name__ == SLIDING and not getattr(config, "sliding_window", None))
    ):
        return None
    window = kwargs["config"].sliding_window if create.__name__ == SLIDING else None
    x = kwargs["inputs_embeds"]
    # The cache is empty now, and will not be when the mask is built.
    later = dict.fromkeys(_CACHES & kwargs.keys()) | {"inputs_embeds": x.new_empty(*x.shape[:2], 0)}
    build = functools.partial(create, **kwargs | later)
    return LazyMask(x, build=build, window=window, sequences=None)


class PackedMask:
    """What a layer gets for its mask when its tokens are packed. Only attention can use it."""

    def __init__(self, packing: Packing, padded: Tensor) -> None:
        self.packing, self.padded = packing, padded
        self.is_causal, self.window = True, None
        is_lazy = isinstance(padded, LazyMask) and padded.is_unchanged()
        # A window counts positions, and the kernel counts real tokens.
        if is_lazy and not (packing.has_gaps and vars(padded)["window"]):
            self.window = vars(padded)["window"]
        else:
            self._read(dense(padded))

    def _read(self, mask: Tensor) -> None:
        real = self.packing.real.to(mask.device)
        if mask.dim() == 2:
            self.is_causal, seen = False, mask
        else:
            allowed = mask if mask.dtype is torch.bool else mask > _HIDDEN
            allowed = allowed & real[:, None, :, None]
            self.is_causal, seen = mask.dtype is torch.bool, allowed.any(2).any(1)
        if not torch.equal(seen, real):
            raise KeepsPadding("has a mask that hides other tokens than the padding")
        if self.is_causal:
            # A sum over the keys would widen the whole mask first.
            ranks = real.cumsum(1)
            first_keys = ranks.gather(1, allowed[:, 0].view(torch.uint8).argmax(2))
            self.window = int(((ranks - first_keys) * real).max()) + 1
            expected = causal_mask(ranks, self.window) & real[:, :, None] & real[:, None, :]
            self.is_causal = torch.equal(allowed, expected[:, None].expand_as(allowed))

    def _packed(self) -> Tensor:
        rows = self.packing.places // self.packing.length
        ranks = torch.arange(len(rows), device=rows.device)
        return causal_mask(ranks, self.window) & (rows[:, None] == rows)

    def adapt(self, attend: Callable[..., Any]) -> Callable[..., Any]:
        """A function like `attend(module, q, k, v, mask, ...)` that takes packed tokens."""
        packing, on_sequences = self.packing, self.is_causal and grouping(attend)

        def adapted(
            module: Any, q: Any, k: Any, v: Any, attention_mask: Any, *args: Any, **kwargs: Any
        ) -> Any:
            if on_sequences:
                fields = {"window": self.window, "sequences": packing.sequences}
                mask = LazyMask(q.transpose(1, 2), build=self._packed, **fields)
                return on_sequences(module, q, k, v, mask, *args, **kwargs)
            for name in PASSED_ON:
                if packing.is_packed(kwargs.get(name)):
                    kwargs[name] = packing.unpack(kwargs[name])
            heads, mask = map(packing.unpack_heads, (q, k, v)), dense(self.padded).to(q.device)
            result, *rest = attend(module, *heads, mask, *args, **kwargs)
            return packing.pack(result), *rest

        return adapted
