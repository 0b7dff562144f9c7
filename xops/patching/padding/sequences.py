"""Causal attention within each of several sequences that lie end to end."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from xops.functional.autocast import product_dtype

_HEAD_ALIGNMENT = 8  # of FlashAttention


class Sequences:
    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = [length for length in lengths if length]
        self.longest = max(self.lengths)
        offsets = [0, *itertools.accumulate(self.lengths)]
        self.offsets = torch.tensor(offsets, dtype=torch.int32, device=device)

    @staticmethod
    def of_positions(position_ids: Tensor) -> "Sequences | None":
        """As for transformers, one begins wherever a position is not the last one's successor.

        None if each row is one sequence.
        """
        positions = position_ids.cpu()
        starts = F.pad(positions.diff() != 1, (1, 0), value=True).flatten().nonzero()[:, 0].tolist()
        if len(starts) == len(positions):
            return None
        ends = [*starts[1:], positions.numel()]
        lengths = [end - start for start, end in zip(starts, ends, strict=True)]
        return Sequences(lengths, position_ids.device)


def causal_mask(ranks: Tensor, window: int | None) -> Tensor:
    """[..., S, S] from each token's place in its sequence, [..., S]."""
    queries, keys = ranks[..., :, None], ranks[..., None, :]
    return keys <= queries if window is None else (keys <= queries) & (keys > queries - window)


def attention(
    sequences: Sequences,
    window: int | None,
    heads: Sequence[Tensor],
    dropout: float,
    scale: float | None,
) -> Tensor:
    """`heads` are q, k and v, as SDPA takes them. The sequences fill their rows in turn."""
    rows, _, length, width = heads[0].shape
    # Each becomes [tokens, heads, width].
    tokens = [x.to(product_dtype(x)).transpose(1, 2).flatten(0, 1) for x in heads]
    scale = width**-0.5 if scale is None else scale
    result = _flash(sequences, window, tokens, dropout, scale) if tokens[0].is_cuda else None
    if result is None:
        parts = zip(*(x.split(sequences.lengths) for x in tokens), strict=True)
        result = torch.cat([_one_sequence(window, part, dropout, scale) for part in parts])
    return result.view(rows, length, *result.shape[1:]).transpose(1, 2)


def _as_one_row(tokens: Sequence[Tensor]) -> list[Tensor]:
    return [x[None].transpose(1, 2) for x in tokens]


def _flash(
    sequences: Sequences, window: int | None, tokens: list[Tensor], dropout: float, scale: float
) -> Tensor | None:
    """PyTorch's kernel for packed sequences, unless it lacks these types or is switched off."""
    width = tokens[2].shape[-1]
    common = max(x.shape[-1] for x in tokens)
    common += -common % _HEAD_ALIGNMENT
    tokens = [x if x.shape[-1] == common else F.pad(x, (0, common - x.shape[-1])) for x in tokens]
    q, k, v = _as_one_row(tokens)
    if not can_use_flash_attention(SDPAParams(q, k, v, None, dropout, True, True)):
        return None
    offsets, longest = sequences.offsets.to(q.device), sequences.longest
    limits = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    result: Tensor = torch.ops.aten._flash_attention_forward.default(
        *tokens, offsets, offsets, longest, longest, dropout, True, False, scale=scale, **limits
    )[0]
    return result if width == common else result[..., :width]


def _one_sequence(
    window: int | None, tokens: Sequence[Tensor], dropout: float, scale: float
) -> Tensor:
    q, k, v = _as_one_row(tokens)
    if not q.is_cpu:  # with grouped heads, the kernel for fp32 would hold every score
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    length, mask = q.shape[2], None
    if window is not None and window < length:
        mask = causal_mask(torch.arange(length, device=q.device), window)
    result = F.scaled_dot_product_attention(
        q, k, v, mask, dropout, mask is None, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    return result.squeeze(0).transpose(0, 1)
