"""Patched models in the loops and trainers that people use."""

import copy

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
    transformers,
    whole_logits,
)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, model_dtype, reentrant):
    model = causal_lm("qwen3", device, model_dtype).train()
    twin = patched(model)
    twin.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_alike(model, twin)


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


def examples():
    inputs = batch(size=16)
    return [{name: value[i].tolist() for name, value in inputs.items()} for i in range(16)]


def arguments(kind, folder, **options):
    return kind(
        folder,
        use_cpu=True,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        num_train_epochs=1,
        save_strategy="no",
        disable_tqdm=True,
        **options,
    )


@pytest.mark.slow
def test_trainer(tmp_path):
    model, data = causal_lm(), examples()
    results = []
    for m in (patched(model), model):
        args = arguments(transformers.TrainingArguments, tmp_path)
        trainer = transformers.Trainer(m, args, train_dataset=data)
        loss = trainer.train().training_loss
        results.append((loss, trainer.predict(data).predictions, m.state_dict()))
    assert_same(*results)


@pytest.mark.slow
def test_trainer_in_mixed_precision_computes_no_logits(tmp_path):
    model = patched(causal_lm())
    args = arguments(transformers.TrainingArguments, tmp_path, bf16=True)
    trainer = transformers.Trainer(model, args, train_dataset=examples())
    assert not whole_logits(trainer.train, tokens=2 * 23)
    assert trainer.state.global_step == 4


@pytest.mark.slow
def test_sft_trainer(tmp_path):
    trl = pytest.importorskip("trl", reason="needs trl")
    import datasets
    import tokenizers

    words = tokenizers.models.WordLevel({"<pad>": 0, "<end>": 1}, "<pad>")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="<pad>", eos_token="<end>"
    )
    model, data = causal_lm(), datasets.Dataset.from_list(examples())
    twin, results = patched(model), []
    for m in (twin, copy.deepcopy(model)):
        args = arguments(trl.SFTConfig, tmp_path, bf16=False)
        trainer = trl.SFTTrainer(m, args, train_dataset=data, processing_class=tokenizer)
        results.append((trainer.train().training_loss, m.state_dict()))
    assert_same(*results)
    # TRL has a head of its own, and the report does not claim otherwise.
    assert "loss" in {entry.fusion for entry in xops.report(twin).left_alone}
    assert "loss" not in {entry.fusion for entry in xops.report(twin).fused}
