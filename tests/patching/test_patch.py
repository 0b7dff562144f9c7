"""What patching changes, what it must not, and what it leaves alone."""

import copy
import dataclasses
import functools
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import xops
from tests.patching.models import (
    assert_same,
    assert_trains_alike,
    batch,
    causal_lm,
    patched,
    train_step,
    transformers,
)
from tests.patching.models import fused_ops as count_fused_ops
from tests.support import assert_same_bits, ops_run, run_python

SWITCHES = {
    "mlp": "gated_mlp",
    "norm": "rms_norm",
    "qkv": "projections",
    "rope": "rope",
    "loss": "cross_entropy",
}


def fused_ops(model):
    return set(count_fused_ops(model))


def attributes(model):
    return [(type(module), sorted(vars(module))) for module in model.modules()]


def reasons(report):
    return {entry.module: entry.obstacle for entry in report.left_alone}


def test_only_this_instance_changes():
    model, other = causal_lm(), causal_lm()
    code = inspect.getmodule(model)
    names, parameters, keys = dict(vars(code)), list(model.parameters()), list(model.state_dict())
    signature = inspect.signature(model.forward)
    xops.patch(model)
    assert not fused_ops(other)
    assert vars(code) == names
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == keys
    assert inspect.signature(model.forward) == signature


def test_patching_twice_and_unpatching():
    model, inputs = causal_lm(), batch()
    expected, before = train_step(model, inputs), attributes(model)
    assert xops.patch(model) == xops.patch(model)
    xops.unpatch(model)
    assert attributes(model) == before
    assert_same_bits(train_step(model, inputs), expected)


def test_unpatching_under_a_later_wrapper():
    model = patched(causal_lm())
    model.forward = wrapper = torch.autocast("cpu", enabled=False)(model.forward)
    xops.unpatch(model)
    assert model.forward is wrapper
    assert not fused_ops(model)
    assert not xops.patch(model).left_alone
    assert fused_ops(model) == set(SWITCHES.values())


def test_a_failure_leaves_the_model_as_it_was():
    model = causal_lm()
    del model.model.layers[0].mlp.up_proj.weight
    before = attributes(model)
    with pytest.raises(AttributeError):
        xops.patch(model)
    assert attributes(model) == before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_patched_and_uses_its_own_weights(duplicate):
    model, other = patched(causal_lm()), causal_lm()
    twin = duplicate(model)
    twin.load_state_dict(other.state_dict())
    assert fused_ops(twin) == set(SWITCHES.values())
    assert_trains_alike(other, twin)


def test_a_replica_for_data_parallel_uses_its_own_children():
    mlp, other = patched(causal_lm()).model.layers[0].mlp, causal_lm().model.layers[0].mlp
    replica, x = mlp._replicate_for_data_parallel(), torch.randn(3, 128)
    replica._modules.update(other._modules)
    assert_same(replica(x), other(x))


def test_save_pretrained(tmp_path):
    model = patched(causal_lm())
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not fused_ops(loaded)
    assert_trains_alike(loaded, model)


@pytest.mark.parametrize("switch", SWITCHES)
def test_each_switch(switch):
    model = causal_lm()
    twin = patched(model)
    report = xops.patch(twin, xops.PatchConfig(**{switch: False}))
    assert set(reasons(report).values()) == {"switched off"}
    assert fused_ops(twin) == set(SWITCHES.values()) - {SWITCHES[switch]}
    assert_trains_alike(model, twin)


def test_recomputation_saves_less():
    def saved(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            model(**batch())
        return sum(sizes)

    model = causal_lm(mlp_bias=False)
    twin = patched(model, recompute_mlp=True)
    assert saved(patched(model)) - saved(twin) == 2 * (4 * 24) * (2 * 200)
    assert_trains_alike(model, twin)


def test_bad_arguments():
    with pytest.raises(TypeError, match="fuse_mlp"):
        xops.patch(nn.ReLU(), {"fuse_mlp": True})
    with pytest.raises(TypeError, match="mlp is 'false', expected True or False"):
        xops.PatchConfig(mlp="false")
    with pytest.raises(TypeError, match=r"model must be an nn\.Module or a Trainer, but got str"):
        xops.patch("llama")


def test_switches_are_flags():
    parser = transformers.HfArgumentParser(xops.PatchConfig)
    (config,) = parser.parse_args_into_dataclasses(["--no_loss", "--recompute_mlp"])
    assert config == dataclasses.replace(xops.PatchConfig(), loss=False, recompute_mlp=True)


class Halved(nn.Module):
    def forward(self, x):
        return x / 2


def hook(module):
    module.register_forward_hook(lambda _, __, y: y / 2)


def parametrize(module):
    nn.utils.parametrize.register_parametrization(module, "weight", Halved())


class Scaled(torch.Tensor):
    """As a quantized weight, it stands for other values than it holds."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
            if func is torch.Tensor.detach:
                return result.as_subclass(cls)
            return result / 2 if func in (nn.functional.linear, torch.Tensor.mul) else result


def quantize(module):
    module.weight = nn.Parameter(module.weight.detach().as_subclass(Scaled), requires_grad=False)


def wrap_forward(module):
    module.forward = functools.partial(lambda m, x: type(m).forward(m, x) / 2, module)


@pytest.mark.parametrize("change", [hook, parametrize, quantize, wrap_forward])
@pytest.mark.parametrize(
    "name",
    [
        "mlp.up_proj",
        "self_attn.v_proj",
        "self_attn.o_proj",
        "input_layernorm",
        "post_attention_layernorm",
        "lm_head",
    ],
)
@pytest.mark.parametrize("before", [False, True], ids=["after patching", "before patching"])
def test_whatever_calling_a_module_does_still_happens(change, name, before):
    model = causal_lm()
    twin = copy.deepcopy(model) if before else patched(model)
    for m in (model, twin):
        change(m.get_submodule(name if name == "lm_head" else f"model.layers.1.{name}"))
    if before:
        xops.patch(twin)
    assert_trains_alike(model, twin)


def test_a_global_hook_sees_every_module():
    def called(model):
        seen = []
        with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
            model(**batch())
        return {name for name, module in model.named_modules() if module in seen}

    model = causal_lm()
    assert called(patched(model)) == called(model)


@pytest.mark.parametrize("before", [False, True], ids=["after patching", "before patching"])
def test_offloaded_weights(tmp_path, before):
    accelerate = pytest.importorskip("accelerate", reason="needs accelerate")
    model, inputs = causal_lm("mistral"), batch()
    twin = accelerate.disk_offload(
        copy.deepcopy(model) if before else patched(model), tmp_path, "cpu"
    )
    xops.patch(twin)
    with torch.no_grad():
        assert_same(twin(**inputs).loss, model(**inputs).loss)


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("removed", [False, True], ids=["hooks", "removed hooks"])
def test_device_map(device, model_dtype, patch_first, removed):
    accelerate = pytest.importorskip("accelerate", reason="needs accelerate")
    model = causal_lm("mistral", device, model_dtype)
    twin = patched(model) if patch_first else copy.deepcopy(model)
    accelerate.dispatch_model(twin, {"": 0 if device == "cuda" else device}, force_hooks=True)
    if removed:
        accelerate.hooks.remove_hook_from_submodules(twin)
    if not patch_first:
        assert not xops.patch(twin).left_alone
    assert count_fused_ops(twin) == count_fused_ops(patched(model))
    assert_trains_alike(model, twin)
    xops.unpatch(twin)
    assert not fused_ops(twin)


def test_deleting_a_model_frees_its_weights_at_once():
    gc.collect()
    gc.disable()
    try:
        model = causal_lm(hidden_act="gelu_new", rms_norm_eps=3e-7)  # which nobody has read yet
        xops.patch(model)
        model(**batch()).loss.backward()
        weights = [weakref.ref(parameter) for parameter in model.parameters()]
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_torch_func():
    model, inputs = causal_lm(attention="sdpa"), batch(padded=True)
    mask = inputs["attention_mask"].bool()[:, None, None] & torch.ones(24, 24).tril().bool()

    def transforms(m):
        def loss(parameters, *values):
            names = "input_ids", "labels", "attention_mask"
            given = {name: value[None] for name, value in zip(names, values, strict=True)}
            return torch.func.functional_call(m, parameters, (), given).loss

        values = inputs["input_ids"], inputs["labels"], mask
        each = torch.func.vmap(torch.func.grad(loss), (None, 0, 0, 0))
        return each(dict(m.named_parameters()), *values)

    assert_same(transforms(patched(model)), transforms(model))


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("names", "priority"),
    [
        (("FLASH", "EFFICIENT"), False),
        (("EFFICIENT", "CUDNN"), True),
        (("EFFICIENT", "CUDNN", "MATH"), True),
    ],
    ids=str,
)
def test_the_callers_choice_of_attention_kernel(names, priority):
    model = causal_lm("llama", "cuda", torch.bfloat16)
    ids = torch.randint(2, 300, (4, 64), device="cuda")
    mask = torch.ones_like(ids)
    mask[0, :20] = 0
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask > 0, -100)}
    kernels = [
        getattr(SDPBackend, name if name == "MATH" else f"{name}_ATTENTION") for name in names
    ]

    def attention_ops(m):
        with sdpa_kernel(kernels, set_priority=priority):
            ran = ops_run(lambda: m(**inputs).loss.backward())
        assert all(parameter.grad.isfinite().all() for parameter in m.parameters())
        return {name: count for name, count in ran.items() if "attention" in name}

    assert attention_ops(patched(model)) == attention_ops(model)


@pytest.mark.slow
def test_importing_xops_imports_no_model_library():
    code = "import sys, xops; assert not {'transformers', 'timm', 'peft'} & set(sys.modules)"
    assert run_python("-c", code).stderr == ""
