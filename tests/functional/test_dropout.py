"""The adapters' dropout, seen through adapters that pass their input on."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import xops
from tests.lora import Adapted
from tests.support import assert_same_bits, step

TOKENS, WIDTH = 1000, 200


def show_masks(x, dropout):
    """[3, T, D]: what each of three projections keeps of x."""
    identity = torch.eye(WIDTH, dtype=x.dtype, device=x.device)
    adapter = xops.LoRA(identity, identity, 1 - dropout, dropout)
    return torch.stack(xops.lora_qkv(x, [0 * identity] * 3, [adapter] * 3))


def ones(device):
    return torch.ones(TOKENS, WIDTH, dtype=torch.bfloat16, device=device, requires_grad=True)


def assert_rate(events, probability):
    """Within five standard deviations."""
    deviation = (probability * (1 - probability) / events.numel()) ** 0.5
    assert abs(events.double().mean().item() - probability) <= 5 * deviation


@pytest.mark.parametrize("dropout", [0.001, 0.05, 0.5, 0.9])
def test_every_element_is_dropped_independently(device, dropout):
    first, second = (show_masks(ones(device), dropout) == 0 for _ in range(2))
    assert_rate(first, dropout)
    assert_rate(first & second, dropout**2)
    assert_rate(first[0] & first[1], dropout**2)
    assert_rate(first[1] & first[2], dropout**2)
    for dim in (1, 2):
        for distance in (1, 2, 8, 16, 64):
            near, far = first.narrow(dim, 0, distance), first.narrow(dim, distance, distance)
            assert_rate(near & far, dropout**2)


def test_the_backward_drops_what_the_forward_dropped(device):
    x = ones(device)
    kept = show_masks(x, 0.5)
    weights = torch.tensor([1, 2, 4], device=device).view(3, 1, 1)
    (kept * weights).sum().backward()
    assert_same_bits(x.grad, (kept * weights).sum(0))


def test_everything_dropped(device):
    x, identity = ones(device), torch.eye(WIDTH, device=device)
    y = xops.lora_linear(x, identity.bfloat16(), xops.LoRA(identity, identity, dropout=1.0))
    assert_same_bits(y, x)


def test_masks_follow_the_generator(device):
    masks = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        masks.append(show_masks(ones(device), 0.5))
    assert torch.equal(masks[0], masks[1])
    assert not torch.equal(masks[0], masks[2])


def test_no_dropout_draws_nothing():
    before = torch.get_rng_state()
    show_masks(ones("cpu"), 0.0)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("kind", ["qkv", "swiglu"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_masks(device, kind, reentrant):
    case = Adapted(kind, dropouts=(0.3,))
    inputs = case.inputs(device)
    y, *expected = step(case.fused, inputs)
    torch.manual_seed(7)
    checkpoint(case.call, *inputs.values(), use_reentrant=reentrant).backward(y.cos())
    assert_same_bits([v.grad for v in inputs.values() if v.requires_grad], expected)


def assert_fresh_and_consistent(run):
    """`run` returns the masks, and the gradient of their sum."""
    (first, first_grad), (second, second_grad) = run(), run()
    assert_rate((first == 0) & (second == 0), 0.25)
    assert_same_bits([first_grad, second_grad], [first.sum(0), second.sum(0)])


def masks_and_gradient(function, x):
    kept = function(x)
    return kept.detach(), *torch.autograd.grad(kept.sum(), x)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["portable", "hopper"], indirect=True)
def test_each_replay_of_a_graph_draws_new_masks(device):
    function, x = functools.partial(show_masks, dropout=0.5), ones(device)
    masks_and_gradient(function, ones(device))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = masks_and_gradient(function, x)
    assert_fresh_and_consistent(lambda: graph.replay() or [r.clone() for r in results])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_each_compiled_call_draws_new_masks(device, backend):
    torch.compiler.reset()
    function = torch.compile(lambda x: show_masks(x, 0.5), backend=backend, fullgraph=True)
    assert_fresh_and_consistent(lambda: masks_and_gradient(function, ones(device)))
