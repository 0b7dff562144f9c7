"""Inputs, and the plain PyTorch that defines what is right."""

import collections
import contextlib
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import xops
from xops.testing import assert_matches

ROOT = Path(__file__).parent.parent
NAMES = ("x", "w1", "w2", "w3", "b1", "b2", "b3")
QKV_NAMES = ("x", "wq", "wk", "wv", "bq", "bk", "bv")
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


def eager_qkv(x, *parameters):
    return [F.linear(x, w, b) for w, b in zip(parameters[:3], parameters[3:], strict=True)]


def widen(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def fused_norm(x, weight, residual=None, eps=1e-6, offset=0.0):
    return xops.rms_norm(x, weight, eps, offset=offset, residual=residual)


def eager_norm(x, weight, residual=None, eps=1e-6, offset=0.0):
    total = x if residual is None else x + residual
    wide = widen(total)
    y = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    y = (y if weight is None else y * (offset + widen(weight))).to(total.dtype)
    return y if residual is None else (y, total)


def eager_rope(q, k, cos, sin, interleaved=False):
    rotary = cos.shape[-1]
    columns = torch.arange(rotary, device=q.device)
    partners = columns ^ 1 if interleaved else (columns + rotary // 2) % max(1, rotary)

    def rotate(x):
        turned = torch.where(columns < partners, -x[..., partners], x[..., partners])
        rotated = x[..., :rotary] * cos[:, None] + turned * sin[:, None]
        return torch.cat([widen(rotated), widen(x[..., rotary:])], dim=-1).to(x.dtype)

    return rotate(q), rotate(k)


def both_losses(logit_scale=1.0, softcap=None, **options):
    """The fused and the eager loss, as functions of x, weight, bias and target."""

    def fused(x, weight, bias, target):
        return xops.linear_cross_entropy(
            x, weight, target, bias=bias, logit_scale=logit_scale, softcap=softcap, **options
        )

    def eager(x, weight, bias, target):
        logits = widen(F.linear(x.reshape(-1, x.shape[-1]), weight, bias)) * logit_scale
        logits = softcap * torch.tanh(logits / softcap) if softcap else logits
        loss = F.cross_entropy(logits, target.flatten(), **options)
        return loss.view(target.shape) if loss.dim() else loss

    return fused, eager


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


def qkv_inputs(
    device, dtype=torch.bfloat16, t=72, d=64, widths=(136, 48, 48), trained=QKV_NAMES, **layouts
):
    leading = t if isinstance(t, tuple) else (t,)
    shapes = [(*leading, d), *((n, d) for n in widths), *zip(widths)]
    return {
        name: tensor(
            shape,
            device,
            dtype,
            layouts.get(name, "contiguous"),
            d**-0.5 if name[0] == "w" else 1.0,
            name in trained,
        )
        for name, shape in zip(QKV_NAMES, shapes, strict=True)
    }


def norm_inputs(device, dtype, shape, trained=("x", "weight", "residual"), **layouts):
    """There is a residual if it is given a layout."""
    layouts = {"x": "contiguous", "weight": "contiguous", **layouts}
    shapes = {"x": shape, "weight": shape[-1:], "residual": shape}
    return {
        name: tensor(size, device, dtype, layouts[name], grad=name in trained)
        for name, size in shapes.items()
        if layouts.get(name)
    }


def rope_inputs(
    device, dtype=torch.bfloat16, length=19, heads=(5, 2), width=32, rotary=None, samples=2,
    trained=("q", "k"), **layouts,
):  # fmt: skip
    """Every element of cos and sin is drawn on its own, so that a wrong index shows."""
    table = (samples, length, width if rotary is None else rotary)
    q, k = ((2, count, length, width) for count in heads)
    return {
        name: tensor(shape, device, dtype, layouts.get(name, "contiguous"), grad=name in trained)
        for name, shape in {"q": q, "k": k, "cos": table, "sin": table}.items()
    }


def loss_inputs(
    device, dtype=torch.bfloat16, t=150, d=64, v=341, ignored=0.3,
    trained=("x", "weight", "bias"), **layouts,
):  # fmt: skip
    """A layout of None leaves the bias out."""
    leading = t if isinstance(t, tuple) else (t,)
    layouts = dict.fromkeys(("x", "weight", "bias"), "contiguous") | layouts
    sizes = {"x": ((*leading, d), 1.0), "weight": ((v, d), 2 * d**-0.5), "bias": ((v,), 1.0)}
    inputs = {
        name: layouts[name] and tensor(shape, device, dtype, layouts[name], scale, name in trained)
        for name, (shape, scale) in sizes.items()
    }
    labels = torch.randint(v, leading, device=device)
    return inputs | {"target": labels.where(torch.rand(leading, device=device) >= ignored, -100)}


def check_loss(device, dtype=torch.bfloat16, options=(), autocast=None, draws=8, **sizes):
    """A reduced loss is one element, so it takes several draws."""
    inputs = [loss_inputs(device, dtype, **sizes) for _ in range(draws)]
    assert_matches(*both_losses(**dict(options)), *inputs, autocast=autocast)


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


def ops_run(run, counts=None):
    """How often each op ran; with `counts`, only those whose one result that accepts."""
    counter = collections.Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if counts is None or (isinstance(result, torch.Tensor) and counts(result)):
                counter[str(op.overloadpacket)] += 1
            return result

    with Counting():
        run()
    return counter


@contextlib.contextmanager
def constrained(kind, **constraints):
    xops._C.constrain(kind, **constraints)
    try:
        yield
    finally:
        xops._C.constrain(kind)


def run_python(*args, status=0):
    """In the checkout, with its xops."""
    paths = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    result = subprocess.run(
        [sys.executable, *args],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def torchrun(processes, *args):
    options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", str(processes)]
    return run_python("-m", "torch.distributed.run", *options, *args)
