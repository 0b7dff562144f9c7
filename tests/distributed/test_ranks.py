import pytest
import torch

from tests.support import torchrun

pytestmark = pytest.mark.slow
each_device = pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def run_checks(kind, *names):
    """Two processes, or on a machine with one GPU a mesh of one."""
    count = 2 if kind == "cpu" else min(2, torch.cuda.device_count())
    torchrun(count, "-m", "tests.distributed.checks", kind, *names)


@each_device
def test_dtensors(kind):
    run_checks(kind, "tensor_parallel_mlp", "sequence_parallel_norm")


@each_device
def test_patched_models_give_the_single_process_gradients(kind):
    pytest.importorskip("transformers", reason="needs transformers")
    run_checks(kind, "data_parallel", "sharded_weights")


@each_device
def test_adapters_get_the_single_process_gradients(kind):
    pytest.importorskip("peft", reason="needs peft")
    run_checks(kind, "adapters")


@each_device
def test_ranks_with_and_without_padding(kind):
    pytest.importorskip("transformers", reason="needs transformers")
    run_checks(kind, "padding")


@each_device
def test_sharded_experts(kind):
    pytest.importorskip("transformers", reason="needs transformers")
    run_checks(kind, "experts")
