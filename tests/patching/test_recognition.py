"""Modules are recognised by what they compute, and whatever someone replaces runs."""

import ast
import copy
import functools
import importlib.util
import inspect
import pickle
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import xops
from tests.patching.models import (
    assert_same,
    assert_trains_alike,
    batch,
    causal_lm,
    fused_ops,
    gradients,
    patched,
    transformers,
)
from tests.support import ops_run
from xops.patching.fingerprint import source_fingerprint

SEEN = []
GAIN = 1.0


def block(forward):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.both = nn.Linear(16, 24), nn.Linear(16, 24), nn.Linear(16, 48)
            self.out, self.drop, self.calls = nn.Linear(24, 16), nn.Dropout(0.0), 0

    Block.forward = forward
    return Block()


def scaler(forward):
    class Scaler(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.tiny = nn.Parameter(torch.randn(16)), 1e-3

    Scaler.forward = forward
    return Scaler()


def sigmoid_by_hand(m, x):
    value, gate = m.both(x).split(24, dim=-1)
    return m.drop(m.out(value * gate * torch.sigmoid(gate)))


def counting(m, x):
    m.calls += 1
    return m.out(F.silu(m.a(x)) * m.b(x))


def logging(m, x):
    SEEN.append(x)
    return m.out(F.silu(m.a(x)) * m.b(x))


def without_a_gradient(m, x):
    with torch.no_grad():
        gate = F.silu(m.a(x))
    return m.out(gate * m.b(x))


def unit(x, eps):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


REAL = {
    "plain": (block, lambda m, x: m.out(F.silu(m.a(x)) * m.b(x))),
    "up first": (block, lambda m, x: m.out(m.a(x).mul(F.gelu(m.b(x), approximate="tanh")))),
    "by hand": (block, sigmoid_by_hand),
    "a global": (block, lambda m, x: m.out(F.silu(m.a(x)) * m.b(x) * GAIN)),
    "rsqrt": (scaler, lambda m, x: unit(x, m.tiny) * m.gain),
    "sqrt": (scaler, lambda m, x: (1 + m.gain) * x / ((x * x).sum(-1, True) / 16 + 1e-5).sqrt()),
    "in fp32": (scaler, lambda m, x: unit(x.float(), m.tiny).type_as(x) * m.gain),
    "PyTorch's": (scaler, lambda m, x: F.rms_norm(x, (x.size(-1),), m.gain, m.tiny)),
    "no weight": (scaler, lambda m, x: unit(x, m.tiny)),
}
LOOK_ALIKES = {
    "a far clamp": (block, lambda m, x: m.out(F.silu(m.a(x).clamp(max=1e4)) * m.b(x))),
    "a factor": (block, lambda m, x: m.out(F.silu(m.a(x)) * m.b(x) * 1.0001)),
    "a residual": (block, lambda m, x: x + m.out(F.silu(m.a(x)) * m.b(x))),
    "another input": (block, lambda m, x: m.out(F.silu(m.a(x)) * m.b(2 * x))),
    "a rounding": (block, lambda m, x: m.out(F.silu(m.a(x)).half().to(x.dtype) * m.b(x))),
    "detached": (block, lambda m, x: m.out(F.silu(m.a(x)).detach() * m.b(x))),
    "no_grad": (block, without_a_gradient),
    "by length": (block, lambda m, x: m.out(F.silu(m.a(x)) * m.b(x) * (1 + (x.shape[0] > 99)))),
    "by dtype": (
        block,
        lambda m, x: m.out(F.silu(m.a(x)) * m.b(x) * (1 + (x.dtype == torch.half))),
    ),
    "by grad mode": (block, lambda m, x: m.out(F.silu(m.a(x)) * m.b(x) * torch.is_grad_enabled())),
    "a counter": (block, counting),
    "a log": (block, logging),
    "eps outside": (scaler, lambda m, x: m.gain * x / (x.pow(2).mean(-1, True).sqrt() + 1e-8)),
    "centred": (scaler, lambda m, x: unit(x - x.mean(-1, True), m.tiny) * m.gain),
    "in groups": (scaler, lambda m, x: unit(x.unflatten(-1, (2, 8)), m.tiny).flatten(-2) * m.gain),
    "a fixed axis": (scaler, lambda m, x: x * (x.pow(2).mean(1, True) + m.tiny).rsqrt() * m.gain),
}


def assert_as_unpatched(make, forward, ops):
    model, x, results = make(forward), torch.randn(3, 5, 16), []
    twin = copy.deepcopy(model)
    assert len(xops.patch(twin).fused) == ops
    assert sum(n for name, n in ops_run(lambda: twin(x)).items() if "xops" in name) == ops
    for m in (twin, model):
        (y := m(x.requires_grad_())).square().sum().backward()
        results.append((y, gradients(m)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", REAL)
def test_a_users_own_module_is_fused(name):
    assert_as_unpatched(*REAL[name], ops=1)


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_one_that_only_looks_like_it_is_not(name):
    assert_as_unpatched(*LOOK_ALIKES[name], ops=0)


@pytest.mark.parametrize("name", ["rsqrt", "in fp32", "PyTorch's"])
@pytest.mark.parametrize("weight", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.no_kernel  # in some cases
def test_a_norms_result_keeps_its_dtype(device, dtype, name, weight, autocast):
    model, x = scaler(REAL[name][1]).to(device, weight), torch.randn(3, 16).to(device, dtype)
    with torch.autocast(device, enabled=autocast):
        assert patched(model)(x).dtype == model(x).dtype


def test_a_setting_that_changes_later(monkeypatch):
    mlp, norm = (patched(make(forward)) for make, forward in (REAL["a global"], REAL["rsqrt"]))
    x = torch.randn(3, 16)
    monkeypatch.setattr(sys.modules[__name__], "GAIN", 2.0)
    assert_same(mlp(x), REAL["a global"][1](mlp, x))
    for norm.tiny in (0.5, torch.tensor(0.5, requires_grad=True)):
        assert_same(norm(x), REAL["rsqrt"][1](norm, x))
    norm(x).sum().backward()
    assert norm.tiny.grad != 0


REPLACED = [
    "LlamaMLP.forward",
    "LlamaRMSNorm.forward",
    "LlamaAttention.forward",
    "LlamaDecoderLayer.forward",
    "apply_rotary_pos_emb",
    "rotate_half",
    "torch.nn.Linear.forward",
    "torch.nn.Linear.__call__",
    "torch.nn.functional.linear",
    "torch.nn.functional.silu",
    "torch.nn.functional.cross_entropy",
    "torch.rsqrt",
]


def replace(monkeypatch, model, name):
    *path, last = name.split(".")
    owner = functools.reduce(getattr, path, inspect.getmodule(model))
    old = getattr(owner, last)

    def halved(*args, **kwargs):
        result = old(*args, **kwargs)
        return (result[0] / 2, *result[1:]) if isinstance(result, tuple) else result / 2

    monkeypatch.setattr(owner, last, functools.wraps(old, updated=())(halved))


@pytest.mark.parametrize("name", REPLACED)
@pytest.mark.parametrize("before", [False, True], ids=["after patching", "before patching"])
def test_code_that_someone_has_replaced_runs(monkeypatch, name, before):
    model = causal_lm()
    twin = None if before else patched(model)
    replace(monkeypatch, model, name)
    twin = twin or patched(model)
    assert_trains_alike(model, twin)
    monkeypatch.undo()
    assert_trains_alike(model, twin)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LlamaMLP.forward", "rotate_half"])
def test_code_that_is_replaced_after_compiling_runs(monkeypatch, name):
    torch.compiler.reset()
    model, ids = causal_lm(use_cache=False), batch()["input_ids"]
    compiled = torch.compile(patched(model), backend="eager", fullgraph=True)
    compiled(ids)
    replace(monkeypatch, model, name)
    assert_same(compiled(ids).logits, model(ids).logits)


def test_a_release_that_renames_and_reformats_loses_no_fusion(tmp_path, monkeypatch):
    model = causal_lm("mistral")
    source = inspect.getsource(inspect.getmodule(model))
    names = {"residual": "skip", "query_states": "q", "rotate_half": "turn", "x1": "first"}
    names |= {"apply_rotary_pos_emb": "position", "act_fn": "nonlinearity", "variance": "power"}
    names |= {"variance_epsilon": "eps", "MistralMLP": "Wide", "MistralRMSNorm": "Level"}
    names |= {"MistralAttention": "Mixer", "cos": "real", "attn_output": "mixed"}
    for old, new in names.items():
        source = re.sub(rf"(?<!emb\.)(?<!freqs\.)\b{old}\b", new, source)
    path = tmp_path / "modeling_mistral.py"
    path.write_text(ast.unparse(ast.parse(source)))
    name = "transformers.models.mistral.modeling_renamed"
    release = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, path))
    monkeypatch.setitem(sys.modules, name, release)
    release.__spec__.loader.exec_module(release)
    renamed = release.MistralForCausalLM(transformers.MistralConfig(**model.config.to_dict()))
    assert fused_ops(patched(renamed)) == fused_ops(patched(model))
    assert not xops.patch(copy.deepcopy(renamed)).left_alone
    assert_trains_alike(renamed, patched(renamed))


def test_an_adapters_forward_is_known_under_any_names():
    first, renamed, other = (
        source_fingerprint(f"def forward(self, {x}):\n    {y} = self.f({x})\n    return {z}")
        for x, y, z in ("xyy", "abb", "aba")
    )
    assert first == renamed != other


def test_a_fingerprint_is_the_same_in_every_python():
    source = "def forward(self, x):\n    from a import b\n    return b(f'{x!r:>3}')"
    assert source_fingerprint(source) == "59cc4f8075c3ae67"


class Changing(nn.Module):
    """Its input changes between the projections."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.g = (nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        q = self.q(x)
        x = x + 1
        k = self.k(x)
        _ = x.mul_(2)
        v = self.v(x)
        g = self.g(x) if x.sum() > 1e9 else None
        return q * k * v, g


def test_projections_run_together_only_on_one_unchanged_input():
    model, x = type("ChangingAttention", (Changing,), {})(), torch.randn(3, 16)
    twin = patched(model)
    with torch.no_grad():
        assert ops_run(lambda: twin(x))["xops.projections_forward"] == 3
        assert_same(twin(x), model(x))


def test_a_wrapper_on_a_patched_modules_own_class_runs(monkeypatch):
    model = causal_lm()
    twin = patched(model)
    for m in (twin, model):
        kind = type(m.model.norm)
        halved = functools.wraps(kind.forward)(lambda *args, old=kind.forward: old(*args) / 2)
        with monkeypatch.context() as context:
            context.setattr(kind, "forward", halved)
            m.result = m(torch.ones(1, 5, dtype=torch.int64)).logits
    assert_same(twin.result, model.result)


def test_switching_modes_many_times_keeps_the_fusion():
    model, x = patched(block(sigmoid_by_hand)), torch.randn(3, 16)
    for step in range(300):
        model.train(step % 2 == 0)(x)
    assert not xops.report(model).left_alone


@pytest.mark.slow
def test_a_loaded_model_is_fused_in_its_first_compiled_call():
    torch.compiler.reset()
    model = pickle.loads(pickle.dumps(patched(causal_lm(use_cache=False)))).eval()
    program = torch.export.export(model, (batch()["input_ids"],))
    names = ("projections", "rope", "rms_norm", "gated_mlp")
    assert all(f"xops.{name}" in program.graph_module.code for name in names)


class Delegating(nn.Module):
    """As Llama 4's multimodal model, it takes its loss from the logits of a model inside it."""

    def __init__(self):
        super().__init__()
        self.inner = causal_lm()

    def get_output_embeddings(self):
        return self.inner.lm_head

    def forward(self, input_ids, labels):
        counted = labels != -100
        return F.cross_entropy(self.inner(input_ids=input_ids).logits[counted], labels[counted])


def test_a_loss_outside_the_model_that_has_the_head():
    model, inputs = Delegating(), batch()
    twin = patched(model)
    assert fused_ops(twin, **inputs)["cross_entropy"] == 1
    assert not xops.report(twin).left_alone
    for m in (twin, model):
        m(**inputs).backward()
    assert_same(gradients(twin), gradients(model))
