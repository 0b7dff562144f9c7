"""A model that has TRL's head, called as TRL's trainers call it."""

import copy

import pytest
import torch

import xops
from tests.patching import coverage
from tests.patching.architectures import IMAGES, batch_for, build
from tests.patching.batches import outcomes, padded
from tests.patching.models import (
    assert_alike,
    assert_same,
    assert_trains_alike,
    causal_lm,
    gradients,
)
from tests.support import draws_for, ops_run
from xops.patching import fingerprint

utils = pytest.importorskip("trl.trainer.utils", reason="needs trl")
FIELDS = ("log_probs", "entropy", "mean_logits", "is_top1")


def with_head(model, **options):
    model = copy.deepcopy(model)
    utils.add_fused_lm_head(model, **{"outputs": FIELDS} | options)
    return model


def step(model, inputs, weights):
    model.zero_grad()
    outputs = model(**inputs, fused_lm_head=True)
    (outputs.loss + ((outputs.log_probs + outputs.entropy) * weights).sum()).backward()
    return {**outputs, **gradients(model)}


def pair(model, switches=None, **options):
    model, twin = with_head(model, **options), with_head(model, **options)
    xops.patch(twin, switches)
    return model, twin


@pytest.mark.fp32
@pytest.mark.parametrize("family", ["llama", "granite", "gemma2"])
def test_every_field_and_gradient(device, family):
    model, twin = pair(causal_lm(family, device), temperature=0.7)
    inputs, weights = padded("both", device), torch.randn(4, 23, device=device) / 50
    inputs["labels"][0, 5:] = (
        model(inputs["input_ids"], inputs["attention_mask"]).logits[0, 4:-1].argmax(1)
    )
    expected = step(model, inputs, weights)
    assert expected["is_top1"].any()
    assert_same(step(twin, inputs, weights), expected)
    assert outcomes(twin, "trl_head") == outcomes(twin) == {None}


@pytest.mark.parametrize("model_type", [*IMAGES, "gemma4", "qwen3_moe", "mixtral", "deepseek_v3"])
def test_multimodal_and_routed_models(model_type):
    model, inputs = build(model_type).eval(), batch_for(model_type)
    model.set_attn_implementation("sdpa")
    model, twin = pair(model)
    actual, expected = step(twin, inputs, 0.01), step(model, inputs, 0.01)
    for name in ("is_top1", "label_mask"):
        assert torch.equal(actual.pop(name), expected.pop(name))
    coverage.assert_close(actual, expected)
    assert outcomes(twin, "trl_head") == outcomes(twin) == {None}


@pytest.mark.hopper
@pytest.mark.parametrize("is_summed", [True, False])
def test_bf16(is_summed):
    base = causal_lm("qwen3", "cuda", torch.bfloat16)
    model, twin = pair(base)
    batches = [padded("both", "cuda") for _ in range(draws_for(100))]
    weights = torch.ones(4, 23, device="cuda") if is_summed else torch.randn(4, 23, device="cuda")

    def run(m):
        m.zero_grad()
        for inputs in batches:
            if m.dtype == torch.float64:
                logits = type(base).forward(m, inputs["input_ids"], inputs["attention_mask"]).logits
                pair = logits[:, :-1].mT, inputs["labels"][:, 1:]
                log_probs = -torch.nn.functional.cross_entropy(*pair, reduction="none")
            else:
                log_probs = m(**inputs, fused_lm_head=True).log_probs
            (log_probs * weights).sum().backward()
        return gradients(m)

    assert_alike(run, model, twin)


def test_ordinary_calls_are_fused_too_and_unpatch_undoes_both():
    model, twin = pair(causal_lm())
    assert_trains_alike(model, twin, padded=True)
    assert outcomes(twin, "loss") == {None}
    xops.unpatch(twin)
    inputs = padded()
    ran = ops_run(lambda: (twin(**inputs), twin(**inputs, fused_lm_head=True)))
    assert not [name for name in ran if name.startswith("xops")]


@pytest.mark.parametrize(
    "option", ["support_ids", "score_ids", "log_sum_sq_probs", "no label", "switched off"]
)
def test_a_call_that_xops_cannot_answer_is_passed_on(option):
    outputs = (*FIELDS, option) if option.startswith("log") else FIELDS
    model, twin = pair(causal_lm(), {"loss": option != "switched off"}, outputs=outputs)
    inputs, weights = padded(), torch.randn(4, 23) / 50
    if option.endswith("ids"):
        inputs[option] = torch.stack([inputs["input_ids"], inputs["input_ids"] // 2], -1)
    if option == "no label":
        inputs["labels"].fill_(-100)
    assert_same(step(twin, inputs, weights), step(model, inputs, weights))
    (reason,) = outcomes(twin, "trl_head")
    assert option in reason


@pytest.mark.parametrize("changed", ["TrlForward", "TrlLogProbs"])
def test_a_release_that_xops_does_not_know_runs_its_own_head(monkeypatch, request, changed):
    known = {code: name for code, name in fingerprint._known().items() if name != changed}
    monkeypatch.setattr(fingerprint, "_known", lambda: known)
    fingerprint._remembered.cache_clear()
    request.addfinalizer(fingerprint._remembered.cache_clear)
    model, twin = pair(causal_lm())
    inputs, weights = padded(), torch.randn(4, 23) / 50
    assert_same(step(twin, inputs, weights), step(model, inputs, weights))
    assert not ops_run(lambda: step(twin, inputs, weights))["xops.log_probs_forward"]
    assert "release of TRL that xops does not know" in str(xops.report(twin))
