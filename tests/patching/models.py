"""Small, randomly initialised models of each family, with every option that changes a result."""

import copy

import pytest
import torch

import xops
from tests.support import draws_for, ops_run
from xops.testing import assert_accurate

transformers = pytest.importorskip("transformers", reason="needs transformers")

VOCABULARY = 301
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.08,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
WINDOW = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 7},
    "qwen2": {**WINDOW, "use_sliding_window": True},
    "qwen3": {**WINDOW, "use_sliding_window": True},
    "granite": {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.3,
        "logits_scaling": 6.0,
    },
    "gemma2": {**WINDOW, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.5},
    "gemma3_text": WINDOW,
    "phi3": {"partial_rotary_factor": 0.5, "sliding_window": 7},
}


def causal_lm(family="llama", device="cpu", dtype=torch.float32, attention=None, **options):
    config = transformers.AutoConfig.for_model(
        family, **COMMON | FAMILIES.get(family, {}) | options
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return disturbed(model).to(device, dtype)


def smollm2():
    """A model with real weights."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        pytest.skip(f"cannot download {name}")


@torch.no_grad()
def disturbed(model):
    """Biases and gains begin as constants, which would hide a mix-up."""
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def batch(device="cpu", size=4, padded=False, vocabulary=VOCABULARY):
    ids = torch.randint(2, vocabulary, (size, 24), device=device)
    inputs = {"input_ids": ids, "labels": ids.where(torch.rand_like(ids.float()) > 0.3, -100)}
    if padded:
        inputs["attention_mask"] = torch.ones_like(ids)
        inputs["attention_mask"][0, -5:], inputs["labels"][0, -5:] = 0, -100
    return inputs


def patched(model, **switches):
    twin = copy.deepcopy(model)
    xops.patch(twin, switches)
    return twin


def fused_ops(model, **inputs):
    """How often each of xops' ops runs in a forward."""
    ran = ops_run(lambda: model(**inputs or batch(model.device)))
    return {n[5:].removesuffix("_forward"): ran[n] for n in ran if n.startswith("xops.")}


def whole_logits(run, tokens=4 * 23):
    """The ops that make a matrix of logits for this many tokens or more."""

    def counts(result):
        has_memory = type(result) is torch.Tensor and not result.is_meta
        is_wide = result.shape[-1:] == (VOCABULARY,) and result.stride(-1) == 1
        return has_memory and is_wide and result.numel() >= tokens * VOCABULARY

    return ops_run(run, counts)


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def at_real_tokens(x, inputs):
    """With zeros for the padding, where no result is defined."""
    mask = inputs.get("attention_mask")
    is_padded = mask is not None and mask.shape == x.shape[:2]
    return x.where(mask.bool()[..., None], 0) if is_padded else x


def train_step(model, inputs, autocast=None):
    """The loss, the logits of the real tokens and every gradient."""
    model.zero_grad()
    with torch.autocast(model.device.type, autocast, enabled=autocast is not None):
        outputs = model(**inputs)
    outputs.loss.backward()
    logits = at_real_tokens(outputs.logits.detach(), inputs)
    return {"loss": outputs.loss.detach(), "logits": logits, **gradients(model)}


def assert_same(actual, expected):
    """For fp32 models, which differ by the order of their sums alone."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


def assert_alike(run, model, twin):
    """`run` returns named tensors for a model. In 16 bits, the accuracy rule judges them."""
    if next(model.parameters()).dtype == torch.float32:
        assert_same(run(twin), run(model))
        return
    actual, eager, exact = map(run, (twin, model, copy.deepcopy(model).double()))
    for name in eager:
        assert_accurate(name, actual[name], eager[name], exact[name])


def train_steps(model, batches, autocast=None):
    steps = [train_step(model, inputs, autocast) for inputs in batches]
    names = [name for name, value in steps[0].items() if value is not None]
    return {name: torch.stack([step[name] for step in steps]) for name in names}


def assert_trains_alike(model, twin, **options):
    """The accuracy rule needs several batches, for the sake of the loss."""
    count = 1 if next(model.parameters()).dtype == torch.float32 else draws_for(1)
    batches = [batch(model.device, **options) for _ in range(count)]
    assert_alike(lambda m: train_steps(m, batches), model, twin)


def assert_generates_alike(model, twin, prompt, **options):
    """Each step has one allowed token, so that a near tie cannot part the models."""
    options |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    options |= {"max_new_tokens": 6, "prefix_allowed_tokens_fn": lambda row, ids: [row + len(ids)]}

    def logits(m):
        dtype = next(m.parameters()).dtype
        return {"logits": torch.stack(m.generate(prompt, **options).logits).to(dtype)}

    assert_alike(logits, model, twin)


def assert_accurate_steps(model, batches, autocast=None, exact=None):
    """The accuracy rule over the whole model."""
    exact = train_steps(exact or copy.deepcopy(model).double(), batches)
    actual, eager = (train_steps(m, batches, autocast) for m in (patched(model), model))
    for name in eager:
        assert_accurate(name, actual[name], eager[name], exact[name])
