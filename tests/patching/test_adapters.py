"""Patched models against PEFT's own results."""

import copy

import pytest
import torch

import xops
from tests.patching.adapted import EVERYTHING, adapted, fused_calls, lora_config, peft
from tests.patching.models import (
    FAMILIES,
    VOCABULARY,
    assert_accurate_steps,
    assert_alike,
    assert_generates_alike,
    assert_same,
    assert_trains_alike,
    batch,
    causal_lm,
    fused_ops,
    gradients,
    patched,
    train_step,
    whole_logits,
)
from tests.support import assert_same_bits, ops_run


def reasons(model, **switches):
    report = xops.patch(copy.deepcopy(model), switches)
    return {entry.fusion: entry.obstacle for entry in report.left_alone}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(device, model_dtype, family):
    model = adapted(causal_lm(family, device, model_dtype))
    twin = patched(model)
    assert not reasons(model)
    assert fused_calls(twin) == EVERYTHING
    assert_trains_alike(model, twin)


def test_adapters_added_after_patching(device, model_dtype):
    model = causal_lm("qwen2", device, model_dtype)
    twin = adapted(patched(model))
    assert fused_calls(twin) == EVERYTHING
    assert_trains_alike(adapted(model), twin)


def test_the_report_names_the_switches():
    fused = {entry.fusion for entry in xops.patch(adapted(causal_lm())).fused}
    assert {"lora_mlp", "lora_qkv", "lora_output"} <= fused


@pytest.mark.parametrize(
    ("switch", "calls"), [("lora_mlp", (0, 4)), ("lora_qkv", (2, 2)), ("lora_output", (2, 2))]
)
def test_each_switch(switch, calls):
    model = adapted(causal_lm())
    twin = patched(model, **{switch: False})
    assert reasons(model, **{switch: False}) == {switch: "switched off"}
    assert fused_calls(twin) == calls
    assert_trains_alike(model, twin)


@pytest.mark.parametrize(
    "options",
    [
        {"r": 256},
        {"r": 1, "rank_pattern": {"k_proj": 24, "up_proj": 70}, "alpha_pattern": {"v_proj": 1}},
        {"target_modules": ["k_proj", "o_proj", "up_proj"]},
        {"use_rslora": True},
        {"bias": "all"},
    ],
    ids=str,
)
@pytest.mark.parametrize("recompute", [False, True])
def test_what_is_fused(device, model_dtype, options, recompute):
    model = adapted(causal_lm("llama", device, model_dtype), **options)
    twin = patched(model, recompute_mlp=recompute)
    assert fused_calls(twin) == EVERYTHING
    assert_trains_alike(model, twin)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_dora": True}, "gate_proj has the variant DoraLinearVariant"),
        ({"lora_bias": True}, "gate_proj has an adapter with a part that has a bias"),
    ],
    ids=["DoRA", "a bias on B"],
)
def test_what_is_left_to_peft(options, reason):
    model = adapted(causal_lm(), **options)
    twin = patched(model)
    assert reasons(model)["lora_mlp"] == reason
    assert fused_calls(twin) == (0, 0)
    assert_trains_alike(model, twin)


def test_another_kind_of_adapter():
    config = peft.IA3Config(target_modules=["up_proj", "v_proj"], feedforward_modules=["up_proj"])
    model = peft.get_peft_model(causal_lm(), config)
    assert reasons(model)["lora_mlp"] == "up_proj is a peft.tuners.ia3.layer.Linear"
    assert_trains_alike(model, patched(model))


@pytest.mark.parametrize("part", ["", ".base_layer", ".lora_A.default", ".lora_dropout.default"])
def test_hooks_within_an_adapted_layer(part):
    model = adapted(causal_lm())
    twin = patched(model)
    for m in (model, twin):
        layer = m.get_base_model().get_submodule(f"model.layers.1.mlp.up_proj{part}")
        layer.register_forward_hook(lambda _, __, y: y / 2)
    assert_trains_alike(model, twin)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "lm_head"], "r": 5},
        {"modules_to_save": ["lm_head", "norm"]},
    ],
    ids=["an adapter", "modules_to_save"],
)
@pytest.mark.parametrize("before", [False, True], ids=["after patching", "before patching"])
def test_the_head_trains_with_the_fused_loss(device, model_dtype, options, before):
    model = causal_lm("mistral", device, model_dtype)
    twin = patched(adapted(copy.deepcopy(model), **options)) if before else None
    twin = twin or adapted(patched(model), **options)
    assert_trains_alike(adapted(model, **options), twin)
    head = [grad for name, grad in gradients(twin).items() if "lm_head" in name]
    assert head
    assert all(grad.any() for grad in head)
    assert fused_ops(twin)["cross_entropy"] == 1
    assert not whole_logits(lambda: twin(**batch(device)).loss.backward())


@pytest.mark.parametrize("how", ["resized", "trainable tokens"])
def test_new_tokens_keep_the_fused_loss(how):
    model = causal_lm("llama", vocab_size=VOCABULARY - 3)
    twin = patched(model)
    for m in (model, twin):
        torch.manual_seed(5)
        m.resize_token_embeddings(VOCABULARY)
    if how == "trainable tokens":
        model, twin = (adapted(m, trainable_token_indices=[298, 299, 300]) for m in (model, twin))
    assert_trains_alike(model, twin)
    assert not whole_logits(lambda: twin(**batch()).loss.backward())


@pytest.mark.slow
def test_a_hot_swap_in_compiled_code():
    from peft.utils.hotswap import prepare_model_for_compiled_hotswap

    torch.compiler.reset()
    model, inputs = adapted(causal_lm(use_cache=False)).eval(), {"input_ids": batch()["input_ids"]}
    twin = patched(model)
    for m in (model, twin):
        prepare_model_for_compiled_hotswap(m, target_rank=16)
    compiled = torch.compile(twin, backend="eager")
    for _ in range(2):
        assert_same(compiled(**inputs).logits, model(**inputs).logits)
        for layer in (*model.modules(), *twin.modules()):
            if isinstance(layer, peft.tuners.lora.Linear):
                layer.scaling["default"].mul_(3)


def test_the_adapters_state_is_read_at_every_call(device, model_dtype):
    model = adapted(causal_lm("mistral", device, model_dtype))
    twin, inputs = patched(model), batch(device)

    def add_another(m):
        torch.manual_seed(2)
        m.add_adapter("other", lora_config(r=20, target_modules=["v_proj", "down_proj", "o_proj"]))

    for change in (
        lambda m: m.base_model.disable_adapter_layers(),
        lambda m: m.base_model.enable_adapter_layers(),
        lambda m: m.merge_adapter(),
        lambda m: m.base_model.disable_adapter_layers(),  # which unmerges
        lambda m: m.base_model.enable_adapter_layers(),
        add_another,
        lambda m: m.set_adapter("other"),
        lambda m: m.base_model.set_adapter(["default", "other"]),
        lambda m: [getattr(layer, "scale_layer", abs)(0.5) for layer in m.modules()],
        lambda m: m.merge_and_unload(adapter_names=["other"]),
    ):
        for m in (model, twin):
            change(m)
        assert_alike(lambda m: {"logits": m(**inputs).logits.detach()}, model, twin)
        assert fused_calls(twin) == EVERYTHING


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_several_active_adapters_train(device, model_dtype, family):
    model = adapted(causal_lm(family, device, model_dtype))
    model.add_adapter("other", lora_config(r=20))
    model.base_model.set_adapter(["default", "other"])
    twin = patched(model)
    assert fused_calls(twin) == EVERYTHING
    assert_trains_alike(model, twin)


def test_an_adapter_for_each_sample():
    model, inputs = adapted(causal_lm()).eval(), batch()
    names = ["default", "__base__"] * 2
    assert_same(*(m(**inputs, adapter_names=names).loss for m in (patched(model), model)))


@pytest.mark.parametrize("family", ["qwen2", "phi3"])
@pytest.mark.parametrize("wide", [False, True], ids=["half adapters", "fp32 adapters"])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(device, family, wide, autocast, half):
    base = causal_lm(family, device, half)
    model = peft.get_peft_model(base, lora_config(), autocast_adapter_dtype=wide)
    batches = [batch(device) for _ in range(12)]
    assert_accurate_steps(model, batches, half if autocast else None)


def test_no_cast_is_kept_from_one_step_to_the_next(device):
    model, inputs = patched(adapted(causal_lm("qwen2", device, torch.bfloat16))), batch(device)
    with torch.autocast(device, torch.bfloat16):
        before = model(**inputs).loss
        for parameter in model.parameters():
            parameter.data.mul_(2 if parameter.requires_grad else 1)
        after = model(**inputs).loss
    assert after != before
    assert_same_bits(after, train_step(copy.deepcopy(model), inputs, torch.bfloat16)["loss"])


@pytest.mark.parametrize("family", ["llama", "phi3"])
@pytest.mark.fp32
def test_dropout_is_fused_and_has_pefts_distribution(device, family):
    """The results' mean and spread over many draws, through a nonlinearity."""
    model = adapted(causal_lm(family, device), lora_dropout=0.3, lora_alpha=40).train()
    twin = patched(model)
    assert fused_calls(twin) == EVERYTHING
    x = torch.randn(128, device=device).expand(20000, 128)
    with torch.no_grad():
        actual, expected = (m.get_base_model().model.layers[0].mlp(x) for m in (twin, model))
    assert ((actual.mean(0) - expected.mean(0)).abs() < 5 * expected.std(0) / 100).all()
    torch.testing.assert_close(actual.std(0), expected.std(0), rtol=0.08, atol=0)
    assert_trains_alike(model.eval(), twin.eval())


def test_a_packed_layer_has_one_mask(device, model_dtype):
    """With equal halves, gate and up are equal, and silu(gate) * up is never negative."""
    model = patched(adapted(causal_lm("phi3", device, model_dtype), lora_dropout=0.5)).train()
    mlp = model.get_base_model().model.layers[0].mlp.requires_grad_(False)
    mlp.gate_up_proj.base_layer.weight.zero_()
    halves = mlp.gate_up_proj.lora_B.default.weight.chunk(2)
    halves[1].copy_(halves[0])
    mlp.down_proj.base_layer.weight.copy_(torch.eye(128, 200))
    mlp.down_proj.lora_B.default.weight.zero_()
    y = mlp(torch.randn(50, 128, device=device, dtype=model_dtype))
    assert y.min() >= 0 < y.max()


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_under_gradient_checkpointing(device, model_dtype, reentrant):
    model = patched(adapted(causal_lm("qwen3", device, model_dtype), lora_dropout=0.2)).train()
    twin, inputs, results = copy.deepcopy(model), batch(device), []
    twin.gradient_checkpointing_enable({"use_reentrant": reentrant})
    twin.enable_input_require_grads()
    for m in (twin, model):
        torch.manual_seed(3)
        results.append(train_step(m, inputs))
    assert_same(*results)


def test_a_frozen_weight_gets_no_gradient():
    model = patched(adapted(causal_lm("mistral", intermediate_size=208)))
    shapes = {p.shape for p in model.parameters() if not p.requires_grad}
    assert not ops_run(model(**batch()).loss.backward, lambda result: result.shape in shapes)


@pytest.mark.fp32
def test_a_trained_adapter_loads_in_plain_peft(device, tmp_path):
    base, inputs = causal_lm("qwen2", device), batch(device)
    model = patched(adapted(copy.deepcopy(base), init_lora_weights=True, lora_dropout=0.1)).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    losses = []
    for _ in range(5):
        losses.append(train_step(model, inputs)["loss"])
        optimizer.step()
    assert losses[-1] < losses[0] - 0.2
    model.eval().save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    assert fused_calls(loaded) == (0, 0)
    assert_same(loaded(**inputs).logits, model(**inputs).logits.detach())


def test_generate(device, model_dtype):
    model, prompt = (
        adapted(causal_lm("qwen3", device, model_dtype)).eval(),
        batch(device)["input_ids"],
    )
    assert_generates_alike(model, patched(model), prompt)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_compiled_layers_share_one_graph(family):
    torch.compiler.reset()
    model, graphs = causal_lm(family, use_cache=False), []
    twin = adapted(patched(model))
    model = adapted(model)
    for m in (model, twin):
        m.enable_input_require_grads()

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    for layer in twin.get_base_model().model.layers:
        layer.compile(backend=backend, fullgraph=True)
    assert_trains_alike(model, twin)
    (code,) = graphs
    assert "xops.gated_mlp" in code
