"""`outputs.logits` beside the fused loss."""

import copy
import pickle

import pytest
import torch

from tests.patching.models import VOCABULARY, assert_same, batch, causal_lm, gradients, patched
from tests.support import assert_same_bits, ops_run


@pytest.fixture
def both():
    model = causal_lm("gemma2")
    return patched(model), model


def test_unread_logits_cost_nothing(both):
    convert = pytest.importorskip("accelerate.utils", reason="needs accelerate").convert_to_fp32

    def step():
        with torch.autocast("cpu"):
            outputs = convert(both[0](**batch()))
        assert (outputs.logits.shape, outputs.logits.dtype) == ((4, 24, VOCABULARY), torch.float32)
        loss = outputs.loss
        del outputs
        loss.backward()

    ran = ops_run(step, lambda result: result.shape[-1:] == (VOCABULARY,))
    assert not ran


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return 2 * x

    @staticmethod
    def backward(_, grad):
        return 2 * grad


def scaled_in_place(logits):
    logits[..., 3] = 0
    return logits.mul_(2)


@pytest.mark.parametrize(
    "use",
    [
        lambda z: z[:, :-1].log_softmax(-1),
        lambda z: torch.cat([z, z.float().clone()]),
        lambda z: scaled_in_place(z.clone()),
        Doubled.apply,
    ],
    ids=["slice", "list", "in place", "custom function"],
)
def test_gradients_flow_through_them(both, use):
    inputs = batch()
    for model in both:
        outputs = model(**inputs)
        (outputs.loss + use(outputs.logits).square().mean()).backward()
    assert_same(*map(gradients, both))


@pytest.mark.parametrize(
    "read",
    [
        lambda z: torch.tensor(z.tolist()),
        lambda z: torch.from_numpy(z.numpy()),
        lambda z: pickle.loads(pickle.dumps(z)),
        copy.deepcopy,
    ],
    ids=["tolist", "numpy", "pickle", "deepcopy"],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_ways_to_read_them(both, read, mode):
    inputs = batch()
    with mode():
        assert_same(*(read(model(**inputs).logits) for model in both))


def test_they_can_be_read_after_the_optimizers_step(both):
    model, inputs = both[0], batch()
    expected = model(**inputs).logits.detach()
    outputs = model(**inputs)
    outputs.loss.backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    assert_same_bits(outputs.logits.detach(), expected)


def test_any_other_change_of_the_weight_is_a_clear_error(both):
    with torch.no_grad():
        outputs = both[0](**batch())
        both[0].lm_head.weight.zero_()
    with pytest.raises(RuntimeError, match="modified since"):
        outputs.logits.argmax(-1)


@pytest.mark.parametrize(
    "options",
    [
        lambda labels: {"return_dict": False},
        lambda labels: {"labels": None, "logits_to_keep": 3},
        lambda labels: {"shift_labels": labels.flip(1)},
        lambda labels: {"labels": labels.clamp(min=5), "ignore_index": 5},
        lambda labels: {"num_items_in_batch": torch.tensor(200)},
    ],
    ids=["tuple", "some logits", "shift_labels", "ignore_index", "num_items_in_batch"],
)
def test_the_forwards_options(both, options):
    inputs = batch()
    inputs |= options(inputs["labels"]) | {"use_cache": False}
    assert_same(*([x.detach() for x in model(**inputs)[:]] for model in both))


def test_a_users_own_loss_function(both):
    inputs = batch()
    for model in both:
        model.loss_function = lambda logits, *_, **__: logits.square().mean()
    assert_same(*(model(**inputs).loss for model in both))
