"""The add after a decoder layer's MLP."""

import pytest
import torch

import xops
from tests.patching.models import batch, causal_lm, patched
from tests.support import assert_same_bits, ops_run


def adds(model, inputs):
    return ops_run(lambda: model(**inputs))["aten.add"]


def with_hooks_on_mlps(model, hook=lambda *_: None):
    """A hook has to see the MLP's own result, so the add stays apart."""
    for name, module in model.named_modules():
        if name.endswith(".mlp"):
            module.register_forward_hook(hook)
    return model


def results(model, inputs):
    loss = model(**inputs).loss
    return [loss, *torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])]


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("rank", [None, 4])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_it_joins_the_mlp_and_keeps_every_bit(device, model_dtype, family, rank, checkpointing):
    model, inputs = causal_lm(family, device, model_dtype), batch(device)
    if checkpointing:
        model.gradient_checkpointing_enable()
    if rank:
        peft = pytest.importorskip("peft", reason="needs peft")
        config = peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    fused, apart = patched(model), with_hooks_on_mlps(patched(model))
    assert_same_bits(results(fused, inputs), results(apart, inputs))
    assert adds(apart, inputs) - adds(fused, inputs) == 2


def test_a_hook_sees_and_changes_the_mlps_own_result():
    model, inputs = causal_lm(), batch()
    twins = (with_hooks_on_mlps(m, lambda _, args, y: 3 * y) for m in (patched(model), model))
    torch.testing.assert_close(*(twin(**inputs).loss for twin in twins))


def test_a_wider_residual_keeps_its_precision():
    model, inputs = patched(causal_lm()), batch() | {"output_hidden_states": True}
    with torch.autocast("cpu", torch.bfloat16):
        states = model(**inputs).hidden_states
    assert {state.dtype for state in states} == {torch.float32}
    assert "mlp" in {entry.fusion for entry in xops.report(model).fused}
