"""Inputs, and the plain PyTorch that defines what is right."""

import contextlib
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

import xops
from xops.testing import assert_matches

ROOT = Path(__file__).parent.parent
NAMES = ("x", "w1", "w2", "w3", "b1", "b2", "b3")
BIASES = NAMES[4:]
LAYOUTS = ("contiguous", "transposed", "offset", "padded", "stepped")


def eager_swiglu(x, w1, w2, w3, b1=None, b2=None, b3=None, act=F.silu):
    return F.linear(act(F.linear(x, w1, b1)) * F.linear(x, w2, b2), w3, b3)


def eager_packed(x, w12, w3, b12=None, b3=None):
    b1, b2 = (None, None) if b12 is None else b12.reshape(2, -1)
    return eager_swiglu(x, *w12.reshape(2, -1, x.shape[-1]), w3, b1, b2, b3)


def eager_silu_mul(gate, up=None, act=F.silu):
    if up is None:
        gate, up = gate.chunk(2, -1)
    return act(gate) * up


def eager_operand_sum(a, b):
    product = a @ b
    return product, a.to(product.dtype).sum(1, dtype=product.dtype)


def tensor(shape, device, dtype=torch.bfloat16, layout="contiguous", scale=1.0, grad=True):
    """A random leaf. Whatever lies between its elements is NaN, so a stray read shows."""
    values = (torch.randn(shape, device=device) * scale).to(dtype)
    if layout == "transposed" and values.dim() > 1:
        values = values.transpose(-1, -2).contiguous().transpose(-1, -2)
    elif layout == "expanded":
        values = values[:1].expand(shape)
    elif layout in ("offset", "padded", "stepped"):
        n = shape[-1]
        width, columns = {
            "offset": (n + 3, slice(1, n + 1)),
            "padded": (n + 16 - n % 8, slice(n)),
            "stepped": (2 * n, slice(None, None, 2)),
        }[layout]
        values = values.new_full((*shape[:-1], width), torch.nan)[..., columns].copy_(values)
    return values.requires_grad_(grad)


def mlp_inputs(
    device, dtype=torch.bfloat16, t=72, d=64, h=136, o=None, biases=BIASES, trained=NAMES, **layouts
):
    """`t` is a count or a tuple of leading dimensions; `layouts` go by the inputs' names."""
    o = d if o is None else o
    leading = t if isinstance(t, tuple) else (t,)
    shapes = dict(
        zip(NAMES, [(*leading, d), (h, d), (h, d), (o, h), (h,), (h,), (o,)], strict=True)
    )
    return {
        name: tensor(
            shape,
            device,
            dtype,
            layouts.get(name, "contiguous"),
            max(1, shape[1]) ** -0.5 if name[0] == "w" else 1.0,
            name in trained,
        )
        if name[0] != "b" or name in biases
        else None
        for name, shape in shapes.items()
    }


def pack(inputs, join=torch.cat):
    def both(first, second):
        a, b = inputs[first], inputs[second]
        return None if a is None else join([a, b]).detach().requires_grad_(a.requires_grad)

    x, w3, b3 = (inputs[name] for name in ("x", "w3", "b3"))
    return {"x": x, "w12": both("w1", "w2"), "w3": w3, "b12": both("b1", "b2"), "b3": b3}


def draws_for(*widths):
    """How many draws give the accuracy rule enough elements, when these are the sizes."""
    return -(-48 // max(1, min(widths)))


def check_mlp(device, dtype=torch.bfloat16, function=xops.swiglu, autocast=None, **options):
    inputs = mlp_inputs(device, dtype, **options)
    more = draws_for(inputs["x"].shape[-1], *inputs["w3"].shape) - 1
    draws = [inputs, *(mlp_inputs(device, dtype, **options) for _ in range(more))]
    assert_matches(function, eager_swiglu, *draws, autocast=autocast)


def step(function, inputs, dy=None):
    """The output and the gradients."""
    y = function(*inputs.values())
    trained = [value for value in inputs.values() if value is not None and value.requires_grad]
    dy = y.detach().cos() if dy is None else dy
    return [y.detach(), *torch.autograd.grad(y, trained, dy)]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def kernel_names(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type.name == "CUDA"]


@contextlib.contextmanager
def constrained(kind, **constraints):
    xops._C.constrain(kind, **constraints)
    try:
        yield
    finally:
        xops._C.constrain(kind)


def run_python(*args):
    result = subprocess.run([sys.executable, *args], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result
