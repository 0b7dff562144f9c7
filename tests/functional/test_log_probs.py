import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import xops
from tests.calls import joined
from tests.inputs import LAYOUTS, confident_loss_inputs, loss_inputs
from tests.references import both_log_probs, both_losses
from tests.support import assert_same_bits, constrained, draws_for, empty_case, step
from xops.functional import cross_entropy
from xops.functional.log_probs import Guess, guessed_log_probs
from xops.testing import assert_matches

NUMBERS = ("log_probs", "logsumexp", "entropy", "mean_logit")
OPTIONS = [
    {},
    {"temperature": 0.6},
    {"logit_scale": -3.0},
    {"softcap": 2.0},
    {"logit_scale": 2.0, "softcap": 3.0, "temperature": 1.7},
]


def check(
    device, dtype=torch.bfloat16, fields=NUMBERS, options=(), autocast=None, draws=2, **sizes
):
    inputs = [loss_inputs(device, dtype, **sizes) for _ in range(draws)]
    assert_matches(*both_log_probs(fields, **dict(options)), *inputs, autocast=autocast)


def exactly(function, inputs):
    return function(*(v if v is None or k == "target" else v.double() for k, v in inputs.items()))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("trained", [(), ("x", "weight", "bias")], ids=["evaluation", "training"])
def test_options(device, dtype, options, trained):
    check(device, dtype, options=options, trained=trained)


@pytest.mark.parametrize("field", NUMBERS[:3])
def test_the_gradient_of_one_field(device, dtype, field):
    check(device, dtype, [field])


def test_upstream_gradients_that_cancel_in_every_word_but_the_label(device):
    def label_logit(f):
        return lambda *args: sum(f(*args))

    pair = both_log_probs(["log_probs", "logsumexp"])
    assert_matches(*map(label_logit, pair), loss_inputs(device))


@pytest.mark.parametrize(
    ("t", "d", "v"), [(1, 64, 352), (300, 77, 341), (50, 64, 1), (40, 32, 2), ((3, 70), 96, 60003)]
)
def test_shapes(device, dtype, t, d, v):
    check(device, dtype, t=t, d=d, v=v, ignored=0 if t == 1 else 0.3, draws=48 if t == 1 else 2)


@pytest.mark.hopper
@pytest.mark.parametrize("tile", [0, 1])
def test_each_tile(tile):
    with constrained(xops._C.Kind.softmax, tile=tile):
        check("cuda", t=300, v=1003)


@pytest.mark.parametrize("trained", [("x",), ("weight",), ("bias",)], ids=str)
def test_only_some_gradients(device, trained):
    check(device, trained=trained)


@pytest.mark.parametrize("active", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(device, active):
    check(device, torch.float32, autocast=active, bias=None)


def whole_numbers(device, dtype, v):
    """Their logits are exact in every dtype, and many are equal."""
    inputs = loss_inputs(device, dtype, t=200, d=8, v=v, trained=())
    return {k: t if k == "target" else t.round().clamp(-1, 1) for k, t in inputs.items()}


@pytest.mark.parametrize("v", [1, 5, 341, 70001])
@pytest.mark.parametrize("label", ["any", "first top", "last top"])
def test_the_top_token_is_the_first_of_the_largest(device, dtype, v, label):
    inputs = whole_numbers(device, dtype, v)
    logits = torch.addmm(inputs["bias"], inputs["x"], inputs["weight"].T)
    tops = {"first top": logits.argmax(1), "last top": v - 1 - logits.flip(1).argmax(1)}
    inputs["target"] = tops.get(label, inputs["target"])
    assert_same_bits(*(f(*inputs.values()) for f in both_log_probs(["top_token"])))


def test_the_fields(device):
    inputs = loss_inputs(device, t=(3, 9))
    result = xops.linear_log_probs(**inputs, entropy=True)
    assert result._fields == ("log_probs", "logsumexp", "entropy", "top_token", "mean_logit")
    assert [field.requires_grad for field in result] == [True] * 3 + [False] * 2
    assert not any(field[inputs["target"] == -100].any() for field in result)
    assert xops.linear_log_probs(**inputs).entropy is None


@pytest.mark.parametrize("lead", [20, 45, 70])
def test_a_probability_of_nearly_one_keeps_its_digits(device, dtype, lead):
    """Eager's log-probability and the label's gradient are 0 here."""
    inputs = whole_numbers(device, dtype, 341)
    inputs["target"].fill_(7)
    inputs["bias"][7] = lead
    logits = exactly(lambda x, weight, bias, _: torch.addmm(bias, x, weight.T), inputs)
    distances = logits[:, 7:8] - logits
    odds = (-distances).exp().index_fill(1, inputs["target"][:1], 0)
    loss = odds.sum(1).log1p()
    inputs["bias"].requires_grad_(dtype != torch.float16)  # whose range is too small for it
    result = xops.linear_log_probs(**inputs, entropy=True)
    entropy = loss + (odds * distances).sum(1) / (1 + odds.sum(1))
    actual = [result.log_probs.double(), result.entropy.double()]
    torch.testing.assert_close(actual, [-loss, entropy], rtol=1e-4, atol=0)
    if dtype != torch.float16:
        (dbias,) = torch.autograd.grad(result.log_probs.sum(), inputs["bias"])
        torch.testing.assert_close(dbias[7].double(), -(-loss).expm1().sum(), rtol=2**-6, atol=0)


@pytest.mark.parametrize("logit_scale", [10.0, 40.0, 1000.0])
@pytest.mark.parametrize("right", [False, True], ids=["wrong labels", "right labels"])
def test_logits_far_from_the_labels(device, logit_scale, right):
    draws = [(confident_loss_inputs if right else loss_inputs)(device, v=1100) for _ in range(2)]
    assert_matches(*both_log_probs(logit_scale=logit_scale), *draws)


def test_a_bias_of_minus_infinity_masks_a_word(device, dtype):
    inputs = loss_inputs(device, dtype, v=700)
    inputs["bias"].detach()[100:] = -torch.inf
    inputs["target"].clamp_(max=99)
    assert_matches(*both_log_probs(), inputs)


def test_a_nan_stays_in_its_token(device):
    inputs = loss_inputs(device, t=9, ignored=0, trained=("x",))
    inputs["x"].detach()[4, 7] = torch.nan
    for result in step(joined(both_log_probs(NUMBERS)[0]), inputs):
        assert result.isnan().all(1).tolist() == result.isnan().any(1).tolist()
        assert result.isnan().all(1).tolist() == [i == 4 for i in range(9)]
    assert 0 <= xops.linear_log_probs(**inputs).top_token[4] < len(inputs["weight"])


@pytest.mark.parametrize("t", [empty_case(0), 300])
def test_nothing_to_learn(device, dtype, t):
    inputs = loss_inputs(device, dtype, t=t, ignored=1)
    assert not any(result.any() for result in step(joined(both_log_probs(NUMBERS)[0]), inputs))


@pytest.mark.parametrize("size", [1 << 20, 1 << 15], ids=["few", "many"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_error_does_not_grow_with_the_chunks(device, dtype, monkeypatch, size):
    monkeypatch.setattr(cross_entropy, "WORKSPACE_BYTES", size)
    check(device, dtype, t=1500)


@pytest.mark.parametrize("field", ["log_probs", "entropy"])
def test_the_rounding_of_many_chunks_has_no_bias(device, monkeypatch, field):
    monkeypatch.setattr(cross_entropy, "WORKSPACE_BYTES", 1 << 15)
    inputs = loss_inputs(device, t=4000, ignored=0, trained=("weight",))
    fused, eager = both_log_probs([field])
    actual, exact = (
        torch.autograd.grad(result[0].sum(), inputs["weight"])[0].double()
        for result in (fused(*inputs.values()), exactly(eager, inputs))
    )
    assert abs((actual * exact).sum() / exact.square().sum() - 1) < 2**-11


@pytest.mark.usefixtures("_gpu_tiers")
def test_memory_stays_in_the_bound_of_the_loss():
    inputs = loss_inputs("cuda", t=16384, d=256, v=150_000, bias=None, trained=("x",))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(joined(both_log_probs()[0]), inputs)
    assert torch.cuda.max_memory_allocated() - before < (1 << 30) + inputs["x"].nbytes


def guessing(guess, then):
    return lambda *args: then(guessed_log_probs(guess, *args, -100, 1.0, 0.0))


@pytest.mark.parametrize(("t", "d"), [(150, 64), (70, 200)], ids=["many tokens", "few tokens"])
def test_a_sum_with_metrics_takes_three_products(device, dtype, t, d, monkeypatch):
    monkeypatch.setattr(cross_entropy, "SMALL_GRADIENT_BYTES", 0)
    summed = guessing(guess := Guess(), lambda result: -result.log_probs.sum())
    draws = [loss_inputs(device, dtype, t=t, d=d) for _ in range(8)]
    assert_matches(summed, both_losses(reduction="sum")[1], *draws)
    with FlopCounterMode(display=False) as counter:
        step(summed, draws[0])
    assert guess.holds
    assert counter.get_total_flops() == 3 * 2 * t * draws[0]["weight"].numel()


def test_with_a_frozen_head_any_weights_take_two_products(device, dtype):
    each = guessing(guess := Guess(), lambda result: result.log_probs)
    inputs, eager = loss_inputs(device, dtype, trained=("x",)), both_log_probs()[1]
    assert_matches(each, lambda *args: eager(*args)[0], inputs)
    with FlopCounterMode(display=False) as counter:
        step(each, inputs)
    assert guess.holds
    assert counter.get_total_flops() == 2 * 2 * inputs["x"].numel() * len(inputs["weight"])


@pytest.mark.parametrize(
    "then",
    [lambda fields: fields[0], lambda fields: fields[0].sum() + fields[2]],
    ids=["a gradient for each token", "an entropy bonus"],
)
def test_a_wrong_guess_changes_no_result(device, then):
    guess, eager = Guess(), both_log_probs()[1]
    assert_matches(guessing(guess, then), lambda *args: then(eager(*args)), loss_inputs(device))
    assert not guess.holds


@pytest.mark.no_kernel
def test_gradcheck(device):
    inputs = loss_inputs(device, torch.float64, t=6, d=3, v=5)
    torch.autograd.gradcheck(joined(both_log_probs(**OPTIONS[-1])[0]), tuple(inputs.values()))


@pytest.mark.parametrize("temperature", [0, -1.0, float("inf"), float("nan")])
def test_a_bad_temperature(temperature):
    with pytest.raises(ValueError, match="temperature is"):
        xops.linear_log_probs(**loss_inputs("cpu"), temperature=temperature)


@given(
    sizes=st.fixed_dictionaries(
        {"t": st.integers(8, 400), "d": st.integers(8, 200), "v": st.integers(8, 1500)}
    ),
    layouts=st.fixed_dictionaries(dict.fromkeys(("x", "weight", "bias"), st.sampled_from(LAYOUTS))),
    options=st.sampled_from(OPTIONS),
)
def test_random_shapes_and_strides(device, sizes, layouts, options):
    check(device, options=options, draws=draws_for(sizes["t"] // 4, sizes["v"]), **sizes, **layouts)
