import contextlib

import pytest
import torch
from hypothesis import HealthCheck, settings

from xops._ops import extension
from xops.testing import limit_tier

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors],
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    marks = {mark.name for mark in item.iter_markers()}
    if marks & {"gpu", "hopper"} and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if "hopper" in marks and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an sm_90 GPU")
    if "extension" in marks and torch.version.cuda is None:
        pytest.skip("the extension is built only for a torch with CUDA")
    if marks & {"gpu", "hopper", "extension"}:
        assert extension.PROBLEM is None


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(
    params=[
        "reference",
        pytest.param("portable", marks=pytest.mark.gpu),
        pytest.param("hopper", marks=pytest.mark.hopper),
    ]
)
def device(request):
    """Runs a test once on each tier, and names the device for its tensors."""
    on_gpu = request.param != "reference"
    with limit_tier(request.param) if on_gpu else contextlib.nullcontext():
        yield "cuda" if on_gpu else "cpu"


@pytest.fixture(params=[torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "fp32"])
def dtype(request):
    return request.param
