import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import xops
from tests.support import assert_same_bits
from xops.testing import assert_matches

each_form = pytest.mark.parametrize("packed", [True, False], ids=["packed", "separate"])


class Eager(xops.SwiGLU):
    def forward(self, x):
        gate, up = self.w12(x).chunk(2, -1) if self.packed else (self.w1(x), self.w2(x))
        return self.w3(F.silu(gate) * up)


def as_function(module):
    names = [name for name, _ in module.named_parameters()]
    return lambda x, *values: torch.func.functional_call(
        module, dict(zip(names, values, strict=True)), x
    )


@each_form
@pytest.mark.parametrize(("bias", "recompute"), [(True, False), (False, True)])
def test_values(device, dtype, packed, bias, recompute):
    options = {"packed": packed, "recompute": recompute, "device": device, "dtype": dtype}
    fused, eager = (kind(64, 136, 56, bias, **options) for kind in (xops.SwiGLU, Eager))
    x = torch.randn(3, 24, 64, device=device, dtype=dtype, requires_grad=True)
    assert "GatedMLP" in fused(x).grad_fn.name()
    assert_matches(
        as_function(fused), as_function(eager), {"x": x, **dict(fused.named_parameters())}
    )


def test_state_dict_layout():
    def layout(**options):
        return {key: list(v.shape) for key, v in xops.SwiGLU(4, 6, **options).state_dict().items()}

    assert layout() == {
        "w12.weight": [12, 4],
        "w12.bias": [12],
        "w3.weight": [4, 6],
        "w3.bias": [4],
    }
    assert layout(packed=False, bias=False) == {
        "w1.weight": [6, 4],
        "w2.weight": [6, 4],
        "w3.weight": [4, 6],
    }


@each_form
@pytest.mark.parametrize("source_packed", [True, False])
@pytest.mark.parametrize("assign", [True, False])
def test_either_form_loads_into_either(packed, source_packed, assign):
    source, target = (nn.Sequential(xops.SwiGLU(4, 6, packed=p)) for p in (source_packed, packed))
    state = source.state_dict()
    keys = list(state)
    target.load_state_dict(state, assign=assign)
    assert list(state) == keys
    x = torch.randn(5, 4)
    torch.testing.assert_close(target(x), source(x))


def test_half_a_pair_is_reported():
    state = xops.SwiGLU(4, 6, packed=False).state_dict()
    del state["w2.weight"]
    with pytest.raises(RuntimeError, match=r'Missing key.*"w12\.weight"'):
        xops.SwiGLU(4, 6).load_state_dict(state)


@each_form
def test_copies_and_saves(packed):
    module, x = xops.SwiGLU(4, 6, packed=packed), torch.randn(5, 4)
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    assert_same_bits(torch.load(file, weights_only=False)(x), module(x))
    assert_same_bits(copy.deepcopy(module)(x), module(x))


def hook(module):
    module.w3.register_forward_hook(lambda _module, _args, output: 2 * output)


def wrap(module):
    module.w3 = nn.Sequential(module.w3, nn.Tanh())


def replace_forward(module):
    module.w3.forward = lambda hidden: hidden[..., :4]


@each_form
@pytest.mark.parametrize("change", [hook, wrap, replace_forward])
def test_a_changed_layer_is_called(packed, change):
    module, x = xops.SwiGLU(4, 6, packed=packed), torch.randn(5, 4)
    change(module)
    torch.testing.assert_close(module(x), Eager.forward(module, x))


@each_form
def test_compiles_and_exports_fused(device, packed):
    torch.compiler.reset()
    module = xops.SwiGLU(64, 136, packed=packed, device=device, dtype=torch.bfloat16)
    x = torch.randn(72, 64, device=device, dtype=torch.bfloat16)
    assert_same_bits(torch.compile(module, backend="aot_eager", fullgraph=True)(x), module(x))
    assert "xops.gated_mlp" in torch.export.export(module, (x,)).graph_module.code
