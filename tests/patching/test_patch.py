"""What patching changes, what it must not, and what it leaves alone."""

import copy
import dataclasses
import functools
import inspect
import pickle

import pytest
import torch
from torch import nn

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
from tests.support import assert_same_bits, ops_run, run_python

SWITCHES = {
    "mlp": "gated_mlp",
    "norm": "rms_norm",
    "qkv": "projections",
    "rope": "rope",
    "loss": "cross_entropy",
}


def fused_ops(model):
    ran = ops_run(lambda: model(**batch()))
    return {name[5:].removesuffix("_forward") for name in ran if name.startswith("xops.")}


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
    del model.model.layers[0].input_layernorm.weight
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
    with pytest.raises(TypeError, match=r"model must be an nn\.Module, but got str"):
        xops.patch("llama")


def test_switches_are_flags():
    parser = transformers.HfArgumentParser(xops.PatchConfig)
    (config,) = parser.parse_args_into_dataclasses(["--no_loss", "--recompute_mlp"])
    assert config == dataclasses.replace(xops.PatchConfig(), loss=False, recompute_mlp=True)


def test_an_unknown_model():
    assert "nothing" in str(xops.patch(nn.Sequential(nn.Linear(4, 4))))
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2)
    report = xops.patch(transformers.GPT2LMHeadModel(config))
    assert not report.fused
    assert "transformer.h.0.mlp   mlp     no: xops does not know the code of" in str(report)


@pytest.mark.parametrize("family", ["smollm3", "cohere", "glm", "gemma", "qwen3_moe"])
def test_another_family_gets_the_parts_that_have_known_code(family):
    experts = {"num_experts": 2, "num_experts_per_tok": 1} if "moe" in family else {}
    model = causal_lm(family, **experts)
    twin = copy.deepcopy(model)
    assert xops.patch(twin).fused
    assert_trains_alike(model, twin)


def test_a_subclass_that_computes_something_else():
    model = causal_lm()
    mlp = model.model.layers[0].mlp

    class Clamped(type(mlp)):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=0.1)) * self.up_proj(x))

    mlp.__class__ = Clamped
    twin = copy.deepcopy(model)
    assert reasons(xops.patch(twin)) == {
        "model.layers.0.mlp": "xops does not know the code of this Clamped"
    }
    assert_trains_alike(model, twin)


@pytest.mark.parametrize("name", ["rotate_half", "LlamaMLP.forward"])
def test_code_that_someone_has_replaced(monkeypatch, name):
    model = causal_lm()
    code = inspect.getmodule(model)
    old = functools.reduce(getattr, name.split("."), code)
    monkeypatch.setattr(f"{code.__name__}.{name}", functools.wraps(old)(lambda *a: 2 * old(*a)))
    twin = copy.deepcopy(model)
    assert len(reasons(xops.patch(twin))) == 2
    assert_trains_alike(model, twin)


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


def test_the_report_names_the_obstacle():
    model = causal_lm(hidden_act="relu")
    hook(model.lm_head)
    assert reasons(xops.patch(model)) == {
        "": "lm_head has hooks",
        "model.layers.0.mlp": "act_fn is a ReLU",
        "model.layers.1.mlp": "act_fn is a ReLU",
    }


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


@pytest.mark.slow
def test_importing_xops_imports_no_model_library():
    code = "import sys, xops; assert not {'transformers', 'timm', 'peft'} & set(sys.modules)"
    assert run_python("-c", code).stderr == ""
