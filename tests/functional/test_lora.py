import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import xops
from tests.inputs import LAYOUTS, NAMES, QKV_NAMES, tensor
from tests.lora import Adapted
from tests.support import assert_same_bits, empty_case, kernel_names, ops_run, step
from xops.testing import assert_matches

each_kind = pytest.mark.parametrize("kind", ["linear", "qkv", "swiglu"])
each_dropout = pytest.mark.parametrize("dropout", [(0.0,), (0.3,)], ids=["plain", "dropout"])


def sizes(kind, t, d, n):
    widths = {"h": n, "o": d + 8} if kind.endswith("glu") else {"widths": (n, n // 2 + 1, 24)}
    return {"t": t, "d": d, **widths}


@pytest.mark.parametrize("kind", ["linear", "qkv", "swiglu", "geglu"])
@each_dropout
def test_values(device, dtype, kind, dropout):
    Adapted(kind, dropouts=dropout).check(device, dtype, t=(3, 50))


@each_kind
@each_dropout
@pytest.mark.parametrize(
    "ranks",
    [
        ((1,), (3,), (17,)),
        ((256,), (64,), (100,)),
        ((), (16,), ()),
        ((8,), (), ()),
        ((), (), (32,)),
        ((), (), ()),
        ((4, 40, 16, 8),) * 3,
    ],
    ids=str,
)
def test_ranks(device, kind, dropout, ranks):
    Adapted(kind, ranks, dropout).check(device, t=150, draws=4)


@each_kind
def test_a_dropout_for_each_adapter(device, kind):
    Adapted(kind, ((8, 8), (16,), (8, 24)), (0.0, 0.05, 0.9)).check(device, t=150, draws=4)


@each_kind
@each_dropout
@pytest.mark.parametrize(
    ("t", "d", "n"), [(1, 64, 136), empty_case(0, 16, 16), (257, 77, 341), (70, 1, 40), (70, 40, 1)]
)
def test_odd_shapes(device, kind, dropout, t, d, n):
    Adapted(kind, dropouts=dropout).check(device, draws=8, **sizes(kind, t, d, n))


@each_kind
@each_dropout
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_fp32_adapters_on_a_half_precision_base(device, kind, dropout, autocast, half):
    case = Adapted(kind, dropouts=dropout)
    case.check(device, half, torch.float32, autocast=half if autocast else None, draws=8)


@each_kind
@pytest.mark.parametrize(
    ("base", "adapters", "autocast"),
    [
        (torch.float32, torch.float32, torch.bfloat16),
        pytest.param(torch.float32, torch.bfloat16, None, marks=pytest.mark.fp32),
        (torch.bfloat16, torch.float16, None),
    ],
    ids=str,
)
def test_other_dtypes(device, kind, base, adapters, autocast):
    Adapted(kind, dropouts=(0.1,)).check(device, base, adapters, autocast=autocast, draws=8)


def test_recomputation_with_fp32_adapters(device):
    cases = [Adapted("swiglu", dropouts=(0.2,), recompute=again) for again in (False, True)]
    inputs, saved = cases[0].inputs(device, torch.bfloat16, torch.float32, h=136), []
    assert_same_bits(*(step(case.fused, inputs) for case in cases))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape), id):
        cases[1].call(*inputs.values())
    assert (72, 136) not in saved


@pytest.mark.parametrize("recompute", [False, True])
def test_fp32_adapters_compile_as_one_graph(device, recompute):
    torch.compiler.reset()
    case = Adapted("swiglu", recompute=recompute)
    inputs = case.inputs(device, torch.bfloat16, torch.float32)
    compiled = torch.compile(case.call, backend="aot_eager", fullgraph=True)
    assert_same_bits(step(compiled, inputs), step(case.call, inputs))


@each_kind
def test_small_fp32_adapters_do_not_underflow_on_an_fp16_base(device, kind):
    case = Adapted(kind)
    inputs = case.inputs(device, torch.float16, torch.float32, trained="a")
    for name, value in inputs.items():
        if name.startswith("b "):
            value *= 1e-9
    for actual, expected in zip(
        *(step(f, inputs)[1:] for f in (case.fused, case.eager)), strict=True
    ):
        assert (actual - expected).norm() < 0.01 * expected.norm()


@each_kind
@each_dropout
@pytest.mark.parametrize("scale", [1 / 16, 1 / 256, 64])
def test_a_scale_does_not_push_a_small_b_out_of_fp16(device, kind, dropout, scale):
    """With no frozen weight to add to them, every result shows the adapters' own error."""
    case = Adapted(kind, ((64,),) * 3, dropout, scale=scale)
    draws = [case.inputs(device, torch.float32) for _ in range(2)]
    for name, value in (item for inputs in draws for item in inputs.items()):
        if name.startswith("b "):
            value.detach().mul_(8e-5)
        elif kind != "swiglu" and value is not None and name[0] in "wb":
            value.detach().zero_()

    def with_a_loss_scale(f):
        return lambda *args: f(*args).float() * (1024 / max(1, scale))

    functions = map(with_a_loss_scale, (case.fused, case.eager))
    assert_matches(*functions, *draws, autocast=torch.float16)


@pytest.mark.parametrize("kind", ["qkv", "swiglu"])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    "trained",
    [
        "",
        "x",
        "a",
        "b",
        *([f"{factor} {p}.0"] for factor in "ab" for p in (0, 2)),
        ["w1", "wk", "b3", "bv", "b"],
        [*NAMES, *QKV_NAMES, "a", "b"],
    ],
    ids=str,
)
@each_dropout
def test_only_some_gradients(device, kind, recompute, trained, dropout):
    Adapted(kind, dropouts=dropout, recompute=recompute).check(device, trained=trained)


@pytest.mark.gpu
@each_kind
@each_dropout
@pytest.mark.parametrize("device", ["portable", "hopper"], indirect=True)
@pytest.mark.parametrize(("t", "d", "n"), [(16, 2048, 5632), (4100, 576, 1536), (3000, 1024, 2730)])
def test_model_shapes(device, kind, dropout, t, d, n):
    case, options = Adapted(kind, dropouts=dropout), sizes(kind, t, d, n)
    case.check(device, torch.bfloat16, torch.float32, autocast=torch.bfloat16, **options)


@pytest.mark.gpu
@each_dropout
@pytest.mark.parametrize("device", ["portable", "hopper"], indirect=True)
def test_recomputation_in_chunks(device, dropout):
    case = Adapted("swiglu", dropouts=dropout, recompute=True)
    case.check(device, t=26000, d=64, h=4096, draws=1)


@each_kind
@given(layouts=st.lists(st.sampled_from(LAYOUTS), min_size=5, max_size=5))
def test_layouts(device, kind, layouts):
    names = (*(NAMES if kind == "swiglu" else QKV_NAMES)[:4], "factors")
    Adapted(kind, dropouts=(0.2,)).check(device, **dict(zip(names, layouts, strict=True)))


@each_kind
@pytest.mark.no_kernel
def test_gradcheck(device, kind):
    case = Adapted(kind, ((2,), (1,), (3,)), (0.3,))
    inputs = case.inputs(device, torch.float64, **sizes(kind, 5, 3, 4))
    torch.autograd.gradcheck(case.fused, tuple(inputs.values()), fast_mode=True)


@each_kind
def test_same_bits_every_run(device, kind):
    case = Adapted(kind, dropouts=(0.1,))
    inputs = case.inputs(device, t=1500)
    assert_same_bits(step(case.fused, inputs), step(case.fused, inputs))


@each_kind
def test_nothing_of_full_width_is_saved_for_the_adapters(kind):
    def saved(ranks):
        case, sizes = Adapted(kind, ranks, (0.1,)), []
        inputs = case.inputs("cpu", t=500, trained=["x", "a", "b", "w1", "wq"])
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            case.call(*inputs.values())
        return sum(sizes) - sum(value.numel() for name, value in inputs.items() if " " in name)

    count = Adapted(kind).count
    assert saved(((16,),) * 3) - saved(((),) * 3) == 500 * 16 * count + 1  # and the seed


@pytest.mark.hopper
@each_kind
@each_dropout
def test_only_our_kernels_run(kind, dropout):
    case = Adapted(kind, dropouts=dropout)
    inputs, dy = case.inputs("cuda"), case.fused(*case.inputs("cuda").values()).detach()
    names = kernel_names(lambda: step(case.call, inputs, dy))
    assert not any("DropJob" in name for name in names)
    assert len([name for name in names if "xops" not in name]) <= 2  # the seed, and joining q, k, v


@pytest.mark.hopper
def test_the_memory_of_a_step():
    t, d, h = 8192, 256, 4096
    case = Adapted("swiglu", dropouts=(0.1,))
    inputs = case.inputs("cuda", t=t, d=d, h=h)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(case.call, inputs)
    # Gate, up and the hidden values, and no fourth matrix of that size.
    assert torch.cuda.max_memory_allocated() - before < 3.7 * 2 * t * h


def test_one_op_each_way():
    case = Adapted("swiglu")
    ran = ops_run(lambda: step(case.call, case.inputs("meta")))
    assert [count for name, count in ran.items() if name.startswith("xops")] == [1, 1]


def good(rank=4, inputs=8, outputs=6, **options):
    return xops.LoRA(torch.ones(rank, inputs), torch.ones(outputs, rank))._replace(**options)


@pytest.mark.parametrize(
    ("adapter", "error", "message"),
    [
        (
            good(inputs=7),
            ValueError,
            r"a of weight's adapter has shape \[4, 7\], expected \[any, 8\]",
        ),
        (
            good(outputs=5),
            ValueError,
            r"b of weight's adapter has shape \[5, 4\], expected \[6, 4\]",
        ),
        (good(b=torch.ones(6, 3)), ValueError, r"b of weight's adapter has shape \[6, 3\]"),
        (good(rank=0), ValueError, "a rank of at least 1"),
        (good(a=torch.ones(4, 8).long()), TypeError, "a of weight's adapter has dtype torch.int64"),
        (good(b=torch.ones(6, 4, device="meta")), ValueError, "b of weight's adapter is on meta"),
        (good(a=torch.ones(4, 8).double()), TypeError, "has dtype torch.float64, expected that"),
        (good(b=None), TypeError, "b of weight's adapter must be a tensor"),
        (good(dropout=1.5), ValueError, "dropout of weight's adapter is 1.5, expected 0 to 1"),
        (good(scale=torch.ones(())), TypeError, "scale of weight's adapter is a Tensor"),
        (good(dropout=None), TypeError, "dropout of weight's adapter is a NoneType, expected a"),
        (good()[:2], TypeError, "weight's adapter is a Tensor, expected an xops.LoRA"),
        ([good()] * 5, ValueError, "weight has 5 adapters, expected at most 4"),
    ],
)
def test_bad_adapters(device, adapter, error, message):
    def moved(value):
        return value.to(device) if isinstance(value, torch.Tensor) and not value.is_meta else value

    if isinstance(adapter, xops.LoRA):
        adapter = xops.LoRA(*map(moved, adapter))
    x, weight = tensor((3, 8), device), tensor((6, 8), device)
    with pytest.raises(error, match=message):
        xops.lora_linear(x, weight, adapter)
    assert xops.lora_linear(x, weight, None).isfinite().all()


def test_bad_lists():
    x, weight = torch.ones(3, 8), torch.ones(8, 8)
    with pytest.raises(TypeError, match="adapters must be a tuple or list of 3, but got a LoRA"):
        xops.lora_qkv(x, [weight] * 3, good())
    with pytest.raises(TypeError, match="weights must be a tuple or list of 3, but got 2"):
        xops.lora_swiglu(x, [weight] * 2, [None] * 3)
    with pytest.raises(TypeError, match="w2 must be a tensor, but got NoneType"):
        xops.lora_swiglu(x, [weight, None, weight], [None] * 3)
    with pytest.raises(ValueError, match=r"b of w3's adapter has shape \[6, 4\]"):
        xops.lora_swiglu(x, [weight] * 3, [None, None, good()])
