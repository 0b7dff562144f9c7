import pytest
import torch

import xops
from tests.inputs import tensor
from tests.support import assert_same_bits
from xops.testing import assert_matches


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("eps", [None, 1e-5])
def test_is_torchs_module(device, dtype, affine, eps):
    theirs, ours = (m(96, eps, affine, device, dtype) for m in (torch.nn.RMSNorm, xops.RMSNorm))
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight)
    ours.load_state_dict(theirs.state_dict())

    def through(module):
        def call(x, weight):
            parameters = {} if weight is None else {"weight": weight}
            settled = type(module)(96, eps or torch.finfo().eps, affine)
            return torch.func.functional_call(
                settled if x.dtype == torch.float64 else module, parameters, x
            )

        return call

    x = tensor((3, 20, 96), device, dtype, scale=1e-3)  # small enough for eps to matter
    assert_matches(through(ours), through(theirs), {"x": x, "weight": ours.weight})


def test_residual():
    norm, (x, residual) = xops.RMSNorm(8), torch.randn(2, 3, 8)
    assert_same_bits(norm(x, residual), (norm(x + residual), x + residual))


def test_errors():
    with pytest.raises(ValueError, match=r"normalized_shape is \[4, 8\], expected one width"):
        xops.RMSNorm([4, 8])
    with pytest.raises(ValueError, match=r"x has shape \[2, 7\], expected \[\.\.\., 8\]"):
        xops.RMSNorm(8, elementwise_affine=False)(torch.ones(2, 7))
