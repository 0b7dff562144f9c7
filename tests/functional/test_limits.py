"""Each stated size limit is refused just above it."""

import pytest
import torch

import xops


def repeated(*shape, dtype=torch.bfloat16):
    """Takes no memory, whatever its shape."""
    return torch.ones((), device="cuda", dtype=dtype).expand(shape)


def products(size):
    wide, square = repeated(8, size), repeated(8, 8)
    return [
        lambda: xops.gemm_fused_operand_sum(wide, wide.T),
        lambda: xops.swiglu(wide, wide, wide, square),
        lambda: xops.swiglu(wide.T, square, square, square),
        lambda: xops.lora_linear(wide, wide, None),
    ]


@pytest.mark.parametrize(
    ("device", "size", "limit"),
    [
        pytest.param("hopper", (1 << 28) + 8, r"2\^28", marks=pytest.mark.hopper),
        pytest.param("portable", (1 << 31) - 1, r"2\^31 - 2", marks=pytest.mark.gpu),
    ],
    indirect=["device"],
)
def test_products(device, size, limit):
    for call in products(size):
        with pytest.raises(ValueError, match=f"is {size}, above the limit of {limit}"):
            call()


@pytest.mark.hopper
def test_experts():
    t = (1 << 27) + 1
    experts, weights = repeated(t, 2, dtype=torch.int64), (repeated(2, 16, 8), repeated(2, 8, 8))
    with pytest.raises(ValueError, match=rf"is {2 * t}, above the limit of 2\^28"):
        xops.moe_swiglu(repeated(t, 8), *weights, experts, repeated(t, 2))


@pytest.mark.gpu
def test_the_loss():
    target = repeated(8, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"above the limit of 2\^28"):
        xops.linear_cross_entropy(repeated(8, 8), repeated((1 << 28) + 1, 8), target)
