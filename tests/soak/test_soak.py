"""The soak passes right functions, and forgives nothing."""

import dataclasses
import itertools

import pytest
import torch

from tests.soak.cases import KINDS, draw_case, judge
from tests.support import run_python


def case_of(kind, dtype="float32", most_draws=48):
    cases = (draw_case(seed, "cpu") for seed in itertools.count())
    return next(
        case
        for case in cases
        if f", {kind} " in case.label
        and f".{dtype} None" in case.label
        and case.draws <= most_draws
    )


def with_noise(case, calls):
    """2% on the first result of these calls."""
    counter = itertools.count()

    def fused(*inputs):
        results = case.fused(*inputs)
        first, *rest = [results] if torch.is_tensor(results) else results
        noise = 0.02 * (next(counter) in calls) * torch.ones_like(first)
        return first * (1 + noise), *rest

    return dataclasses.replace(case, fused=fused)


@pytest.mark.parametrize(
    "wanted", [*zip(sorted(set(KINDS))), ("mlp", "bfloat16", 1), ("lora", "float16")], ids=str
)
def test_one_noisy_draw_fails_its_case(wanted):
    case = case_of(*wanted)
    assert judge(with_noise(case, calls=())) is None
    assert "gave something else, so the result varies" in judge(with_noise(case, calls=[0]))


def test_a_second_run_has_the_same_inputs():
    case = case_of("mlp")
    assert judge(with_noise(case, calls=range(0, 9 * case.draws, case.draws))).endswith(
        "gave the same."
    )


@pytest.mark.slow
def test_the_program():
    assert "40 cases, 0 mismatches" in run_python("-m", "tests.soak", "--cases", "40").stdout
