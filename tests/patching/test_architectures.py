"""Every architecture of the installed transformers, patched beside unpatched."""

import pytest
import torch

from tests.patching import coverage
from tests.patching.architectures import IMAGES, batch_for, build
from tests.patching.models import assert_alike, gradients, patched, train_steps, transformers
from tests.support import ROOT, draws_for, ops_run

pytestmark = pytest.mark.slow

DENSE = ("glm4", "olmo3", "smollm3", "qwen3_5_text", "gemma4_text", *IMAGES)
ROUTED = (
    "qwen3_moe",
    "mixtral",
    "deepseek_v3",
    "glm4_moe",
    "gpt_oss",
    "llama4_text",
    "olmoe",
    "granitemoe",
)


@pytest.mark.parametrize("model_type", coverage.all_types())
def test_the_results_are_the_unpatched_ones(model_type):
    """The walk compares the loss, the logits and every gradient, and the report with the ops."""
    if isinstance(result := coverage.walk(model_type), str):
        pytest.skip(f"the unpatched model does not run at a tiny size: {result[:80]}")
    assert "loss" in result.has
    coverage.skips_padding(model_type)  # compares them once more, on a batch with more padding


@pytest.mark.parametrize(
    ("parts", "least"),
    [(["loss"], 0.95), (["norm"], 0.9), (["mlp"], 0.9), (["qkv", "rope"], 0.75)],
    ids=str,
)
def test_the_share_of_models_that_is_fused(parts, least):
    fused, count = coverage.share(*parts)
    assert count >= 73
    assert fused >= least * count


def test_the_share_of_routed_models_that_is_fused():
    fused, count = coverage.share("experts")
    assert count >= 39
    assert fused >= 0.9 * count


@pytest.mark.parametrize("model_type", DENSE + ROUTED)
def test_a_much_used_model_gets_every_fusion(model_type):
    result = coverage.walk(model_type)
    # Llama 4 gives every token to every expert, and has no ids to route by.
    left = {"experts"} if model_type == "llama4_text" else set()
    assert result.fused == result.has - left >= {"loss", "norm", "qkv", "rope"}
    # One of them has linear attention, and the other scales its queries by their index.
    assert coverage.skips_padding(model_type) == (model_type not in ("qwen3_5_text", "llama4_text"))


@pytest.mark.parametrize("model_type", [name for name in ROUTED if name != "llama4_text"])
def test_checkpointed_experts(model_type):
    """A second pass goes on to their down projection only if the layer saves something after it."""
    model, inputs = build(model_type).train(), batch_for(model_type)
    twin = patched(model)
    twin.gradient_checkpointing_enable({"use_reentrant": False})
    model(**inputs).loss.backward()
    ran = ops_run(lambda: twin(**inputs).loss.backward())
    coverage.assert_close(gradients(twin), gradients(model))
    assert ran["xops.experts_hidden"] == ran["xops.experts_forward"] > 0
    goes_on = model_type in ("deepseek_v3", "glm4_moe")  # to their shared experts
    assert ran["xops.experts_down"] == goes_on * ran["xops.experts_forward"]


def test_the_table_in_the_docs_is_current():
    page = (ROOT / "docs/models.md").read_text()
    if f"transformers {transformers.__version__} " not in page:
        pytest.skip("the table is for another release of transformers")
    assert coverage.table() in page


@pytest.mark.hopper
@pytest.mark.parametrize("model_type", DENSE + ROUTED)
def test_bf16(model_type):
    """A token's experts can change with a rounding, so each router is made to choose them all."""
    every_expert = {"num_experts_per_tok": 4} if model_type in ROUTED else {}
    model = build(model_type, **every_expert).to("cuda", torch.bfloat16).eval()
    model.config._experts_implementation = "eager"  # which takes float64 too
    batches = [batch_for(model_type, "cuda") for _ in range(draws_for(2))]
    assert_alike(lambda m: train_steps(m, batches), model, patched(model))
