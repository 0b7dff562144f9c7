"""Rows in the order by expert, and their products, in plain PyTorch."""

import functools
import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from xops._ops.tensors import Maybe, as_matrix, given, widen

_MOST_GROUPS = 1023  # that PyTorch's kernel for groups takes


def _has_grouped_kernel(count: int, rows: Tensor) -> bool:
    if not rows.is_cuda or rows.dtype != torch.bfloat16 or count > _MOST_GROUPS:
        return False
    return torch.cuda.get_device_capability(rows.device)[0] in (9, 10)


def _suits_grouped_mm(count: int, *operands: Tensor) -> bool:
    """It takes rows or columns of whole 16 bytes, and leaves undefined gradients in unused rows."""
    if torch.is_grad_enabled() and any(one.requires_grad for one in operands):
        return False
    if operands[0].is_cuda and (
        count > _MOST_GROUPS or torch.cuda.get_device_capability(operands[0].device) < (8, 0)
    ):
        return False

    def is_aligned(one: Tensor) -> bool:
        *others, (unit, length), (pitch, _) = [
            *zip(one.stride()[:-2], one.shape[:-2], strict=True),
            *sorted(zip(one.stride()[-2:], one.shape[-2:], strict=True)),
        ]
        offsets = [one.storage_offset(), pitch, length, *(stride for stride, _ in others)]
        return unit == 1 and pitch >= length and not any(n * one.itemsize % 16 for n in offsets)

    return all(
        one.device.type in ("cpu", "cuda") and one.itemsize <= 4 and one.numel() and is_aligned(one)
        for one in operands
    )


def _unrounded_mm(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_cuda or a.itemsize > 2:
        return widen(a) @ widen(b)
    if a.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        return widen(a @ b)  # PyTorch then refuses a result in fp32
    return torch.mm(a, b, torch.float32)


class Sorted:
    """A row for each of each token's choices. The skipped ones come last, and are undefined."""

    def __init__(self, experts: Tensor, count: int) -> None:
        torch._assert_async((experts >= 0).all(), "xops: experts holds a negative id")
        self.count, self.choices = count, as_matrix(experts)
        self.experts, self.order = self.choices.flatten().sort(stable=True)
        every = torch.arange(count, dtype=experts.dtype, device=experts.device)
        self.ends = torch.searchsorted(self.experts, every, right=True, out_int32=True)

    @functools.cached_property
    def _slices(self) -> list[slice]:
        return [slice(*pair) for pair in itertools.pairwise([0, *self.ends.tolist()])]

    @functools.cached_property
    def _rows(self) -> Tensor:
        rows = torch.arange(len(self.order), device=self.order.device)
        return torch.empty_like(rows).index_copy_(0, self.order, rows)

    def spread(self, tokens: Tensor) -> Tensor:
        return as_matrix(tokens).index_select(0, self.order // max(1, self.choices.shape[1]))

    def sort(self, of_choices: Tensor) -> Tensor:
        """As a column."""
        return of_choices.flatten()[self.order, None]

    def unsort(self, rows: Tensor) -> Tensor:
        """[T, K, width], with zeros for the skipped choices."""
        values: Tensor = rows.index_select(0, self._rows).unflatten(0, self.choices.shape)
        return values.masked_fill_(self.choices[..., None] >= self.count, 0)

    def of_expert(self, table: Tensor) -> Tensor:
        """For each row, its expert's part of an [E, ...] tensor."""
        return table.index_select(0, self.experts.clamp(max=self.count - 1))

    def product(self, rows: Tensor, matrices: Tensor, biases: Maybe = None) -> Tensor:
        """Each row times its expert's matrix, plus its expert's bias."""
        suits = (
            _suits_grouped_mm(self.count, rows, matrices)
            and matrices.shape[2] * rows.itemsize % 16 == 0
        )
        # Without a kernel for groups, PyTorch waits for the offsets and loops over the experts.
        loops = not (suits and _has_grouped_kernel(self.count, rows))
        if loops and rows.is_cuda and self._prefers_copies():
            return self._product_of_copies(rows[:, None], matrices, biases)[:, 0]
        if suits and biases is None:
            return torch._grouped_mm(rows, matrices, self.ends)
        if not loops:
            return torch._grouped_mm(rows, matrices, self.ends).add_(self.of_expert(given(biases)))
        # A loop of our own adds the bias before it rounds.
        own_biases = [None] * self.count if biases is None else biases.unbind()
        each = zip(self._slices, matrices.unbind(), own_biases, strict=True)
        return self._joined([F.linear(rows[own], matrix.T, bias) for own, matrix, bias in each])

    def _prefers_copies(self) -> bool:
        """For few rows it is quicker to copy each one's matrix, and a CUDA graph cannot wait."""
        return len(self.order) <= self.count or torch.cuda.is_current_stream_capturing()

    def _product_of_copies(self, rows: Tensor, matrices: Tensor, biases: Maybe) -> Tensor:
        if biases is None:
            return torch.bmm(rows, self.of_expert(matrices))
        return torch.baddbmm(self.of_expert(biases)[:, None], rows, self.of_expert(matrices))

    def unrounded_product(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """In fp32 or wider. PyTorch's kernel for groups, which does not wait, still rounds."""
        if _has_grouped_kernel(self.count, rows):
            return widen(self.product(rows, matrices))
        pairs = zip(self._slices, matrices.unbind(), strict=True)
        return self._joined([_unrounded_mm(rows[own], matrix) for own, matrix in pairs])

    def _joined(self, parts: list[Tensor]) -> Tensor:
        """Each expert's rows, and zeros for the skipped choices."""
        skipped = len(self.order) - self._slices[-1].stop
        return torch.cat([*parts, parts[0].new_zeros(skipped, parts[0].shape[1])])

    def outer_product(self, left: Tensor, right: Tensor, in_float: bool) -> Tensor:
        """For each expert, the transpose of its rows of `left` times those of `right`."""
        if in_float:
            return torch.stack([_unrounded_mm(left[own].T, right[own]) for own in self._slices])
        if _suits_grouped_mm(self.count, left, right) and min(left.stride(0), right.stride(0)) > 1:
            return torch._grouped_mm(left.T, right, self.ends)
        return torch.stack([left[own].T @ right[own] for own in self._slices])

    def sums(self, rows: Tensor, is_16_bit: bool) -> Tensor:
        """Of each expert's rows. `is_16_bit` says that they come from 16-bit values."""
        if not (rows.is_cuda and is_16_bit):
            return torch.stack([widen(rows[own]).sum(0) for own in self._slices])
        # This does not wait for the offsets, but adds one row at a time, which costs a few digits.
        offsets = F.pad(self.ends, (1, 0))
        sums: Tensor = torch.segment_reduce(widen(rows), "sum", offsets=offsets, unsafe=True)
        return sums
