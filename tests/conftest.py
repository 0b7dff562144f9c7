import contextlib

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import on_tier
from xops._ops import extension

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


GPU_TIERS = [
    pytest.param("portable", marks=pytest.mark.gpu),
    pytest.param("hopper", marks=pytest.mark.hopper),
]


@pytest.fixture(params=["reference", *GPU_TIERS])
def device(request):
    """Runs a test once on each tier, and names the device for its tensors."""
    return "cpu" if request.param == "reference" else "cuda"


@pytest.fixture(params=GPU_TIERS)
def _gpu_tiers():
    """Runs a test once on each tier that has kernels."""


@pytest.fixture
def model_dtype(request, device):
    """fp32, whose results can be compared closely, except on the tier that takes only 16 bits."""
    return torch.bfloat16 if _tier_of(request.node) == "hopper" else torch.float32


def _parameters_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _tier_of(item):
    parameters = _parameters_of(item)
    return parameters.get("device", parameters.get("_gpu_tiers"))


def pytest_collection_modifyitems(items):
    """Drops the Hopper runs that would only repeat the portable ones."""

    def repeats(item):
        marks = {mark.name for mark in item.iter_markers()}
        parameters = _parameters_of(item)
        in_fp32 = parameters.get("dtype") == torch.float32 and not parameters.get("autocast")
        return _tier_of(item) == "hopper" and (in_fp32 or marks & {"fp32", "no_kernel"})

    items[:] = [item for item in items if not repeats(item)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test fails unless it reaches the tier in its name."""
    tier = _tier_of(item)
    is_checked = tier in ("portable", "hopper") and not item.get_closest_marker("no_kernel")
    with on_tier(tier) if is_checked else contextlib.nullcontext():
        return (yield)


@pytest.fixture(params=[torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "fp32"])
def dtype(request):
    return request.param
