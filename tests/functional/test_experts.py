"""moe_swiglu, and the other forms of routed experts that patched models use."""

import itertools
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import xops
from tests.experts import (
    BASE,
    BELOW_THE_GATE,
    FACTORS,
    GATES,
    PLAIN,
    Routed,
    check_experts,
    check_experts_in_kernels,
    choose,
)
from tests.inputs import LAYOUTS
from tests.support import (
    assert_same_bits,
    constrained,
    kernel_names,
    run_python,
    step,
)
from xops.functional import autocast
from xops.testing import assert_matches


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("biases", [(), ("b12",), ("b3",), ("b12", "b3")], ids=str)
def test_values_and_gradients(device, dtype, biases, recompute):
    check_experts(
        device, Routed(recompute=recompute), dtype, t=(3, 100), d=136, h=200, o=72, biases=biases
    )


@pytest.mark.parametrize("routing", ["uneven", "one expert", "repeated", "skipped"])
@pytest.mark.parametrize(
    ("t", "count", "k"), [(1, 8, 2), (5, 60, 1), (300, 60, 4), (700, 4, 4), (200, 130, 8)]
)
def test_routings(device, routing, t, count, k):
    check_experts(device, t=t, count=count, k=k, routing=routing)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("ranks", [(0, 0), (16, 8), (72, 0), (0, 16)], ids=str)
@pytest.mark.parametrize("gate", GATES)
def test_gates_layouts_and_adapters(device, gate, ranks, transposed, dtype):
    case, sizes = (
        Routed(GATES[gate], transposed, ranks),
        {"t": 200, "d": 72, "h": 136, "routing": "skipped"},
    )
    if case.gate.limit:  # on values that are rounded, for all that is continuous in them
        check_experts_in_kernels(
            device, case, dtype, **sizes, trained={*BASE, *FACTORS} - {*BELOW_THE_GATE}
        )
    check_experts_in_kernels(device, case, dtype, **sizes)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("trained", [*zip(BASE + FACTORS), ()], ids=str)
@pytest.mark.parametrize("gate", ["silu", "gpt_oss"])
def test_each_gradient_alone(device, gate, trained, recompute):
    check_experts_in_kernels(device, Routed(GATES[gate], False, (8, 8), recompute), trained=trained)


@pytest.mark.parametrize("routing", ["uneven", "skipped", "repeated"])
@pytest.mark.parametrize(("t", "count", "k"), [(1, 4, 4), (1, 64, 8), (3, 64, 2), (16, 32, 4)])
def test_a_few_tokens_without_gradients(device, t, count, k, routing):
    check_experts(device, t=t, d=1160, h=264, o=72, count=count, k=k, routing=routing, trained=())


@pytest.mark.parametrize("gate", GATES)
def test_one_token_with_each_gate(device, gate):
    check_experts_in_kernels(
        device, Routed(GATES[gate]), torch.float16, t=1, trained=(), scores_dtype=torch.float32
    )


@given(
    t=st.integers(1, 90),
    d=st.integers(1, 70),
    h=st.integers(1, 70),
    o=st.integers(1, 70),
    count=st.integers(1, 7),
)
def test_any_sizes(device, t, d, h, o, count):
    torch.manual_seed(0)
    check_experts(device, t=t, d=d, h=h, o=o, count=count, routing="repeated", k=1)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("names", [*zip(BASE), ("w12", "w3")], ids=str)
def test_input_layouts(device, names, layout):
    check_experts(device, **dict.fromkeys(names, layout))


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(device, narrow):
    check_experts(device, dtype=torch.float32, autocast=narrow)


@pytest.mark.parametrize("routing", ["uneven", "skipped"])
def test_autocast_casts_only_the_experts_that_a_few_tokens_choose(device, routing):
    options = {"t": 3, "count": 20, "routing": routing, "trained": ()}
    check_experts(device, dtype=torch.float32, autocast=torch.bfloat16, **options)
    inputs = PLAIN.inputs(device, torch.float32, **options)
    with (
        torch.autocast(device, torch.bfloat16),
        mock.patch.object(autocast, "cast", wraps=autocast.cast) as cast,
    ):
        xops.moe_swiglu(*inputs.values())
    assert max(len(tensor) for tensor in cast.call_args.args[0]) == 3 * 2


@pytest.mark.no_kernel
def test_autocast_leaves_float64_alone_under_torch_func(device):
    x, *others = PLAIN.inputs(device, torch.float64).values()
    with torch.autocast(device, torch.bfloat16):
        y, _ = torch.func.vjp(lambda x: xops.moe_swiglu(x, *others), x)
    torch.testing.assert_close(y, PLAIN.eager(x, *others))


@pytest.mark.slow
def test_inductor(device):
    torch.compiler.reset()
    inputs, compiled = (
        PLAIN.inputs(device, routing="skipped"),
        torch.compile(xops.moe_swiglu, fullgraph=True),
    )
    assert_same_bits(step(compiled, inputs), step(xops.moe_swiglu, inputs))


def test_scores_in_float32(device):
    check_experts(device, scores_dtype=torch.float32)


def test_the_gradient_of_b3_takes_unrounded_scores(device):
    """A token chooses one expert twice, with scores that cancel once they are in 16 bits."""
    inputs = PLAIN.inputs(device, routing="one expert", trained=("b3",))
    inputs["scores"] = torch.tensor([1 + 2**-12, -1], device=device).repeat(len(inputs["x"]), 1)
    assert_matches(PLAIN.fused, PLAIN.eager, inputs)


@pytest.mark.parametrize("trained", [BASE + FACTORS, ("w3",), ("b3",), ("lora_a3",)], ids=str)
@pytest.mark.parametrize("gate", ["silu", "gpt_oss"])
def test_small_scores_under_a_loss_scale(device, gate, trained):
    """In fp16 such a score underflows, alone or times a hidden value, but not times dy."""
    case = Routed(GATES[gate], ranks=(0, 8))
    inputs = case.inputs(device, torch.float16, trained=trained, scores_dtype=torch.float32)
    inputs["scores"].detach().mul_(1e-6)
    assert_matches(
        lambda *args: case.fused(*args) * 1024, lambda *args: case.eager(*args) * 1024, inputs
    )


@pytest.mark.parametrize("ranks", [(0, 0), (0, 8)], ids=str)
@pytest.mark.parametrize("gate", ["silu", "gpt_oss"])
def test_a_loss_scale_that_only_the_scores_bring_into_range(device, gate, ranks):
    """In fp16, dy's products with the down projection would overflow without the scores."""
    case = Routed(GATES[gate], ranks=ranks)
    inputs = case.inputs(device, torch.float16, scores_dtype=torch.float32)
    inputs["scores"].detach().mul_(1e-3)
    inputs["w3"].detach().mul_(4)
    assert_matches(
        lambda *args: case.fused(*args) * 8192, lambda *args: case.eager(*args) * 8192, inputs
    )


@pytest.mark.parametrize("trained", [BASE + FACTORS, ("scores",)], ids=str)
def test_a_score_of_zero_has_a_gradient_in_fp16(device, trained):
    case = Routed(ranks=(8, 8))
    inputs = case.inputs(device, torch.float16, routing="skipped", trained=trained)
    inputs["scores"].detach()[::2] = 0
    assert_matches(case.fused, case.eager, inputs)


def test_ids_in_32_bits(device):
    inputs = PLAIN.inputs(device, routing="skipped")
    narrow = inputs | {"experts": inputs["experts"].int().T.contiguous().T}
    assert_same_bits(step(PLAIN.fused, narrow), step(PLAIN.fused, inputs))


def test_an_id_beyond_32_bits_is_skipped(device):
    inputs = PLAIN.inputs(device)
    results = [
        step(
            PLAIN.fused,
            inputs
            | {"experts": inputs["experts"].index_fill(1, torch.tensor([0], device=device), id)},
        )
        for id in (5, 1 << 32)
    ]
    assert_same_bits(*results)


@pytest.mark.parametrize("routing", ["one expert", "all skipped"])
def test_an_idle_expert_gets_zeros(device, routing):
    inputs = PLAIN.inputs(device, t=300, routing=routing)
    for name in ("w12", "w3", "b12", "b3"):
        inputs[name].detach()[[0, 4]] = torch.nan
    stale = [torch.full_like(value, torch.nan) for value in inputs.values() if value.requires_grad]
    del stale
    y, dx, dw12, dw3, dscores, db12, db3 = results = step(PLAIN.fused, inputs)
    assert all(result.isfinite().all() for result in results)
    assert not any(grad[[0, 1, 3, 4]].any() for grad in (dw12, dw3, db12, db3))
    assert [bool(result.any()) for result in (y, dx, dscores)] == [routing == "one expert"] * 3


def test_a_token_reaches_only_its_own_experts(device):
    inputs = PLAIN.inputs(device, t=300, k=1)
    inputs["experts"][7] = 2
    inputs["x"].detach()[7] = torch.nan
    y, _, dw12, dw3, *_ = step(PLAIN.fused, inputs)
    assert y.isnan().any(1).nonzero().flatten().tolist() == [7]
    for grad in (dw12, dw3):
        assert grad.isnan().flatten(1).any(1).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("has_gradient", [False, True])
def test_a_value_on_the_limit_follows_either_rule_of_torch(device, has_gradient):
    case = Routed(GATES["clamped"])
    inputs = case.inputs(device, trained=("b12",))
    inputs["w12"].zero_()
    inputs["b12"].detach().fill_(case.gate.limit)
    with mock.patch("xops.functional.experts.LIMIT_HAS_GRADIENT", has_gradient):
        _, db12 = step(case.fused, inputs)
    assert [bool(half.any()) for half in db12.chunk(2, 1)] == [has_gradient] * 2


def test_a_score_of_zero_has_a_gradient(device):
    inputs = PLAIN.inputs(device)
    inputs["scores"].detach()[::2] = 0
    assert_matches(PLAIN.fused, PLAIN.eager, inputs)


@pytest.mark.no_kernel
@pytest.mark.parametrize("sizes", [{"t": 0}, {"k": 0}, {"h": 0}, {"o": 0}], ids=str)
def test_nothing_to_do(device, sizes):
    inputs = PLAIN.inputs(device, torch.float64, **sizes)
    torch.testing.assert_close(step(PLAIN.fused, inputs), step(PLAIN.eager, inputs))


def test_the_same_bits_in_each_run(device):
    inputs = PLAIN.inputs(device, t=3000, count=7, k=3)
    assert_same_bits(step(PLAIN.fused, inputs), step(PLAIN.fused, inputs))


@pytest.mark.parametrize(("recompute", "count"), [(False, 1), (True, 0)])
def test_what_is_saved(device, recompute, count):
    inputs, saved = PLAIN.inputs(device), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        xops.moe_swiglu(*inputs.values(), recompute=recompute)
    given_memory = {value.data_ptr() for value in inputs.values()}
    assert [one.shape for one in saved if one.data_ptr() not in given_memory] == [
        (2 * 72, 2 * 40)
    ] * count


@pytest.mark.parametrize(
    ("trained", "products"), [(BASE, 9), (("x",), 6), (("w3",), 4), (("scores",), 4)], ids=str
)
def test_flops(trained, products):
    with FlopCounterMode(display=False) as counter:
        step(PLAIN.fused, PLAIN.inputs("cpu", t=72, k=2, d=64, h=40, trained=trained))
    assert counter.get_total_flops() == products * 2 * (72 * 2) * 64 * 40


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        (
            "x",
            lambda x: x[:, :8],
            ValueError,
            r"w12 has shape \[5, 80, 64\], expected \[any, any, 8\]",
        ),
        ("w12", lambda w: w[0], ValueError, "w12 has shape"),
        ("w12", lambda w: w[:, :79], ValueError, "w12 has shape.*even number"),
        ("w12", lambda w: w.float(), TypeError, "w12 has dtype torch.float32"),
        ("w3", lambda w: w[:4], ValueError, r"w3 has shape \[4, 64, 40\], expected \[5, any, 40\]"),
        ("w3", lambda w: None, TypeError, "w3 must be a tensor"),
        ("experts", lambda e: e.float(), TypeError, "experts must be a tensor of torch.int32 or"),
        ("experts", lambda e: e.short(), TypeError, "experts must be a tensor of torch.int32 or"),
        (
            "experts",
            lambda e: e[:8],
            ValueError,
            r"experts has shape \[8, 2\], expected \[72, any\]",
        ),
        ("experts", lambda e: e.to("meta"), ValueError, "experts is on meta"),
        (
            "scores",
            lambda s: s[:, :1],
            ValueError,
            r"scores has shape \[72, 1\], expected \[72, 2\]",
        ),
        ("scores", lambda s: s.detach().long(), TypeError, "scores has dtype torch.int64"),
        ("b12", lambda b: b[0], ValueError, "b12 has shape"),
        ("b3", lambda b: b[:, :8], ValueError, "b3 has shape"),
    ],
)
def test_a_bad_argument_is_named(device, name, change, error, message):
    inputs = PLAIN.inputs(device)
    with pytest.raises(error, match=message):
        xops.moe_swiglu(*(inputs | {name: change(inputs[name])}).values())


def test_a_negative_id_is_an_error():
    inputs = PLAIN.inputs("cpu")
    inputs["experts"][3, 1] = -1
    with pytest.raises(RuntimeError, match="experts holds a negative id"):
        xops.moe_swiglu(*inputs.values())


@pytest.mark.hopper
@pytest.mark.slow
@pytest.mark.parametrize("t", [1, 300])
def test_a_negative_id_stops_a_kernel(t):
    code = (
        "import xops; from tests.experts import Routed\n"
        f"inputs = Routed().inputs('cuda', t={t}, trained=()); inputs['experts'][0, 1] = -1\n"
        "print(xops.moe_swiglu(*inputs.values()).sum())"
    )
    assert "expert_is_not_negative" in run_python("-c", code, status=1).stderr


@pytest.mark.hopper
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        ("grouped_linear", (16, 8)),
        ("grouped_gate_up", (16, 8)),
        ("grouped_gate_up", (0, 0)),  # which gathers x
        ("grouped_gate_up_grad", (16, 8)),
    ],
    ids=str,
)
def test_each_tile(kind, ranks, transposed):
    kind, case = xops._C.Kind.__members__[kind], Routed(transposed=transposed, ranks=ranks)
    multicasts = xops._C.Multicast.__members__.values()
    for tile, multicast in itertools.product(range(len(xops._C.tiles(kind))), multicasts):
        with constrained(kind, tile=tile, multicast=multicast):
            check_experts_in_kernels(
                "cuda", case, t=2500, d=328, h=264, count=9, k=3, routing="skipped"
            )
            check_experts_in_kernels("cuda", case, t=9, count=12)


@pytest.mark.hopper
@pytest.mark.parametrize("t", [1, 40, 2000])
def test_a_graph_replays_with_other_ids(t):
    inputs = PLAIN.inputs("cuda", t=t, count=16, trained=BASE if t > 1 else ())

    def run():
        return step(PLAIN.fused, inputs) if t > 1 else PLAIN.fused(*inputs.values())

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    for routing in ("one expert", "skipped", "all skipped", "uneven"):
        inputs["experts"].copy_(choose(routing, (t,), 2, 16, "cuda"))
        graph.replay()
        assert_same_bits(results, run())


@pytest.mark.usefixtures("_gpu_tiers")
@pytest.mark.parametrize("t", [2, 40])
def test_inference_in_a_graph_with_weights_that_cannot_stream(t):
    case = Routed(transposed=True)
    inputs = case.inputs("cuda", torch.float16, t=t, trained=())

    def replayed(*args):
        case.fused(*args)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = case.fused(*args)
        graph.replay()
        return y

    assert_matches(replayed, case.eager, inputs)


@pytest.mark.hopper
@pytest.mark.parametrize("transposed", [False, True])
def test_a_step_runs_only_our_kernels(transposed):
    case = Routed(GATES["gpt_oss" if transposed else "silu"], transposed)
    inputs = case.inputs("cuda", t=2000)
    dy = torch.randn_like(inputs["x"])
    names = kernel_names(lambda: step(case.fused, inputs, dy))
    assert names
    assert [name for name in names if "xops" not in name] == []


@pytest.mark.hopper
@pytest.mark.parametrize(("h", "copies"), [(1024, 0), (1032, 1)])
def test_narrow_experts_read_x_where_it_lies(h, copies):
    inputs = PLAIN.inputs("cuda", t=2000, h=h, trained=())
    names = kernel_names(lambda: PLAIN.fused(*inputs.values()))
    assert sum("spread" in name for name in names) == copies
    assert_matches(PLAIN.fused, PLAIN.eager, inputs)


@pytest.mark.usefixtures("_gpu_tiers")
@pytest.mark.parametrize("count", [512, 1023, 1024, 1025])
def test_many_experts(count):
    check_experts("cuda", t=700, d=16, h=16, count=count, k=8)
