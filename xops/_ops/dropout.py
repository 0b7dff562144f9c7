"""Dropout's masks in plain PyTorch: the very bits that csrc/rowwise/dropout.cu draws."""

import torch
from torch import Tensor

LEVELS = 1 << 16  # an element is dropped with a probability of threshold / LEVELS
_WORD = 0xFFFFFFFF


def _philox(c0: Tensor, c1: Tensor, c2: Tensor, c3: Tensor, seed: Tensor) -> list[Tensor]:
    """Words of 32 bits in int64, whose products wrap as unsigned ones do."""
    key = seed, seed >> 32
    for _ in range(7):
        first, second = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c2 = (second >> 32 ^ c1 ^ key[0]) & _WORD, (first >> 32 ^ c3 ^ key[1]) & _WORD
        c1, c3, key = second, first, (key[0] + 0x9E3779B9, key[1] + 0xBB67AE85)
    return [c0, c1, c2, c3]


def dropped(seed: Tensor, stream: int, threshold: int, tokens: int, width: int) -> Tensor:
    """[tokens, width], true where an element is dropped."""

    def count(size: int) -> Tensor:
        return torch.arange(size, device=seed.device)

    rows, cols = (tokens + 63) // 64, (width + 63) // 64
    place = count(cols)[:, None, None], count(rows)[:, None, None, None], count(512).view(128, 4)
    parts = _philox(seed.new_full((), stream), *place, seed)
    below = seed.new_zeros(rows, cols, 128)
    for position in range(16):
        digit = parts[position % 4][..., position // 4]
        below = below | digit if threshold >> position & 1 else below & digit
    bits = below.int()[..., None] >> count(32).int() & 1 != 0
    # From the order of csrc/common/mask.h: warp, row of 8, pair; group, half of 16 rows, element.
    blocks = bits.view(rows, cols, 4, 8, 4, 8, 2, 2).permute(0, 2, 6, 3, 1, 5, 4, 7)
    return blocks.reshape(64 * rows, 64 * cols)[:tokens, :width]
