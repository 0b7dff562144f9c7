"""Random inputs for each op, in any layout."""

import torch

NAMES = ("x", "w1", "w2", "w3", "b1", "b2", "b3")
QKV_NAMES = ("x", "wq", "wk", "wv", "bq", "bk", "bv")
BIASES = NAMES[4:]
LAYOUTS = ("contiguous", "transposed", "offset", "padded", "stepped")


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


def layer_inputs(device, dtype, shapes, trained, layouts):
    """Weights are scaled so that every activation has a variance of about 1."""
    return {
        name: tensor(
            shape,
            device,
            dtype,
            layouts.get(name, "contiguous"),
            max(1, shape[1]) ** -0.5 if name[0] == "w" else 1.0,
            name in trained,
        )
        for name, shape in shapes.items()
    }


def mlp_inputs(
    device, dtype=torch.bfloat16, t=72, d=64, h=136, o=None, biases=BIASES, trained=NAMES, **layouts
):
    """`t` is a count or a tuple of leading dimensions; `layouts` go by the inputs' names."""
    o = d if o is None else o
    leading = t if isinstance(t, tuple) else (t,)
    sizes = zip(NAMES, [(*leading, d), (h, d), (h, d), (o, h), (h,), (h,), (o,)], strict=True)
    shapes = {name: shape for name, shape in sizes if name not in BIASES or name in biases}
    return dict.fromkeys(NAMES) | layer_inputs(device, dtype, shapes, trained, layouts)


def qkv_inputs(
    device, dtype=torch.bfloat16, t=72, d=64, widths=(136, 48, 48), trained=QKV_NAMES, **layouts
):
    leading = t if isinstance(t, tuple) else (t,)
    shapes = [(*leading, d), *((n, d) for n in widths), *zip(widths)]
    return layer_inputs(device, dtype, dict(zip(QKV_NAMES, shapes, strict=True)), trained, layouts)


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


def confident_loss_inputs(device, t=150, v=1100):
    """Each label is its token's likeliest word."""
    inputs = loss_inputs(device, t=t, v=v)
    logits = torch.addmm(inputs["bias"], inputs["x"], inputs["weight"].T)
    return inputs | {"target": logits.argmax(1)}


def pack(inputs, join=torch.cat):
    def both(first, second):
        a, b = inputs[first], inputs[second]
        return None if a is None else join([a, b]).detach().requires_grad_(a.requires_grad)

    x, w3, b3 = (inputs[name] for name in ("x", "w3", "b3"))
    return {"x": x, "w12": both("w1", "w2"), "w3": w3, "b12": both("b1", "b2"), "b3": b3}
