"""Routed experts in patched models, with and without PEFT's adapters on their parameters."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F

import xops
from tests.experts import choose
from tests.patching import coverage
from tests.patching.architectures import batch_for, build
from tests.patching.models import patched, train_step
from tests.support import ops_run
from xops.testing import assert_accurate

peft = pytest.importorskip("peft")
moe = pytest.importorskip("transformers.integrations.moe")

FAMILIES = ("qwen3_moe", "gpt_oss")
PARAMETERS = ["experts.gate_up_proj", "experts.down_proj"]


def experts_of(model):
    return next(m for m in model.modules() if type(m).__name__.endswith("Experts"))


def outcomes(model):
    return {
        entry.obstacle for entry in xops.report(model).entries if entry.fusion.endswith("experts")
    }


def alone(model_type="qwen3_moe", spread=0.5, **options):
    """A module whose weights have this deviation, and arguments for it."""
    module = experts_of(build(model_type, **options))
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=spread)
    width = module.down_proj.shape[2 if module.is_transposed else 1]
    return module, (
        torch.randn(30, width),
        choose("uneven", (30,), 2, module.num_experts, "cpu"),
        torch.rand(30, 2),
    )


def assert_same_results(twin, module, args, **kwargs):
    expected = module(*args, **kwargs)
    torch.testing.assert_close(
        twin(*args, **kwargs), expected, rtol=0, atol=1e-5 * float(expected.detach().abs().max())
    )


def adapted(model, rank=4, targets=PARAMETERS, **options):
    config = peft.LoraConfig(
        r=rank, lora_alpha=3, target_modules=[], target_parameters=targets, init_lora_weights=False
    )
    return peft.get_peft_model(model, config, **options)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("model_type", [*FAMILIES, "deepseek_v4", "gemma4_text"])
def test_each_gate_and_implementation(model_type, implementation):
    options = (
        {
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        }
        if "gemma" in model_type
        else {}
    )
    module, args = alone(model_type, **options)
    module.config._experts_implementation = implementation
    assert_same_results(twin := patched(module), module, args)
    assert outcomes(twin) == {None}


@pytest.mark.parametrize("rank", [0, 16])
@pytest.mark.parametrize("model_type", FAMILIES)
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
def test_bf16(place, model_type, rank):
    """The weights are too small for a clamp, whose gradient a rounding can change by any amount."""
    module, (x, experts, scores) = alone(model_type, spread=0.1)
    module.config._experts_implementation = "eager"  # which takes float64 too
    holder = torch.nn.ModuleDict({"experts": module}).to(place, torch.bfloat16)
    module = adapted(holder, rank, autocast_adapter_dtype=False).experts if rank else module
    twin = patched(module)

    def results(own, dtype):
        inputs = [one.to(place, torch.bfloat16).to(dtype).requires_grad_() for one in (x, scores)]
        y = own.to(dtype)(inputs[0], experts.to(place), inputs[1])
        wanted = [*inputs, *(one for one in own.parameters() if one.requires_grad)]
        return [y.detach(), *torch.autograd.grad(y, wanted, inputs[0].detach().flip(0))]

    runs = (
        results(twin, torch.bfloat16),
        results(module, torch.bfloat16),
        results(module, torch.float64),
    )
    for index, values in enumerate(zip(*runs, strict=True)):
        assert_accurate(f"result {index}", *values)
    assert outcomes(twin) == {None}


def test_arguments_by_name():
    module, (x, experts, scores) = alone()
    assert_same_results(
        twin := patched(module), module, (x,), top_k_weights=scores, top_k_index=experts
    )
    assert outcomes(twin) == {None}


def test_the_ids_of_another_ranks_experts():
    module, (x, experts, scores) = alone()
    module.config._experts_implementation = "grouped_mm"
    elsewhere = torch.rand(experts.shape) < 0.5
    args = x, experts.masked_fill(elsewhere, module.num_experts), scores.masked_fill(elsewhere, 0)
    assert_same_results(twin := patched(module), module, args)
    assert outcomes(twin) == {None}


def test_a_changed_limit_is_followed():
    module, args = alone("gpt_oss")
    twin = patched(module)
    module.limit = twin.limit = 2.5
    assert_same_results(twin, module, args)
    assert outcomes(twin) == {None}


def _gated_by(function):
    return lambda module: setattr(module, "_apply_gate", lambda both: function(*both.chunk(2, -1)))


def _own_implementation(module):
    moe.ALL_EXPERTS_FUNCTIONS["doubled"] = lambda *args: 2 * moe.batched_mm_experts_forward(*args)
    module.config._experts_implementation = "doubled"


CHANGES = {
    "another activation": lambda module: setattr(module, "act_fn", torch.nn.ReLU()),
    "a hook on the activation": lambda module: module.act_fn.register_forward_hook(
        lambda _, x, y: 2 * y
    ),
    "up and gate swapped": _gated_by(lambda gate, up: F.silu(up) * gate),
    "a far clamp of the result": _gated_by(lambda gate, up: (F.silu(gate) * up).clamp(max=50.0)),
    "unlike limits": _gated_by(lambda gate, up: F.silu(gate.clamp(max=3.0)) * up.clamp(-4.0, 4.0)),
    "a gate that is clamped once of twice": _gated_by(
        lambda gate, up: gate * torch.sigmoid(gate.clamp(max=3.0)) * up.clamp(-3.0, 3.0)
    ),
    "an implementation of the user's": _own_implementation,
    "a parametrization": lambda module: torch.nn.utils.parametrize.register_parametrization(
        module, "down_proj", torch.nn.Tanh()
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_code_runs(change):
    module, args = alone()
    module.config._experts_implementation = "grouped_mm"
    twin = patched(module)
    for one in (module, twin):
        CHANGES[change](one)
    assert_same_results(twin, module, args)
    assert None not in outcomes(twin)


def test_experts_that_pass_their_input_on():
    module = experts_of(build("longcat_flash"))
    if len(module.gate_up_proj) == len(module.down_proj):
        pytest.skip("this release of transformers has them outside the module")
    experts = choose("repeated", (30,), 2, len(module.gate_up_proj), "cpu")
    assert experts.max() >= len(module.down_proj)
    args = torch.randn(30, module.hidden_size), experts, torch.rand(30, 2)
    assert_same_results(twin := patched(module), module, args)
    assert outcomes(twin) == {None}
    for one in (module, twin):
        one.identity_expert.register_forward_hook(lambda _, x, y: 2 * y)
    assert_same_results(twin, module, args)


def test_a_replaced_product_runs(monkeypatch):
    module, args = alone()
    module.config._experts_implementation = "grouped_mm"
    twin, own = patched(module), moe._grouped_mm
    monkeypatch.setattr(
        moe, "_grouped_mm", lambda *args, **kwargs: own(*args, **kwargs).clamp(max=9)
    )
    assert_same_results(twin, module, args)


def test_a_replaced_implementation_runs(monkeypatch):
    module, args = alone()
    module.config._experts_implementation = "grouped_mm"
    twin = patched(module)
    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "grouped_mm", lambda _, x, *rest: x)
    assert twin(*args) is args[0]


def test_the_switch():
    module, args = alone()
    xops.patch(module, {"experts": False})
    assert "xops.experts_forward" not in ops_run(lambda: module(*args))
    assert outcomes(module) == {"switched off"}


@pytest.mark.parametrize("model_type", FAMILIES)
def test_generate(model_type):
    model, prompt = build(model_type).eval(), batch_for(model_type)["input_ids"][:1]
    twin = patched(model)
    texts = [
        one.generate(prompt, max_new_tokens=4, do_sample=False, eos_token_id=None)
        for one in (twin, model)
    ]
    assert torch.equal(*texts)
    assert outcomes(twin) == {None}


@pytest.mark.parametrize("rank", [0, 4])
def test_one_compiled_graph(rank):
    module, args = alone("gpt_oss")
    module = adapted(torch.nn.ModuleDict({"experts": module}), rank).experts if rank else module
    torch.compiler.reset()
    twin = patched(module)
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_same_results(compiled, module, args)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_results(compiled, module, [one[:17].clone() for one in args])
    assert outcomes(twin) == {None}


def test_a_pickle_stays_patched():
    module, args = alone()
    twin = pickle.loads(pickle.dumps(patched(module)))
    assert ops_run(lambda: twin(*args))["xops.experts_forward"] == 1


@pytest.mark.parametrize("targets", [PARAMETERS, PARAMETERS[:1], PARAMETERS[1:]], ids=str)
@pytest.mark.parametrize("model_type", FAMILIES)
def test_adapters_run_as_factors(model_type, targets):
    model, inputs = adapted(build(model_type), targets=targets).eval(), batch_for(model_type)
    twin = patched(model)
    assert twin.state_dict().keys() == model.state_dict().keys()
    coverage.assert_close(train_step(twin, inputs), train_step(model, inputs))
    assert outcomes(twin) == {None}
    shapes = {experts_of(model).gate_up_proj.shape, experts_of(model).down_proj.shape}
    assert not ops_run(lambda: train_step(twin, inputs), lambda result: result.shape in shapes)


STATES = {
    "disabled": lambda model: model.base_model.disable_adapter_layers(),
    "merged": lambda model: model.merge_adapter(),
    "merged and disabled": lambda model: (
        model.merge_adapter(),
        model.base_model.disable_adapter_layers(),
    ),
    "another": lambda model: (
        model.add_adapter("other", copy.deepcopy(model.peft_config["default"])),
        model.set_adapter("other"),
    ),
    "two": lambda model: (
        model.add_adapter("other", copy.deepcopy(model.peft_config["default"])),
        model.base_model.set_adapter(["default", "other"]),
    ),
    "a hook inside": lambda model: experts_of(model).register_forward_hook(lambda _, x, y: 2 * y),
}


@pytest.mark.parametrize("state", STATES)
def test_the_adapters_are_read_in_each_call(state):
    module, args = alone()
    model = adapted(torch.nn.ModuleDict({"experts": module}))
    twin = patched(model)
    for one in (model, twin):
        torch.manual_seed(1)
        STATES[state](one)
    assert_same_results(twin.experts, model.experts, args)


@pytest.mark.parametrize("place", ["class", "instance"])
def test_a_wrapper_around_pefts_code_runs(place, monkeypatch):
    module, args = alone()
    model = adapted(torch.nn.ModuleDict({"experts": module}))
    twin, own = patched(model), peft.tuners.lora.ParamWrapper.get_delta_factors

    @functools.wraps(own)
    def doubled(wrapper, name):
        left, right, scale = own(wrapper, name)
        return left, right, 2 * scale

    if place == "class":
        monkeypatch.setattr(peft.tuners.lora.ParamWrapper, "get_delta_factors", doubled)
    else:
        for one in (model, twin):
            one.experts.get_delta_factors = functools.partial(doubled, one.experts)
    assert_same_results(twin.experts, model.experts, args)


def test_adapters_that_come_after_patching():
    module, args = alone()
    models = []
    for one in (patched(module), module):
        torch.manual_seed(1)
        models.append(adapted(torch.nn.ModuleDict({"experts": one})).experts)
    assert_same_results(*models, args)
    xops.patch(models[0])
    assert ops_run(lambda: models[0](*args))["xops.experts_forward"] == 1


def test_a_loss_curve_follows_the_unpatched_one():
    model, inputs = build("qwen3_moe"), batch_for("qwen3_moe")
    for name, parameter in model.named_parameters():
        if ".experts." in name:  # as initialised, they add too little to show
            torch.nn.init.normal_(parameter, std=0.1)
    twin, curves = patched(model), []
    for one in (twin, model):
        one.gradient_checkpointing_enable()
        optimizer, losses = torch.optim.SGD(one.parameters(), 0.05), []
        for _ in range(20):
            losses.append(one(**inputs, output_router_logits=True).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        curves.append(torch.stack(losses).detach())
    assert outcomes(twin) == {None}
    assert curves[0][-1] < 0.9 * curves[0][0]
    torch.testing.assert_close(*curves, rtol=1e-3, atol=0)
