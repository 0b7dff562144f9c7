"""xops' accuracy rule, and a way to test the slower tiers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

Function = Callable[..., Tensor | Sequence[Tensor]]


def assert_accurate(name: str, actual: Tensor, eager: Tensor, exact: Tensor) -> None:
    """Against float64, the error is at most twice eager PyTorch's plus one rounding step.

    That holds in the L2 norm and in the largest element; the shape and dtype are eager's.
    """
    if (actual.shape, actual.dtype) != (eager.shape, eager.dtype):
        raise AssertionError(
            f"{name} is {actual.dtype} {list(actual.shape)}, "
            f"but eager's is {eager.dtype} {list(eager.shape)}"
        )
    if actual.numel() == 0:
        return
    error, eager_error = ((value.double() - exact).flatten() for value in (actual, eager))
    info = torch.finfo(actual.dtype)
    step = info.eps * exact.abs().flatten().clamp(min=info.smallest_normal)
    for norm, order in (("L2", 2), ("largest", torch.inf)):
        found, theirs, slack = (
            torch.linalg.vector_norm(values, order).item() for values in (error, eager_error, step)
        )
        if not found <= 2 * theirs + slack:
            worst = torch.unravel_index(error.abs().nan_to_num(torch.inf).argmax(), actual.shape)
            raise AssertionError(
                f"{name}: the {norm} error is {found:.3g}, above 2 x {theirs:.3g} + {slack:.3g}. "
                f"At {[int(i) for i in worst]} it is {actual[worst].item()}, eager's is "
                f"{eager[worst].item()} and the exact value is {exact[worst].item()}."
            )


def evaluate(
    function: Function,
    eager: Function,
    inputs: dict[str, Tensor | None],
    *,
    autocast: torch.dtype | None = None,
) -> dict[str, tuple[Tensor, ...]]:
    """The actual, eager and exact value of every output, and of each wanted input's gradient.

    Both functions take the inputs in order. `eager` also runs in float64, for the exact values.
    """
    given = {name: value for name, value in inputs.items() if value is not None}
    trained = [name for name, value in given.items() if value.requires_grad]
    device = next(iter(given.values())).device.type
    upstream: list[Tensor] = []

    def run(f: Function, exactly: bool = False) -> list[Tensor]:
        values = {
            name: value.double() if exactly and value.is_floating_point() else value
            for name, value in given.items()
        }
        with torch.autocast(device, autocast, enabled=autocast is not None):
            result = f(*map(values.get, inputs))
        outputs = [result] if isinstance(result, Tensor) else list(result)
        if not upstream:
            upstream.extend(map(torch.randn_like, outputs))
        loose = [i for i, output in enumerate(outputs) if output.requires_grad]
        grads = trained and torch.autograd.grad(
            [outputs[i] for i in loose],
            [values[name] for name in trained],
            [upstream[i] for i in loose],
        )
        return [tensor.detach() for tensor in (*outputs, *grads)]

    expected = run(eager)
    names = [f"output {i}" for i in range(len(upstream))] + [f"d{name}" for name in trained]
    rows = zip(run(function), expected, run(eager, exactly=True), strict=True)
    return dict(zip(names, rows, strict=True))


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
