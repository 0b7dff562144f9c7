"""Rows in the order by expert, and their products, in plain PyTorch."""

import functools
import itertools

import torch
from torch import Tensor

from xops._ops.tensors import Maybe, as_matrix, widen


def _has_grouped_kernel(rows: Tensor) -> bool:
    generation, _ = torch.cuda.get_device_capability(rows.device)
    return rows.dtype == torch.bfloat16 and generation in (9, 10)


def _suits_grouped_mm(*operands: Tensor) -> bool:
    """It takes rows or columns of whole 16 bytes, and leaves undefined gradients in unused rows."""
    if torch.is_grad_enabled() and any(one.requires_grad for one in operands):
        return False
    if operands[0].is_cuda and torch.cuda.get_device_capability(operands[0].device) < (8, 0):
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

    def product(self, rows: Tensor, matrices: Tensor, added: Maybe = None) -> Tensor:
        """Each row times its expert's matrix."""
        suits = _suits_grouped_mm(rows, matrices) and matrices.shape[2] * rows.itemsize % 16 == 0
        # Without a kernel for groups, PyTorch waits for the offsets and loops over the experts. For
        # few rows it is quicker to copy each one's matrix, and a CUDA graph cannot wait at all.
        waits = rows.is_cuda and not (suits and _has_grouped_kernel(rows))
        if waits and (len(rows) <= self.count or torch.cuda.is_current_stream_capturing()):
            result = torch.bmm(rows[:, None], self.of_expert(matrices))[:, 0]
        elif suits:
            result = torch._grouped_mm(rows, matrices, self.ends)
        else:
            pairs = zip(self._slices, matrices.unbind(), strict=True)
            unused = rows.new_zeros(len(rows) - self._slices[-1].stop, matrices.shape[2])
            result = torch.cat([*(rows[own] @ matrix for own, matrix in pairs), unused])
        return result if added is None else result.add_(added)

    def outer_product(self, left: Tensor, right: Tensor, in_float: bool) -> Tensor:
        """For each expert, the transpose of its rows of `left` times those of `right`."""
        if in_float and left.is_cuda and left.itemsize == 2:
            return torch.stack(
                [torch.mm(left[own].T, right[own], torch.float32) for own in self._slices]
            )
        if in_float:
            left, right = widen(left), widen(right)
        if _suits_grouped_mm(left, right) and min(left.stride(0), right.stride(0)) > 1:
            return torch._grouped_mm(left.T, right, self.ends)
        return torch.stack([left[own].T @ right[own] for own in self._slices])

    def sums(self, rows: Tensor) -> Tensor:
        """Of each expert's rows, in a fixed order."""
        offsets = torch.nn.functional.pad(self.ends, (1, 0))
        sums: Tensor = torch.segment_reduce(widen(rows), "sum", offsets=offsets, unsafe=True)
        return sums
