import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

import xops
from tests.inputs import LAYOUTS, confident_loss_inputs, loss_inputs
from tests.references import both_losses
from tests.support import (
    assert_same_bits,
    check_loss,
    draws_for,
    empty_case,
    kernel_names,
    run_python,
    step,
)
from xops.functional import cross_entropy
from xops.testing import assert_accurate, assert_matches

each_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
OPTIONS = [
    {},
    {"label_smoothing": 0.1},
    {"logit_scale": 0.125},
    {"logit_scale": -3.0},
    {"softcap": 2.0},
    {"softcap": 1e6},
    {"label_smoothing": 0.3, "logit_scale": 2.0, "softcap": 3.0},
]


@pytest.fixture
def workspace(monkeypatch):
    return lambda size: monkeypatch.setattr(cross_entropy, "WORKSPACE_BYTES", size)


@each_reduction
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_options(device, dtype, reduction, options):
    check_loss(device, dtype, {"reduction": reduction, **options})


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_evaluation(device, dtype, options):
    check_loss(device, dtype, {"reduction": "none", **options}, trained=())


@pytest.mark.parametrize(
    ("t", "d", "v"),
    [(1, 64, 352), (300, 77, 341), (130, 1, 200), (50, 64, 1), (40, 32, 2), (260, 96, 5003)],
)
def test_shapes(device, dtype, t, d, v):
    check_loss(device, dtype, t=t, d=d, v=v, ignored=0 if t == 1 else 0.3)


@each_reduction
@pytest.mark.parametrize("t", [(), (3, 7), (2, 3, 2, 5)], ids=str)
def test_leading_dimensions(device, reduction, t):
    check_loss(device, options={"reduction": reduction}, t=t, ignored=0)


@pytest.mark.parametrize("trained", [("x",), ("weight",), ("bias",)], ids=str)
@each_reduction
def test_only_some_gradients(device, trained, reduction):
    check_loss(device, options={"reduction": reduction}, trained=trained)


def test_no_bias(device, dtype):
    check_loss(device, dtype, bias=None)


@pytest.mark.parametrize("active", [torch.bfloat16, torch.float16], ids=str)
@each_reduction
def test_autocast(device, active, reduction):
    check_loss(device, torch.float32, {"reduction": reduction}, autocast=active)


def test_an_ignore_index_inside_the_vocabulary(device):
    inputs = loss_inputs(device, v=3, ignored=0)
    assert_matches(*both_losses(ignore_index=0, reduction="none"), inputs)


def test_shifted_labels(device):
    def shifted(f):
        return lambda x, weight, bias, target: f(x[:, :-1], weight, bias, target[:, 1:])

    assert_matches(*map(shifted, both_losses(reduction="none")), loss_inputs(device, t=(3, 20)))


@each_reduction
@pytest.mark.parametrize("t", [empty_case(0), 300])
def test_nothing_to_learn(device, dtype, reduction, t, workspace):
    workspace(1 << 17)
    inputs = loss_inputs(device, dtype, t=t, ignored=1)
    fused, eager = both_losses(reduction=reduction)
    expected = eager(*inputs.values())
    loss, *grads = step(fused, inputs, torch.ones_like(expected))
    torch.testing.assert_close(loss, expected, equal_nan=True)
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("ignored", [0, 0.5, 0.99])
@pytest.mark.parametrize("size", [1 << 20, 1 << 18, 1 << 15], ids=["few", "some", "many"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("d", [64, 45])
def test_error_does_not_grow_with_the_chunks(device, dtype, workspace, size, ignored, d):
    workspace(size)
    check_loss(device, dtype, t=1500, d=d, ignored=ignored, draws=2)


@pytest.mark.fp32
def test_chunks_in_fp32(device, workspace):
    workspace(1 << 20)
    check_loss(device, torch.float32, t=1500)


@pytest.mark.parametrize("autocast", [None, torch.float16], ids=str)
def test_fp16_gradients_do_not_underflow_before_the_loss_scale(device, autocast):
    def scaled(f):
        return lambda *args: f(*args) * 65536

    inputs = loss_inputs(device, torch.float32 if autocast else torch.float16, t=4000, v=3000)
    inputs["x"] = (inputs["x"].detach() / 256).requires_grad_()
    assert_matches(*map(scaled, both_losses()), inputs, autocast=autocast)


@pytest.mark.parametrize("logit_scale", [10.0, 40.0, 1000.0])
@pytest.mark.parametrize("right", [False, True], ids=["wrong labels", "right labels"])
def test_logits_far_from_the_labels(device, logit_scale, right):
    draws = [(confident_loss_inputs if right else loss_inputs)(device, v=1100) for _ in range(2)]
    assert_matches(*both_losses(reduction="none", logit_scale=logit_scale), *draws)


@pytest.mark.parametrize("upstream", [1e-22, 1e-30, 1e22])
@pytest.mark.parametrize("below", [0, 38, 70])
def test_an_extreme_upstream_gradient_for_an_unlikely_label(device, upstream, below):
    def scaled(f):
        return lambda *args: f(*args) * upstream

    inputs = loss_inputs(device, v=700)
    inputs["target"].clamp_(max=0)
    inputs["bias"].detach()[0] -= below
    assert_matches(*map(scaled, both_losses(reduction="none")), inputs)


@pytest.mark.parametrize("logit_scale", [1e-3, 1e-6])
def test_a_small_logit_scale_does_not_underflow_in_fp16(device, logit_scale):
    def scaled(f):
        return lambda *args: f(*args) / logit_scale

    draws = (loss_inputs(device, torch.float16, v=3000) for _ in range(8))
    assert_matches(*map(scaled, both_losses(logit_scale=logit_scale)), *draws)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("options", OPTIONS[::2], ids=str)
@pytest.mark.parametrize("trained", [("x", "weight", "bias"), ("weight",)], ids=["all", "weight"])
def test_fewer_tokens_than_columns(device, dtype, reduction, options, trained, monkeypatch):
    """The backward computes the weight's gradient then."""
    monkeypatch.setattr(cross_entropy, "SMALL_GRADIENT_BYTES", 0)
    check_loss(device, dtype, {"reduction": reduction, **options}, t=70, d=200, trained=trained)


def saved_bytes(function, draws, autocast):
    """What the graphs of these calls hold, beside their inputs."""
    given = {value.untyped_storage() for inputs in draws for value in inputs.values()}
    with torch.autocast(draws[0]["x"].device.type, autocast, enabled=autocast is not None):
        losses = [function(*inputs.values()) for inputs in draws]
    storages, nodes = set(), [loss.grad_fn for loss in losses]
    for node in nodes:
        names = [name for name in dir(node) if name.startswith("_saved") or name == "saved_tensors"]
        values = tree_leaves([getattr(node, name) for name in names])
        storages |= {value.untyped_storage() for value in values if torch.is_tensor(value)}
        nodes += [child for child, _ in node.next_functions if child]
    return sum(storage.nbytes() for storage in storages - given)


@each_reduction
@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=str)
def test_many_losses_of_few_tokens_keep_no_more_than_eager(device, reduction, autocast):
    first = loss_inputs(device, torch.float32 if autocast else torch.bfloat16, t=16, d=256, v=2000)
    draws = [first | {"x": (first["x"].detach() + i).requires_grad_()} for i in range(16)]
    fused, eager = (saved_bytes(f, draws, autocast) for f in both_losses(reduction=reduction))
    assert fused <= eager + first["weight"].nbytes  # which eager's backward needs too


@pytest.mark.usefixtures("_gpu_tiers")
def test_the_number_of_chunks_does_not_grow_with_a_huge_vocabulary():
    """Each chunk makes a pass over the weight and its gradient."""

    def chunks(v):
        inputs = loss_inputs("cuda", t=8192, d=64, v=v, bias=None)
        return sum("gather" in name for name in kernel_names(lambda: step(fused, inputs)))

    fused = both_losses()[0]
    assert 1 < chunks(1_280_000) <= 2 * chunks(128_000)


def test_a_bias_of_minus_infinity_masks_a_word(device, dtype):
    inputs = loss_inputs(device, dtype, v=700)
    inputs["bias"].detach()[100:] = -torch.inf
    inputs["target"].clamp_(max=99)
    assert_matches(*both_losses(reduction="none"), inputs)


def test_a_nan_stays_in_its_token(device):
    inputs = loss_inputs(device, t=9, ignored=0, trained=("x",))
    inputs["x"].detach()[4, 7] = torch.nan
    losses, dx = step(both_losses(reduction="none")[0], inputs)
    assert losses.isnan().tolist() == dx.isnan().any(1).tolist() == [i == 4 for i in range(9)]


def test_a_plain_backward(device, dtype):
    """With an upstream gradient of 1, nothing is scaled."""
    inputs = loss_inputs(device, dtype)
    exact = {n: v if n == "target" else v.double() for n, v in inputs.items()}
    (fused, eager), one = both_losses(), torch.ones((), device=device)
    runs = step(fused, inputs, one), step(eager, inputs, one), step(eager, exact, one)
    for name, *values in list(zip(("loss", "dx", "dweight", "dbias"), *runs, strict=True))[1:]:
        assert_accurate(name, *values)


@pytest.mark.parametrize("label", [341, -1])
def test_a_bad_label_on_the_cpu(label):
    inputs = loss_inputs("cpu", v=341)
    inputs["target"][3] = label
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        xops.linear_cross_entropy(**inputs)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("label", [8, -1])
def test_a_bad_label_on_the_gpu(label):
    code = (
        "import torch, xops; x = torch.ones(8, 8).cuda().bfloat16(); "
        f"print(xops.linear_cross_entropy(x, x, torch.full((8,), {label}).cuda()))"
    )
    result = run_python("-c", code, status=1)
    assert "label_is_in_the_vocabulary" in result.stdout + result.stderr
    assert "device-side assert triggered" in result.stderr


@pytest.mark.hopper
@pytest.mark.parametrize(("trained", "products"), [((), 1), (("x",), 2), (("x", "weight"), 3)])
def test_the_number_of_products(trained, products):
    inputs = loss_inputs("cuda", trained=trained, bias=None)
    fused = both_losses()[0]
    names = kernel_names(lambda: step(fused, inputs) if trained else fused(*inputs.values()))
    gemms = [name for name in names if "gemm_kernel" in name]
    assert len(gemms) == products
    assert "SoftmaxEpilogue" in gemms[0]


def test_same_bits_every_run(device, workspace):
    workspace(1 << 22)
    inputs = loss_inputs(device, t=1500, v=3000)
    assert_same_bits(*(step(both_losses()[0], inputs) for _ in range(2)))


@each_reduction
@pytest.mark.no_kernel
def test_gradcheck(device, reduction):
    inputs = loss_inputs(device, torch.float64, t=6, d=3, v=5)
    fused = both_losses(reduction=reduction, **OPTIONS[-1])[0]
    torch.autograd.gradcheck(fused, tuple(inputs.values()))


@given(
    sizes=st.fixed_dictionaries(
        {"t": st.integers(8, 400), "d": st.integers(8, 200), "v": st.integers(8, 1500)}
    ),
    layouts=st.fixed_dictionaries(dict.fromkeys(("x", "weight", "bias"), st.sampled_from(LAYOUTS))),
    options=st.sampled_from(OPTIONS),
)
def test_random_shapes_and_strides(device, sizes, layouts, options):
    draws = draws_for(sizes["t"] // 4, sizes["v"])
    check_loss(device, options={"reduction": "none", **options}, draws=draws, **sizes, **layouts)
