"""The planner and the schedule that the kernel walks, without a GPU."""

import itertools
from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import constrained

_C = pytest.importorskip("xops._C", reason="needs the compiled extension")
pytestmark = pytest.mark.extension

sizes = st.tuples(st.integers(1, 3000), st.integers(1, 3000), st.integers(1, 20000))


@settings(max_examples=150)
@given(
    kind=st.sampled_from(list(_C.Kind.__members__.values())),
    problems=st.lists(sizes, min_size=1, max_size=4),
    sm_count=st.sampled_from([2, 15, 78, 114, 132]),
    multicast=st.sampled_from([None, *_C.Multicast.__members__.values()]),
)
def test_every_tile_is_computed_exactly_once(kind, problems, sm_count, multicast):
    problems = problems if kind == _C.Kind.linear else problems[:1]
    with constrained(kind, multicast=multicast):
        plan = _C.plan(kind, [_C.Shape(*size) for size in problems], sm_count)
    assert 0 < plan.blocks <= sm_count
    work = [plan.tiles_of(block) for block in range(plan.blocks)]
    ranges = defaultdict(list)
    for problem, m, n, begin, end in itertools.chain(*work):
        ranges[problem, m, n].append((begin, end))

    tile = _C.tiles(kind)[plan.tile]
    columns = tile.n // 2 if kind.name.endswith("gate_up") else tile.n
    for p, (m, n, k) in enumerate(problems):
        for key in itertools.product([p], range(-(-m // tile.m)), range(-(-n // columns))):
            begins, ends = zip(*sorted(ranges[key]), strict=True)
            assert (*begins, -(-k // 64)) == (0, *ends)
            assert len(set(begins)) == len(begins) == plan.grids[p].splits

    if plan.grids[0].multicast == _C.Multicast.none:
        return
    # A pair shares its stages, so its blocks must walk the same K and the same common operand.
    for first, second in zip(work[::2], work[1::2], strict=True):
        for (p, m, n, *depth), other in zip(first, second, strict=True):
            neighbour = (m, n + 1) if plan.grids[p].multicast == _C.Multicast.a else (m + 1, n)
            assert other == (p, *neighbour, *depth)


def test_a_deep_narrow_product_is_split_over_the_gpu():
    plan = _C.plan(_C.Kind.linear, [_C.Shape(128, 128, 1 << 18)], 132)
    assert plan.blocks > 132 / 2


def test_nearly_equal_numbers_of_tokens_share_a_plan():
    plans = [_C.plan(_C.Kind.linear, [_C.Shape(t, 2048, 2048)], 132) for t in (8961, 9000, 9024)]
    assert len({plan.microseconds for plan in plans}) == 1


def test_a_large_product_is_not_split():
    plan = _C.plan(_C.Kind.linear, [_C.Shape(8192, 8192, 8192)], 132)
    assert (plan.blocks, plan.grids[0].splits) == (132, 1)


@pytest.mark.parametrize(
    ("size", "message"), [((0, 8, 8), "empty"), (((1 << 28) + 1, 8, 8), r"limit of 2\^28")]
)
def test_limits(size, message):
    with pytest.raises(RuntimeError, match=message):
        _C.plan(_C.Kind.linear, [_C.Shape(*size)], 132)


@pytest.mark.parametrize("kind", [_C.Kind.grouped_gate_up, _C.Kind.grouped_linear])
def test_a_cluster_shares_an_experts_weight_that_l2_cannot_hold(kind):
    plan = _C.plan(kind, [_C.Shape(8192, 14336, 4096, groups=8)], 132)
    assert plan.grids[0].multicast == _C.Multicast.b


def test_small_experts_are_walked_row_after_row():
    """So each row of x is read from memory once, and few experts' weights are in use at a time."""
    kind = _C.Kind.grouped_gate_up
    with constrained(kind, multicast=_C.Multicast.none):
        plan = _C.plan(kind, [_C.Shape(65536, 768, 2048, groups=128)], 132)
    rows = [plan.tiles_of(block)[0][1] for block in range(plan.blocks)]
    assert rows == sorted(rows)
