"""Small models with PEFT's adapters."""

import pytest
import torch

from tests.patching.models import batch
from tests.support import ops_run

peft = pytest.importorskip("peft", reason="needs peft")


def lora_config(**options):
    """B is random too, or A would have no gradient."""
    defaults = {"target_modules": "all-linear", "r": 8, "lora_alpha": 3, "init_lora_weights": False}
    return peft.LoraConfig(task_type="CAUSAL_LM", **defaults | options)


def adapted(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, lora_config(**options))


def fused_calls(model):
    """Of MLPs and of projections, in a forward."""
    ran = ops_run(lambda: model(**batch(model.device)))
    return ran["xops.gated_mlp_forward"], ran["xops.projections_forward"]


EVERYTHING = (2, 4)  # in two layers, the output projections too
