"""Adapters on bitsandbytes' 4-bit weights."""

import copy
import gc
import weakref

import pytest
import torch

import xops
from tests.inputs import tensor
from tests.patching.adapted import EVERYTHING, adapted, fused_calls, peft
from tests.patching.batches import assert_steps_alike, outcomes, padded
from tests.patching.models import (
    assert_accurate_steps,
    assert_same,
    assert_trains_alike,
    batch,
    causal_lm,
    patched,
    transformers,
)
from tests.support import assert_same_bits, step

bnb = pytest.importorskip("bitsandbytes", reason="needs bitsandbytes")


@pytest.fixture
def quantized(device, tmp_path):
    def load(family="qwen2", dtype=torch.float32, compute=None, **options):
        causal_lm(family, intermediate_size=256).save_pretrained(tmp_path)
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_compute_dtype=compute or dtype, **options
        )
        return transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, dtype=dtype, quantization_config=config, device_map=device
        ).train()

    return load


def dequantized(model):
    """The same model with ordinary weights, in float64."""
    model = copy.deepcopy(model)
    for module in list(model.modules()):
        if isinstance(base := getattr(module, "base_layer", None), bnb.nn.Linear4bit):
            module.base_layer = torch.nn.Linear(1, 1).requires_grad_(False)
            module.base_layer.weight.data = bnb.functional.dequantize_4bit(
                base.weight.data, base.weight.quant_state
            )
            module.base_layer.bias = base.bias
    return torch.nn.Module.double(model)


@pytest.mark.parametrize("family", ["qwen2", "phi3"])
@pytest.mark.parametrize(
    "options",
    [{}, {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}],
    ids=["fp4", "nested nf4"],
)
@pytest.mark.fp32
def test_values(quantized, family, options):
    model = adapted(quantized(family, **options))
    twin = patched(model)
    assert fused_calls(twin) == EVERYTHING
    assert_trains_alike(model, twin)


@pytest.mark.fp32
def test_a_padded_batch_runs_on_its_real_tokens(quantized, device):
    twin = assert_steps_alike(adapted(quantized()), lambda: padded("both", device))
    assert outcomes(twin) == outcomes(twin, "lora_mlp") == {None}


@pytest.mark.fp32
def test_only_some_projections_adapted(quantized):
    model = adapted(quantized(), target_modules=["q_proj", "v_proj"])
    twin = patched(model)
    assert fused_calls(twin) == EVERYTHING
    assert_trains_alike(model, twin)


@pytest.mark.parametrize(
    ("upcast", "autocast"),
    [
        pytest.param(False, None, id="as loaded"),
        pytest.param(False, torch.bfloat16, id="as loaded, autocast"),
        pytest.param(True, None, id="prepared for k-bit training", marks=pytest.mark.fp32),
        pytest.param(True, torch.bfloat16, id="prepared for k-bit training, autocast"),
    ],
)
def test_half_precision(device, quantized, upcast, autocast):
    model = quantized(dtype=torch.bfloat16)
    if upcast:
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    model, batches = adapted(model), [batch(device) for _ in range(12)]
    with torch.autocast(device, autocast, enabled=autocast is not None):
        assert fused_calls(patched(model)) == ((0, 0) if upcast and not autocast else EVERYTHING)
    assert_accurate_steps(model, batches, autocast, exact=dequantized(model))


@pytest.mark.fp32
def test_a_dequantised_weight_lives_for_one_layers_pass(device, quantized, monkeypatch):
    made, most, dequantize = [], [], bnb.functional.dequantize_4bit

    def watched(*args):
        weight = dequantize(*args)
        made.append(weakref.ref(weight))
        most.append(sum(reference() is not None for reference in made))
        return weight

    model = patched(adapted(quantized()))
    monkeypatch.setattr(bnb.functional, "dequantize_4bit", watched)
    gc.disable()
    try:
        model(**batch(device)).loss.backward()
    finally:
        gc.enable()
    # The first layer's Q, K and V pass no gradient on.
    assert (len(made), max(most)) == (2 * 14 - 3, 3)


@pytest.mark.fp32
def test_inference_is_left_to_bitsandbytes(device, quantized):
    model, inputs = adapted(quantized()).eval(), batch(device)
    twin = patched(model)
    with torch.no_grad():
        assert fused_calls(twin) == (0, 0)
        assert_same(twin(**inputs).loss, model(**inputs).loss)


@pytest.mark.parametrize("storage", [torch.uint8, torch.float32], ids=str)
def test_the_function_takes_a_4bit_weight(device, storage):
    values = tensor((96, 128), "cpu", grad=False)
    weight = bnb.nn.Params4bit(values, False, quant_type="nf4", quant_storage=storage).to(device)
    dense = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
    shapes = {"x": (50, 128), "a": (8, 128), "b": (96, 8)}
    inputs = {name: tensor(shape, device, torch.float32) for name, shape in shapes.items()}

    def using(weight):
        @torch.autocast(device, torch.bfloat16)
        def function(x, a, b):
            return xops.lora_linear(x, weight, xops.LoRA(a, b))

        with torch.no_grad():
            y = function(*inputs.values())
        return y, step(function, inputs)

    assert_same_bits(using(weight), using(dense))
