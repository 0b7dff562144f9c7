"""`outputs.logits` beside the fused loss."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

from tests.patching.models import (
    VOCABULARY,
    assert_alike,
    assert_same,
    batch,
    causal_lm,
    gradients,
    patched,
    whole_logits,
)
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

    assert not whole_logits(step)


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
        lambda z: Doubled.apply(z).logsumexp(-1),
        lambda z: z.detach().logsumexp(-1) * z.mean(-1),
        lambda z: z.detach().requires_grad_() * z,
        lambda z: z[z.new_ones(4, 24, dtype=torch.bool).tril()].softmax(-1).max(-1).values,
        lambda z: (z[1] / 3).tanh().tanh().topk(4).values,
        lambda z: z.transpose(1, 2).bfloat16().float(),
        lambda z: z.view(-1, 43).sum(-1),
    ],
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


def z_loss(logits, labels):
    return logits.float().logsumexp(-1).square().mean()


def accuracy(logits, labels):
    return (logits[:, :-1].argmax(dim=-1) == labels[:, 1:]).float().mean()


def log_probabilities(logits, labels):
    return logits[..., :-1, :].log_softmax(-1).gather(-1, labels[:, 1:, None].clamp(min=0)).mean()


def own_cross_entropy(logits, labels):
    shifted = logits[:, :-1].contiguous().view(-1, VOCABULARY) / 0.7
    return F.cross_entropy(shifted, labels[:, 1:].flatten(), label_smoothing=0.1)


@pytest.mark.parametrize("term", [z_loss, accuracy, log_probabilities, own_cross_entropy])
def test_what_needs_no_matrix_of_logits(device, model_dtype, term, monkeypatch):
    monkeypatch.setattr("xops.patching.logits.reductions.CHUNK_ELEMENTS", 20 * VOCABULARY)
    monkeypatch.setattr("xops.functional.cross_entropy.WORKSPACE_BYTES", 1 << 17)
    model = causal_lm("granite", device, model_dtype, attention="eager")
    twin, inputs = patched(model), batch(device)

    def run(m):
        m.zero_grad()
        outputs = m(**inputs)
        (outputs.loss + term(outputs.logits, inputs["labels"])).backward()
        return gradients(m)

    assert not whole_logits(lambda: run(twin))
    assert_alike(run, model, twin)
    logits = twin(**inputs).logits
    value = term(logits, inputs["labels"]).float()
    expected = term(logits + 0, inputs["labels"]).float()
    torch.testing.assert_close(value, expected, rtol=2 * torch.finfo(model_dtype).eps, atol=1e-5)


def test_an_index_may_change_after_it_was_used(both):
    inputs = batch()
    for model in both:
        index = torch.tensor([1, 3])
        chosen = model(**inputs).logits[index]
        if model is both[0]:  # eager would refuse the backward
            index.zero_()
        chosen.square().mean().backward()
    assert_same(*map(gradients, both))


def test_views_share_their_values_and_copies_do_not(both):
    def run(model):
        logits = model(**inputs).logits
        view, copy_, other = logits[:, 1:], logits * 2, logits.detach().view(-1, VOCABULARY)
        view[0].zero_()
        logits.mul_(3)
        return [tensor.detach() + 0 for tensor in (logits, view, copy_, other, view.argmax(-1))]

    inputs = batch()
    assert_same(*map(run, both))


STEPS = {
    "SGD": lambda model: torch.optim.SGD(model.parameters(), lr=1.0).step(),
    "fused AdamW": lambda model: torch.optim.AdamW(model.parameters(), lr=1.0, fused=True).step(),
    "data": lambda model: model.lm_head.weight.data.add_(1),
}
each_step = pytest.mark.parametrize("change", STEPS.values(), ids=STEPS)


@each_step
@pytest.mark.parametrize(
    "loss_of",
    [lambda outputs: outputs.loss, lambda outputs: outputs.logits.float().square().mean()],
    ids=["the model's loss", "a loss of one's own"],
)
@pytest.mark.parametrize("autocast", [False, True])
def test_they_can_be_read_after_the_optimizers_step(both, change, loss_of, autocast):
    model, inputs = both[0], batch()
    with torch.autocast("cpu", enabled=autocast):
        expected, outputs = model(**inputs).logits.detach() + 0, model(**inputs)
    loss_of(outputs).backward()
    change(model)
    assert_same_bits(outputs.logits.argmax(-1), expected.argmax(-1))
    assert_same_bits(outputs.logits.detach() + 0, expected)


@each_step
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_any_other_change_of_the_weight_is_a_clear_error(both, change, mode):
    model = both[0]
    with mode():
        outputs = model(**batch())
    model(**batch()).loss.backward()
    change(model)
    for read in (lambda z: z.argmax(-1), lambda z: z[0] + 0, torch.Tensor.tolist):
        with pytest.raises(RuntimeError, match=r"xops .* modified since"):
            read(outputs.logits)


def test_a_change_of_the_hidden_states_is_a_clear_error(both):
    with torch.no_grad():
        outputs = both[0](**batch(), output_hidden_states=True)
    outputs.hidden_states[-1].data.zero_()
    with pytest.raises(RuntimeError, match=r"xops .* modified since"):
        outputs.logits.sum()


def test_slices_that_an_evaluation_keeps_stay_right_and_share_one_copy(both):
    batches, weight = [batch() for _ in range(3)], both[0].lm_head.weight
    kept, expected = [], [both[1](**inputs).logits.detach()[:, -1] for inputs in batches]

    @torch.no_grad()
    def evaluate():
        kept.extend(both[0](**inputs).logits.detach()[:, -1] for inputs in batches)

    assert ops_run(evaluate, lambda result: result.shape == weight.shape)["aten.clone"] == 1
    weight.data.zero_()
    assert_same([logits + 0 for logits in kept], expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("read", [lambda z: z.argmax(-1), lambda z: z[:, 1:].sum()])
def test_the_first_read_does_not_decide_for_later_ones(both, mode, read):
    inputs = batch()
    for model in both:
        logits = model(**inputs).logits
        with mode():
            read(logits)
        logits.square().mean().backward()
    assert_same(*map(gradients, both))


@pytest.mark.parametrize("read", ["never", "before", "after"])
@pytest.mark.parametrize("how", ["hook", "retain_grad", "autograd.grad", "inputs", "head's hook"])
def test_the_logits_gradient_can_be_watched_and_changed(both, how, read):
    def run(model):
        seen = []

        def watch(logits):
            logits.register_hook(lambda grad: seen.append(grad.clone()) or 3 * grad)

        if how == "head's hook":
            model.lm_head.register_forward_hook(lambda _, __, logits: watch(logits))
        outputs = model(**inputs)
        logits, loss = outputs.logits, outputs.loss
        loss = loss + logits.square().mean() if read == "before" else loss
        {"hook": watch, "retain_grad": lambda z: z.retain_grad()}.get(how, id)(logits)
        loss = loss + logits.square().mean() if read == "after" else loss
        if how == "autograd.grad":
            return torch.autograd.grad(loss, logits)
        loss.backward(inputs=[logits] if how == "inputs" else None)
        return seen, logits.grad if how in ("retain_grad", "inputs") else None, gradients(model)

    inputs = batch()
    assert_same(*map(run, both))


@pytest.mark.parametrize("name", ["log_softmax", "relu"])
def test_a_wrapper_around_a_pytorch_function_runs_once(both, name, monkeypatch):
    inputs, function, options = batch(), getattr(F, name), {"dim": -1} if "max" in name else {}
    outputs = [model(**inputs) for model in both]
    monkeypatch.setattr(F, name, lambda *args, **kwargs: function(*args, **kwargs) / 2)
    assert_same(*(getattr(F, name)(output.logits, **options) + 0 for output in outputs))


def test_they_have_no_memory_to_share(both):
    logits, other = both[0](**batch()).logits.detach(), torch.zeros(3)
    with pytest.raises(RuntimeError, match="xops' lazy logits have no memory"):
        torch.utils.dlpack.to_dlpack(logits)

    def take_over():
        other.data = logits
        return other.sum().item()

    with pytest.raises(RuntimeError, match="xops' lazy logits have no memory"):
        take_over()
    assert_same_bits(torch.from_dlpack(logits), logits + 0)


@pytest.mark.gpu
@pytest.mark.parametrize("trains", [False, True])
def test_each_replay_of_a_cuda_graph_has_its_own(trains):
    model = patched(
        causal_lm("granite", "cuda", torch.bfloat16, attention="eager", use_cache=False)
    )
    static, graph = batch("cuda"), torch.cuda.CUDAGraph()
    mask = torch.zeros(4, 1, 24, 24, device="cuda", dtype=torch.bfloat16)

    def step(inputs):
        with torch.set_grad_enabled(trains):
            outputs = model(**inputs, attention_mask=mask)
        if trains:
            outputs.loss.backward()
        return outputs

    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        step(static)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        outputs = step(static)
    actual, expected = [], []
    for fresh in (batch("cuda") for _ in range(3)):
        torch._foreach_copy_(list(static.values()), list(fresh.values()))
        with torch.no_grad():
            expected.append(model(**fresh, attention_mask=mask).logits + 0)
        graph.replay()
        actual.append(outputs.logits.detach().clone())
    assert_same_bits(actual, expected)
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        outputs.logits.detach().zero_()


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
