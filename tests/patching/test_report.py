"""The report is short, and true."""

import torch
from torch import nn

import xops
from tests.patching.architectures import batch_for, build
from tests.patching.models import batch, causal_lm, transformers


def rows(report):
    return [line.split(None, 4) for line in str(report).splitlines()[1:-1]]


def test_like_layers_share_a_row():
    report = xops.patch(causal_lm(num_hidden_layers=30))
    assert len(rows(report)) == 8
    assert ["model.layers.*.mlp", "30", "mlp", "yes"] in rows(report)


def test_the_costly_parts_that_stay_unfused_come_first():
    model = build("qwen3_moe")
    model.model.layers[1].self_attn.o_proj.register_forward_hook(lambda *_: None)
    first, second, third, *_ = str(xops.patch(model, {"experts": False})).splitlines()[1:]
    assert first.split()[:3] == ["model.layers.*.mlp.experts", "4", "experts"]
    assert second.startswith("model.layers.1.self_attn")
    assert second.endswith("no: o_proj has hooks")
    assert third.endswith("yes")


def test_it_has_no_row_for_what_the_model_lacks():
    assert "nothing" in str(xops.patch(nn.Sequential(nn.Linear(4, 4))))
    config = transformers.BertConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    assert {entry.fusion for entry in xops.patch(transformers.BertModel(config)).entries} == {"qkv"}


def test_a_multimodal_loss_has_a_row():
    model = build("gemma3")
    xops.patch(model)
    model(**batch_for("gemma3"))
    assert ["(model)", "1", "loss", "1", "yes"] in rows(xops.report(model))


def test_it_tells_what_the_calls_did():
    def outcomes(fusion):
        entries = xops.report(model).entries
        return [(entry.obstacle, entry.calls) for entry in entries if entry.fusion == fusion]

    model = causal_lm(num_hidden_layers=1)
    xops.patch(model)
    model.model(batch()["input_ids"])
    assert outcomes("loss") == [("was never called", 0)]
    with model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None):
        model(**batch()).logits.sum()
    model(batch()["input_ids"])
    model.loss_function = lambda logits, *_, **__: torch.square(logits).mean()
    model(**batch())
    assert outcomes("mlp") == [(None, 3), ("up_proj has hooks", 1)]
    assert outcomes("logits") == [("sum needs the logits whole", 1)]
    assert outcomes("loss") == [
        (None, 1),
        ("was called without labels", 1),
        ("square needs the logits whole", 1),
    ]
    xops.patch(model)
    assert not xops.report(model).fused
