"""Padded batches run on their real tokens, and give the unpatched loss and gradients."""

import copy
import functools
import inspect

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import xops
from tests.patching import coverage
from tests.patching.adapted import adapted
from tests.patching.architectures import IMAGE_TOKEN, IMAGES, batch_for, build
from tests.patching.batches import LENGTH, SPANS, assert_steps_alike, outcomes, packed, padded
from tests.patching.models import (
    FAMILIES,
    assert_same,
    at_real_tokens,
    batch,
    causal_lm,
    patched,
    train_step,
)
from tests.support import ops_run
from xops.patching.padding import layers


def assert_skips_padding(model, draw, twin=None):
    assert outcomes(assert_steps_alike(model, draw, twin)) == {None}


def pairwise(run, length):
    """The ops that make an entry for each pair of this many tokens."""
    return ops_run(run, lambda x: type(x) is torch.Tensor and x.shape[-2:] == (length, length))


@pytest.mark.parametrize("kind", SPANS)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_any_mask(device, model_dtype, kind, attention):
    """One layer has a sliding window. transformers' eager attention is NaN in float64."""
    if attention == "eager" and model_dtype != torch.float32:
        attention = "sdpa"
    model = causal_lm("qwen3", device, model_dtype, attention)
    assert_skips_padding(model, lambda: padded(kind, device))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(device, model_dtype, family):
    assert_skips_padding(causal_lm(family, device, model_dtype), lambda: padded("both", device))


@pytest.fixture(scope="module")
def pair():
    model = causal_lm("qwen2")
    return model, patched(model)


@given(st.lists(st.lists(st.booleans(), min_size=12, max_size=12), min_size=1, max_size=4))
def test_random_masks(pair, rows):
    mask = torch.tensor(rows)
    ids = torch.arange(mask.numel()).view(mask.shape) + 2
    inputs = {"input_ids": ids, "attention_mask": mask}
    inputs["labels"] = ids.where(mask & mask.roll(1, 1), -100)
    model, twin = pair
    inputs["num_items_in_batch"] = 7  # so that a batch without labels has a loss
    assert_same(train_step(twin, inputs), train_step(model, inputs))


def test_the_layers_see_only_real_tokens_and_no_mask_is_built(device, model_dtype):
    twin, inputs = patched(causal_lm("qwen3", device, model_dtype)), padded("right", device)
    tokens, shapes = int(inputs["attention_mask"].sum()), set()

    class Watching(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
            if str(op).startswith(("xops.gated_mlp_forward", "xops.projections_forward")):
                shapes.add(args[0].shape[:-1].numel())
            return op(*args, **kwargs or {})

    with Watching():
        twin(**inputs)
    assert shapes == {tokens}
    ran = ops_run(lambda: twin(**inputs))
    assert ran["aten._flash_attention_forward"] == (0 if model_dtype == torch.float32 else 2)
    assert not pairwise(lambda: twin(**inputs), tokens)


@pytest.mark.parametrize("rows", [1, 4])
def test_the_callers_own_positions(device, model_dtype, rows):
    def draw():
        positions = torch.randint(100, (rows, LENGTH), device=device)
        return padded("both", device) | {"position_ids": positions}

    assert_skips_padding(causal_lm("qwen3", device, model_dtype), draw)


@pytest.mark.parametrize("wrap", [lambda model: model, adapted], ids=["plain", "PEFT"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, model_dtype, wrap, reentrant):
    model = wrap(causal_lm("qwen3", device, model_dtype)).train()
    twin = patched(model)
    twin.gradient_checkpointing_enable({"use_reentrant": reentrant})
    twin.enable_input_require_grads()
    assert_skips_padding(model, lambda: padded("both", device), twin)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [20, 64, 256, 320])
def test_heads_of_any_width_under_autocast(width):
    from tests.patching.models import assert_accurate_steps
    from tests.support import draws_for

    batches = [padded("both", "cuda") for _ in range(draws_for(1))]
    assert_accurate_steps(causal_lm("qwen3", "cuda", head_dim=width), batches, torch.bfloat16)


@pytest.mark.parametrize("kind", ["right", "left"])
def test_labels_with_the_padding_left_in(device, model_dtype, kind):
    def draw():
        inputs = padded(kind, device)
        return inputs | {"labels": inputs["input_ids"]}

    twin = assert_steps_alike(causal_lm("llama", device, model_dtype), draw)
    assert outcomes(twin) == {"has a label that counts at a masked position, or right after one"}


def test_a_label_that_is_predicted_from_the_padding():
    model, inputs = causal_lm(), padded("left")
    inputs["labels"] = inputs["input_ids"].where(inputs["attention_mask"].bool(), -100)
    assert None not in outcomes(assert_steps_alike(model, lambda: inputs))


def test_shifted_labels_count_too():
    inputs = padded("right")
    inputs["shift_labels"] = inputs["input_ids"]
    assert None not in outcomes(assert_steps_alike(causal_lm(), lambda: inputs))


@pytest.mark.parametrize("switches", [{"skip_padding": False}, {}], ids=["off", "no labels"])
def test_other_calls_keep_the_results_at_their_padding(switches):
    model, inputs = causal_lm(), padded("right")
    if not switches:
        del inputs["labels"]
    twin = patched(model, **switches)
    assert_same(twin(**inputs).logits + 0, model(**inputs).logits)
    assert not outcomes(twin)


def test_it_needs_no_other_fusion():
    model = causal_lm()
    off = dict.fromkeys(("mlp", "norm", "qkv", "rope", "loss"), False)
    assert_skips_padding(model, padded, patched(model, **off))


def test_full_rows_keep_their_kernel(device, model_dtype):
    model, inputs = causal_lm("llama", device, model_dtype), batch(device)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])

    def kernels(m):
        """PyTorch's plain attention, which it takes in fp32, shows as a softmax."""
        ran = ops_run(lambda: m(**inputs))
        return {n: c for n, c in ran.items() if "attention" in n or "safe_softmax" in n}

    twin = patched(model)
    assert kernels(twin) == kernels(model) != {}
    assert not outcomes(twin)


def test_new_lengths_cost_no_new_reading(monkeypatch):
    twin = patched(causal_lm())
    twin(**padded("right"))
    monkeypatch.setattr(layers, "mixing_obstacle", None)
    shorter = {name: value[:3, :19] for name, value in padded("both").items()}
    twin(**shorter)
    assert outcomes(twin) == {None}


def test_hidden_states_are_padded_and_in_the_graph():
    model, inputs = causal_lm("qwen3"), padded() | {"output_hidden_states": True}

    def states(m):
        outputs = m(**inputs)
        grads = torch.autograd.grad(outputs.loss, outputs.hidden_states)
        return [at_real_tokens(x, inputs) for x in outputs.hidden_states], grads

    twin = patched(model)
    assert_same(states(twin), states(model))
    assert outcomes(twin) == {None}


def test_attention_weights():
    model, inputs = causal_lm(attention="eager"), padded() | {"output_attentions": True}
    assert_same(patched(model)(**inputs).attentions, model(**inputs).attentions)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral"])
def test_router_logits_and_their_loss(model_type):
    model, inputs = build(model_type), padded()
    model.set_attn_implementation("sdpa")
    assert_skips_padding(model, lambda: inputs)
    actual, expected = patched(model)(**inputs), model(**inputs)
    assert_same(actual.aux_loss, expected.aux_loss)
    real = inputs["attention_mask"].flatten().bool()
    assert_same(*([x[real] for x in result.router_logits] for result in (actual, expected)))


@pytest.mark.parametrize("model_type", IMAGES)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_image_tokens(model_type, attention):
    model = build(model_type).eval()
    model.set_attn_implementation(attention)
    inputs = batch_for(model_type)
    assert (inputs["input_ids"] == IMAGE_TOKEN).any()
    twin = patched(model)
    coverage.assert_close(train_step(twin, inputs), train_step(model, inputs))
    assert outcomes(twin) == {None}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("model_type", ["gemma4", "llama"])
def test_labels_that_the_model_passes_on_to_its_attention(model_type, attention):
    model, inputs = build(model_type).eval(), padded(vocabulary=IMAGE_TOKEN)
    model.set_attn_implementation(attention)
    inputs["shift_labels"] = F.pad(inputs["labels"][:, 1:], (0, 1), value=-100)
    twin = patched(model)
    coverage.assert_close(train_step(twin, inputs), train_step(model, inputs))
    assert outcomes(twin) == {None}


def test_layers_that_share_keys_and_values():
    kinds = ["sliding_attention", "full_attention"] * 2
    model = build("gemma4_text", num_kv_shared_layers=2, layer_types=kinds, sliding_window=7)
    model.set_attn_implementation("sdpa")
    twin, inputs = patched(model), padded() | {"return_shared_kv_states": True}
    coverage.assert_close(train_step(twin, inputs), train_step(model, inputs))
    assert outcomes(twin) == {None}
    keys = (m(**inputs).shared_kv_states["full_attention"][0] for m in (twin, model))
    assert_same(*(at_real_tokens(x.transpose(1, 2).flatten(2), inputs) for x in keys))


def test_a_mask_that_an_outer_model_has_built_takes_the_kernel_too():
    model = build("gemma3", text_config={"sliding_window": 7}).eval()
    model.set_attn_implementation("sdpa")
    inputs = padded("gaps", vocabulary=IMAGE_TOKEN)
    assert_skips_padding(model, lambda: inputs)
    twin, inputs = patched(model), padded("both", vocabulary=IMAGE_TOKEN)
    assert_skips_padding(model, lambda: inputs, twin)
    assert ops_run(lambda: twin(**inputs))["aten._scaled_dot_product_flash_attention_for_cpu"] == 16


def test_the_cache_serves_a_later_call():
    model, inputs = causal_lm("qwen3").eval(), padded("left")
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)

    def following(m):
        cache = m(**inputs, use_cache=True).past_key_values
        return m(torch.full((4, 1), 5), attention_mask=mask, past_key_values=cache).logits

    twin = patched(model)
    assert_same(following(twin), following(model))
    assert outcomes(twin) == {None}


def test_a_call_that_goes_on_from_a_cache_keeps_its_padding():
    model, first, second = causal_lm().eval(), padded("left"), padded("right")
    second["attention_mask"] = torch.cat([first["attention_mask"], second["attention_mask"]], 1)
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def following(m):
        cache = m(first["input_ids"], first["attention_mask"], use_cache=True)[name]
        return m(**second, **{name: cache}).loss

    twin = patched(model)
    assert_same(following(twin), following(model))
    assert not outcomes(twin)


def test_no_mask_is_built_for_the_padded_batch():
    twin, inputs = patched(causal_lm()), padded()
    twin(**inputs)
    assert not pairwise(lambda: twin(**inputs), LENGTH)


def test_a_wrapper_around_the_function_for_masks_still_runs(monkeypatch):
    model = causal_lm()
    home = inspect.getmodule(model)

    @functools.wraps(create := home.create_causal_mask)
    def hiding(**kwargs):
        return create(**kwargs).index_fill(3, torch.tensor(2), False)

    monkeypatch.setattr(home, "create_causal_mask", hiding)
    assert_steps_alike(model, packed)


def test_a_hook_sees_the_padded_batch():
    twin, shapes = patched(causal_lm()), []
    twin(**padded())
    hook = twin.model.layers[1].mlp.register_forward_hook(lambda *a: shapes.append(a[2].shape))
    twin(**padded())
    assert shapes == [(4, LENGTH, 128)]
    assert outcomes(twin) == {None, "has a LlamaMLP with hooks"}
    hook.remove()


MIXERS = {
    "a mean": lambda x: x - x.mean(1, keepdim=True),
    "a sum so far": lambda x: x.cumsum(1),
    "a shift": lambda x: x.roll(1, 1),
    "a shift by padding": lambda x: torch.nn.functional.pad(x, (0, 0, 1, -1)),
    "a reversal": lambda x: x.flip(1),
    "a pooling": lambda x: torch.nn.functional.avg_pool1d(x.mT, 3, 1, 1).mT,
    "a view": lambda x: x.reshape(len(x), 2, x.shape[1], -1).transpose(1, 2).flatten(2),
    "the position": lambda x: x * torch.arange(x.shape[1])[:, None] / 9,
    "the length": lambda x: x * 9 / x.shape[1],
    "a threshold": lambda x: x * 2 if x.shape[1] > 200 else x,
    "a softmax": lambda x: x.softmax(1),
    "the largest value": lambda x: x / x.abs().max(),
    "a product": lambda x: x @ (x.mT @ x) / 999,
}


class Mixing(torch.nn.Module):
    def __init__(self, inner, mixer):
        super().__init__()
        self.inner, self.mixer = inner, mixer

    def forward(self, x):
        return self.inner(MIXERS[self.mixer](x))


@pytest.mark.parametrize("mixer", MIXERS)
def test_a_layer_that_mixes_tokens_keeps_the_padding(mixer):
    model = causal_lm()
    model.model.layers[1].mlp = Mixing(model.model.layers[1].mlp, mixer)
    (reason,) = outcomes(assert_steps_alike(model, lambda: padded("right")))
    assert reason.startswith("has a LlamaDecoderLayer that")


def test_a_layer_that_changes_after_a_call():
    model = causal_lm()
    twin = assert_steps_alike(model, padded)
    for m in (model, twin):
        m.model.layers[1].mlp = Mixing(m.model.layers[1].mlp, "a shift")
    assert len(outcomes(assert_steps_alike(model, lambda: padded("right"), twin))) == 2


def test_a_mask_that_lets_tokens_see_the_padding(monkeypatch):
    """Only the second layer has it, so the call has to begin again."""
    model = causal_lm("qwen3", layer_types=["full_attention", "sliding_attention"])
    name = f"{type(model).__module__}.create_sliding_window_causal_mask"
    monkeypatch.setattr(name, lambda **_: torch.ones(4, 1, LENGTH, LENGTH, dtype=torch.bool))
    twin = assert_steps_alike(model, lambda: padded("right"))
    assert outcomes(twin) == {"has a mask that hides other tokens than the padding"}


@pytest.mark.slow
@pytest.mark.parametrize("how", ["model", "one graph", "layers"])
def test_compiled(how):
    torch.compiler.reset()
    model = causal_lm(use_cache=False)
    twin = patched(model)
    for module in twin.model.layers if how == "layers" else [twin]:
        module.compile(backend="aot_eager", fullgraph=how != "model")
    assert_steps_alike(model, lambda: padded("right"), twin)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_steps_alike(model, lambda: padded("left"), twin)
    assert (None in outcomes(twin)) == (how == "model")


@pytest.mark.gpu
def test_a_cuda_graph_keeps_the_padding():
    twin = patched(causal_lm("qwen3", "cuda", torch.bfloat16, use_cache=False))
    inputs, graph = padded("right", "cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        twin(**inputs)
        with torch.cuda.graph(graph):
            loss = twin(**inputs).loss
        for name, value in padded("both", "cuda").items():
            inputs[name].copy_(value)
        graph.replay()
        xops.patch(twin, {"skip_padding": False})
        torch.testing.assert_close(loss, twin(**inputs).loss)


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text"])
def test_packed_rows(device, model_dtype, family, checkpoints):
    model = causal_lm(family, device, model_dtype).train()
    twin = patched(model)
    if checkpoints:
        twin.gradient_checkpointing_enable({"use_reentrant": False})
    assert_steps_alike(model, lambda: packed(device), twin)
    assert outcomes(twin, "packed rows") == {None}
    inputs = packed(device, [(9, 1, 27)])
    assert not pairwise(lambda: twin(**inputs), 37)
    assert pairwise(lambda: model(**inputs), 37)


def test_packed_rows_need_no_labels():
    model, inputs = causal_lm(), packed()
    del inputs["labels"]
    twin = patched(model)
    with torch.inference_mode():
        assert_same(twin(**inputs).logits, model(**inputs).logits)
    assert outcomes(twin, "packed rows") == {None}


def test_with_a_cache_a_row_is_one_sequence_as_it_is_for_transformers():
    twin = assert_steps_alike(causal_lm(), lambda: packed() | {"use_cache": True})
    assert not outcomes(twin, "packed rows")


def test_a_layer_may_change_the_mask_of_packed_rows():
    class Layer(type(causal_lm().model.layers[0])):
        def forward(self, x, attention_mask, **kwargs):
            attention_mask[:, :, 5:, 2] = False
            return super().forward(x, attention_mask=attention_mask, **kwargs)

    model = causal_lm()
    model.model.layers[1].__class__ = Layer
    twin = copy.deepcopy(model)
    xops.patch(twin)
    assert_steps_alike(model, packed, twin)
