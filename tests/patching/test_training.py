"""Patched models in the training loops that people use."""

import pytest
import torch

import xops
from tests.patching.adapted import adapted
from tests.patching.models import (
    VOCABULARY,
    assert_alike,
    assert_same,
    assert_trains_alike,
    batch,
    causal_lm,
    gradients,
    patched,
    train_step,
)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, model_dtype, reentrant):
    model = causal_lm("qwen3", device, model_dtype).train()
    twin = patched(model)
    twin.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_alike(model, twin)
    calls = {entry.fusion: entry.calls for entry in xops.report(twin).fused}
    assert calls["qkv"] == 2 * calls["loss"]


@pytest.mark.fp32
def test_accumulation_equals_one_large_batch(device):
    model, inputs = causal_lm("granite", device), batch(device)
    inputs["labels"][1, 4:], inputs["labels"][2] = -100, -100
    count = (inputs["labels"][:, 1:] != -100).sum()
    twin, total = patched(model), 0
    for row in range(4):
        part = {name: value[row : row + 1] for name, value in inputs.items()}
        loss = twin(**part, num_items_in_batch=count).loss
        loss.backward()
        total += loss.detach()
    expected = train_step(model, inputs)
    del expected["logits"]
    assert_same({"loss": total, **gradients(twin)}, expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3"])
def test_compiles_as_one_graph(family):
    torch.compiler.reset()
    model = causal_lm(family, use_cache=False)
    twin = patched(model)
    twin.compile(backend="aot_eager", fullgraph=True)
    assert_trains_alike(model, twin)
    assert [(e.fusion, e.calls) for e in xops.report(twin).left_alone] == [("loss", None)]


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda model: model, adapted], ids=["plain", "PEFT"])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_compiled_model_keeps_the_fused_loss(device, model_dtype, wrap, checkpoints):
    torch.compiler.reset()
    model, graphs = wrap(causal_lm("granite", device, model_dtype, use_cache=False)).train(), []
    twin = patched(model)
    if checkpoints:
        twin.gradient_checkpointing_enable({"use_reentrant": False})

    def backend(graph, inputs):
        graphs.append(graph.print_readable(False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(twin, backend=backend)
    compiled(**batch(device)).loss.backward()
    # With the `kernels` package, no checkpointed layer of transformers compiles.
    assert checkpoints or any("xops.rope" in code for code in graphs)
    assert not any(f"{VOCABULARY}]" in code for code in graphs)
    with torch.compiler.set_stance("fail_on_recompile"):
        inputs = batch(device)
        actual = compiled(**inputs)
    report = xops.report(twin)
    assert not report.left_alone
    assert [entry.calls for entry in report.fused if entry.fusion == "loss"] == [2]
    assert_alike(
        lambda m: {"logits": (actual if m is twin else m(**inputs)).logits.detach() + 0},
        model,
        twin,
    )


@pytest.mark.slow
def test_compiled_layers_share_one_graph():
    torch.compiler.reset()
    model, graphs = causal_lm(use_cache=False), []
    twin = patched(model)

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    for layer in twin.model.layers:
        layer.compile(backend=backend, fullgraph=True)
    assert_trains_alike(model, twin)
    (code,) = graphs
    assert all(f"xops.{name}" in code for name in ("projections", "rope", "rms_norm", "gated_mlp"))
