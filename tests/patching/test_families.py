import copy
import functools

import pytest
import torch

import xops
from tests.patching.models import (
    FAMILIES,
    assert_accurate_steps,
    assert_alike,
    assert_generates_alike,
    assert_same,
    assert_trains_alike,
    batch,
    causal_lm,
    disturbed,
    gradients,
    patched,
    smollm2,
    train_step,
    transformers,
)
from tests.support import ops_run

each_family = pytest.mark.parametrize("family", FAMILIES)


@each_family
def test_everything_is_fused(family):
    model = causal_lm(family)
    assert not xops.patch(model).left_alone
    ran = ops_run(lambda: model(**batch()))
    norms = sum(type(m).__name__.endswith("RMSNorm") for m in model.modules())
    assert {name: count for name, count in ran.items() if name.startswith("xops")} == {
        "xops.rms_norm_forward": norms,
        "xops.rope_forward": 2,
        "xops.gated_mlp_forward": 2,
        "xops.projections_forward": 4,
        "xops.cross_entropy_forward": 1,
    }


def test_the_backward_adds_within_the_norms():
    loss = patched(causal_lm("mistral"))(**batch()).loss
    assert ops_run(loss.backward, lambda sum_: sum_.shape == (4, 24, 128))["aten.add"] == 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
@pytest.mark.parametrize("skip_padding", [False, True])
def test_a_mask_does_not_repeat_keys_and_values(device, skip_padding):
    def repeats(model):
        return ops_run(lambda: model(**inputs), lambda keys: keys.dim() == 5)["aten.clone"]

    model, inputs = causal_lm("llama", device, torch.bfloat16), batch(device, padded=True)
    assert (repeats(model), repeats(patched(model, skip_padding=skip_padding))) == (4, 0)


@each_family
@pytest.mark.parametrize("attention", [None, "eager"], ids=["default", "eager"])
@pytest.mark.parametrize("padded", [False, True])
def test_loss_logits_and_gradients(device, model_dtype, family, attention, padded):
    model = causal_lm(family, device, model_dtype, attention)
    assert_trains_alike(model, patched(model), padded=padded)


@each_family
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(device, family, autocast):
    model = causal_lm(family, device, torch.float32 if autocast else torch.bfloat16)
    batches = [batch(device, padded=i % 2) for i in range(12)]
    assert_accurate_steps(model, batches, torch.bfloat16 if autocast else None)


@each_family
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(device, model_dtype, family, cache):
    model = causal_lm(family, device, model_dtype).eval()
    prompt = batch(device, size=2)["input_ids"]
    mask = torch.ones_like(prompt)
    mask[0, :4] = 0
    options = {"attention_mask": mask, "cache_implementation": cache, "disable_compile": True}
    assert_generates_alike(model, patched(model), prompt, **options)


@each_family
def test_hidden_states_and_attentions(family):
    model, inputs = causal_lm(family, attention="eager"), batch()
    actual, expected = (
        m(**inputs, output_hidden_states=True, output_attentions=True)
        for m in (patched(model), model)
    )
    assert list(actual) == list(expected)
    assert len(expected.hidden_states) == 3
    for name in ("hidden_states", "attentions"):
        assert_same(actual[name], expected[name])


@each_family
def test_a_users_own_attention_gets_the_same_arguments(family):
    seen = []

    def attend(module, q, k, v, mask, **kwargs):
        seen.append({n: value for n, value in kwargs.items() if not torch.is_tensor(value)})
        return q.transpose(1, 2), None

    transformers.AttentionInterface.register("recording", attend)
    model, inputs = causal_lm(family, attention="recording"), batch()
    for m in (model, patched(model)):
        m(**inputs, num_items_in_batch=7)
    assert seen[2:] == seen[:2]


def test_dropout_draws_the_same_masks():
    model, inputs = causal_lm("phi3", resid_pdrop=0.3, attention_dropout=0.2).train(), batch()
    losses = []
    for m in (model, patched(model)):
        torch.manual_seed(1)
        losses.append(m(**inputs).loss)
    assert_same(*losses)


def assert_vision_alike(model, call, inputs, count):
    twin = copy.deepcopy(disturbed(model))
    assert sum(entry.fusion == "mlp" for entry in xops.patch(twin).fused) == count
    assert ops_run(lambda: call(twin, inputs))["xops.gated_mlp_forward"] == count

    def run(m):
        y = call(m, inputs.to(next(m.parameters()).dtype))
        y.backward(torch.arange(y.numel(), device=y.device).cos().view_as(y).to(y.dtype) / 64)
        return {"y": y, **{name: grad for name, grad in gradients(m).items() if "mlp" in name}}

    assert_alike(run, model, twin)


def test_dinov2(device, model_dtype):
    config = transformers.Dinov2Config(
        hidden_size=64, num_hidden_layers=2, num_attention_heads=2, use_swiglu_ffn=True
    )
    pixels = torch.randn(2, 3, 56, 56, device=device, dtype=model_dtype)
    model = transformers.Dinov2Model(config).to(device, model_dtype)
    assert_vision_alike(model, lambda m, x: m(x).last_hidden_state, pixels, count=2)


@pytest.mark.parametrize("bias", [False, True])
def test_timm(device, model_dtype, bias):
    layers = pytest.importorskip("timm.layers", reason="needs timm")
    gate_last = functools.partial(layers.GluMlp, act_layer=torch.nn.GELU)
    kinds = (layers.SwiGLU, layers.SwiGLUPacked, gate_last)
    model = torch.nn.Sequential()
    for index, kind in enumerate(kinds):
        model.add_module(f"mlp{index}", kind(64, 160, bias=bias).to(device, model_dtype))
    x = torch.randn(3, 9, 64, device=device, dtype=model_dtype)
    assert_vision_alike(model, lambda m, x: m(x), x, count=3)


def test_timm_with_something_between_the_projections():
    layers = pytest.importorskip("timm.layers", reason="needs timm")
    model = torch.nn.Sequential(
        layers.SwiGLU(8, 16, norm_layer=torch.nn.LayerNorm),
        layers.SwiGLU(8, 16, drop=0.5),
        layers.GluMlp(8, 16),
    )
    assert [entry.obstacle for entry in xops.patch(model).entries] == [
        "uses layer_norm",
        "has an active dropout",
        "is not gated by SiLU or GELU alone",
    ]
    assert ops_run(lambda: model.eval()(torch.ones(2, 8)))["xops.gated_mlp_forward"] == 1


@pytest.mark.slow
def test_smollm2s_real_weights():
    model = smollm2()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    ids = tokenizer("A kernel that is fast but wrong is no use.", return_tensors="pt").input_ids
    twin = patched(model)

    def exact_loss(logits, labels, **_):
        """PyTorch's softmax in fp32 would put the gradients off by 5e-4."""
        return torch.nn.functional.cross_entropy(logits[0, :-1].double(), labels[0, 1:])

    model.loss_function = exact_loss
    actual, expected = (train_step(m, {"input_ids": ids, "labels": ids}) for m in (twin, model))
    for key, values in expected.items():
        assert (actual[key] - values).norm() <= 1e-4 * values.norm(), key
