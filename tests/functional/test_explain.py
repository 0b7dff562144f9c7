import pytest
import torch

import xops
from tests.inputs import mlp_inputs, pack
from tests.support import constrained, kernel_names, step
from xops.functional.explain import describe, record_step
from xops.testing import limit_tier


def explain(device, dtype, **sizes):
    return xops.explain(*list(mlp_inputs(device, dtype, **sizes).values())[:4])


def recorded(t, d, h, dtype=torch.bfloat16, **layouts):
    inputs = list(mlp_inputs("meta", dtype, t, d, h, **layouts).values())[:4]
    return [describe(launch) for launch in record_step(inputs, sm_count=132)]


def test_cpu():
    assert str(explain("cpu", torch.float16)) == (
        "reference tier in torch.float16: the tensors are on cpu"
    )


@pytest.mark.extension
@pytest.mark.parametrize(
    ("capability", "dtype", "tier"),
    [
        (90, "bfloat16", "hopper"),
        (90, "float16", "hopper"),
        (90, "float32", "portable"),
        (90, "float64", "reference"),
        (80, "bfloat16", "portable"),
        (87, "bfloat16", "reference"),
        (89, "float16", "portable"),
        (120, "bfloat16", "portable"),
        (75, "float16", "reference"),
    ],
)
def test_tier_of_each_gpu(capability, dtype, tier):
    assert xops._C.choose_tier(capability, xops._C.DType.__members__.get(dtype))[0].name == tier


@pytest.mark.extension
def test_the_plan_covers_every_product():
    launches = recorded(4728, 1536, 4096)
    assert ", ".join(launch.computes for launch in launches) == (
        "gate, up, hidden, y, dgate, dup, dw3, dw1, dw2, dx"
    )
    assert all(f"{launch.blocks} blocks" in str(launch) for launch in launches)


@pytest.mark.extension
def test_the_plan_follows_the_weights_layout():
    """Tiles that are 192 wide load gate and up in halves of 96, which a transposed weight lacks."""
    with constrained(xops._C.Kind.gate_up, tile=1):
        by_rows, *_ = recorded(4096, 512, 1536)
        by_columns, *_ = recorded(4096, 512, 1536, w1="transposed", w2="transposed")
        copied, *_ = recorded(4096, 512, 1536, w1="transposed")
    assert by_rows.tile == copied.tile == (128, 192) != by_columns.tile


@pytest.mark.extension
def test_a_product_that_no_kernel_takes_is_named_with_its_parts():
    with pytest.raises(RuntimeError, match=r"gate, up, hidden in float32, with a gate, SiLU$"):
        recorded(64, 64, 64, torch.float32)


@pytest.mark.hopper
def test_follows_dtype_autocast_and_limit():
    assert explain("cuda", torch.float32).tier == "portable"
    assert explain("cuda", torch.float64).tier == "reference"
    with torch.autocast("cuda", torch.float16):
        assert explain("cuda", torch.float32).tier == "hopper"
    with limit_tier("portable"):
        assert "limit_tier" in explain("cuda", torch.float16).reason


@pytest.mark.hopper
@pytest.mark.parametrize("sizes", [(512, 768, 2048), (257, 128, 341), (4096, 2048, 8192)])
@pytest.mark.parametrize("packed", [False, True])
def test_the_hopper_tier_runs_the_launches_that_it_explains(dtype, sizes, packed):
    sizes = dict(zip("tdh", sizes, strict=True))
    inputs = mlp_inputs("cuda", dtype, **sizes)
    function, inputs = (xops.swiglu_packed, pack(inputs)) if packed else (xops.swiglu, inputs)
    active = torch.bfloat16 if dtype == torch.float32 else dtype
    dy = torch.ones_like(inputs["x"], dtype=active)
    with torch.autocast("cuda", active):
        names = kernel_names(lambda: step(function, inputs, dy))
        launches = explain("cuda", dtype, **sizes).launches
    assert all("xops::" in name for name in names)
    gemms = [name for name in names if "gemm_kernel" in name]
    for name, launch in zip(gemms, launches, strict=True):
        assert "TileConfig<{}, {},".format(*launch.tile) in name


@pytest.mark.gpu
def test_the_portable_tier_runs_the_row_kernels():
    inputs = mlp_inputs("cuda")
    with limit_tier("portable"):
        names = " ".join(kernel_names(lambda: step(xops.swiglu, inputs)))
    assert "gated_forward_kernel" in names
    assert "gated_backward_kernel" in names
    assert "xops::gemm" not in names


@pytest.mark.gpu
def test_no_launch_for_no_tokens():
    inputs = mlp_inputs("cuda", t=0, trained=()).values()
    assert kernel_names(lambda: xops.swiglu(*inputs)) == []
