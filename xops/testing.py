"""xops' accuracy rule, and a way to test the slower tiers."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

Function = Callable[..., Tensor | Sequence[Tensor]]


def _norm(values: Tensor, order: float = 2) -> float:
    return float(torch.linalg.vector_norm(values, order))


def assert_accurate(name: str, actual: Tensor, eager: Tensor, exact: Tensor) -> None:
    """Against float64, the error is at most twice eager PyTorch's plus one rounding step.

    That holds in the L2 norm and in the largest element; the shape and dtype are eager's. An
    element may be infinite or NaN only where eager's is. However large eager's error is, the result
    must also be within a quarter of its size from the exact value or from eager's.
    """
    if (actual.shape, actual.dtype) != (eager.shape, eager.dtype):
        raise AssertionError(
            f"{name} is {actual.dtype} {list(actual.shape)}, "
            f"but eager's is {eager.dtype} {list(eager.shape)}"
        )
    if actual.numel() == 0:
        return
    excused = ~(eager.isfinite() | actual.isfinite())
    if excused.all() and exact.to(eager.dtype).isfinite().any():
        raise AssertionError(f"{name} has no finite element to judge, and neither has eager's")
    error = (actual.double() - exact).masked_fill_(excused, 0)
    eager_error = (eager.double() - exact).nan_to_num_(0, 0, 0)
    size = exact.nan_to_num(0, 0, 0).masked_fill_(excused, 0).abs_()
    info = torch.finfo(actual.dtype)
    step = info.eps * size.clamp(min=info.smallest_normal)

    def fail(reason: str) -> AssertionError:
        worst = torch.unravel_index(error.abs().nan_to_num(torch.inf).argmax(), actual.shape)
        return AssertionError(
            f"{name}: {reason}. At {[int(i) for i in worst]} it is {actual[worst].item()}, "
            f"eager's is {eager[worst].item()} and the exact value is {exact[worst].item()}."
        )

    for norm, order in (("L2", 2), ("largest", torch.inf)):
        found, theirs, slack = (_norm(values, order) for values in (error, eager_error, step))
        if not found <= 2 * theirs + slack:
            raise fail(f"the {norm} error is {found:.3g}, above 2 x {theirs:.3g} + {slack:.3g}")

    # Where terms cancel, the exact value is lost in any rounding, and zero is as right as eager.
    found, theirs, slack, whole = map(_norm, (error, eager_error, step, size))
    if whole > theirs / 8 and found > whole / 4 + slack:
        from_eager = _norm(error - eager_error)
        if from_eager > whole / 4 + slack:
            raise fail(
                f"its distance is {found:.3g} from the exact value and {from_eager:.3g} from "
                f"eager's, both above a quarter of the exact value's size, {whole:.3g}"
            )


def _copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """New leaves with the same strides and offsets, which share memory as the originals do."""
    copies = copy.deepcopy({name: value.detach() for name, value in tensors.items()})
    return {name: copies[name].requires_grad_(v.requires_grad) for name, v in tensors.items()}


def _assert_unchanged(tensors: dict[str, Tensor], before: dict[str, Tensor]) -> None:
    same = [torch.isclose(v, before[n], 0, 0, equal_nan=True).all() for n, v in tensors.items()]
    # One copy to the host for all of them.
    for name, is_same in zip(tensors, torch.stack(same).tolist(), strict=True):
        if not is_same:
            raise AssertionError(f"the function has overwritten {name}")


def evaluate(
    function: Function,
    eager: Function,
    inputs: dict[str, Tensor | None],
    *,
    autocast: torch.dtype | None = None,
) -> dict[str, tuple[Tensor, ...]]:
    """The actual, eager and exact value of every output, and of each wanted input's gradient.

    Both functions take the inputs in order. `eager` runs first and on copies, and also in float64,
    for the exact values. `function` must leave its inputs and upstream gradients as they were.
    """
    given = {name: value for name, value in inputs.items() if value is not None}
    trained = [name for name, value in given.items() if value.requires_grad]
    device = next(iter(given.values())).device.type
    upstream: list[Tensor] = []

    def run(f: Function, values: dict[str, Tensor]) -> list[Tensor]:
        with torch.autocast(device, autocast, enabled=autocast is not None):
            result = f(*map(values.get, inputs))
        outputs = [result] if isinstance(result, Tensor) else list(result)
        if not upstream:
            upstream.extend(map(torch.randn_like, outputs))
        drawn = {f"the gradient of output {i}": dy for i, dy in enumerate(upstream)}
        sent = _copies(drawn)
        pairs = [pair for pair in zip(outputs, sent.values(), strict=True) if pair[0].requires_grad]
        grads = trained and torch.autograd.grad(
            [y for y, _ in pairs], [values[name] for name in trained], [dy for _, dy in pairs]
        )
        if values is given:
            _assert_unchanged(given | sent, before | drawn)
        return [tensor.detach() for tensor in (*outputs, *grads)]

    expected, before = run(eager, _copies(given)), _copies(given)
    wide = {
        n: v.to(torch.float64 if v.is_floating_point() else v.dtype, copy=True)
        for n, v in before.items()
    }
    exact, actual = run(eager, wide), run(function, given)
    names = [f"output {i}" for i in range(len(upstream))] + [f"d{name}" for name in trained]
    return dict(zip(names, zip(actual, expected, exact, strict=True), strict=True))


def assert_all_accurate(evaluations: Sequence[dict[str, tuple[Tensor, ...]]]) -> None:
    """Applies `assert_accurate` to what `evaluate` returned for one or more draws of the inputs.

    Eager's error in a handful of elements can be near zero by chance, so a narrow result needs
    several draws. They are judged together.
    """
    for name in evaluations[0]:
        columns = zip(*(evaluation[name] for evaluation in evaluations), strict=True)
        assert_accurate(name, *(torch.stack(c) if len(c) > 1 else c[0] for c in columns))


def assert_matches(
    function: Function,
    eager: Function,
    *draws: dict[str, Tensor | None],
    autocast: torch.dtype | None = None,
) -> None:
    """Every output and gradient meets the accuracy rule, over these draws of the inputs."""
    assert_all_accurate([evaluate(function, eager, inputs, autocast=autocast) for inputs in draws])


@contextlib.contextmanager
def limit_tier(fastest: str) -> Iterator[None]:
    """Keeps every thread's GPU calls at or below "hopper", "portable" or "reference"."""
    from xops import _C

    before = _C.limit_tier(_C.Tier.__members__[fastest])
    try:
        yield
    finally:
        _C.limit_tier(before)
