"""`python -m xops`: checks the installation with a real forward and backward, and times it."""

import argparse
import importlib.metadata
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import xops
from xops._ops import extension
from xops.testing import assert_matches

GPU_SHAPES = ((512, 768, 2048), (4728, 1536, 4096))
CPU_SHAPES = ((64, 128, 352), (256, 256, 688))


def eager_swiglu(x: Tensor, w1: Tensor, w2: Tensor, w3: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, w1)) * F.linear(x, w2), w3)


def make_inputs(t: int, d: int, h: int, device: str, dtype: torch.dtype) -> dict[str, Tensor]:
    shapes = {"x": (t, d), "w1": (h, d), "w2": (h, d), "w3": (d, h)}
    return {
        name: torch.randn(shape, device=device)
        .mul(1 if name == "x" else shape[1] ** -0.5)
        .to(dtype)
        .requires_grad_()
        for name, shape in shapes.items()
    }


def step_time(mlp: Callable[..., Tensor], inputs: list[Tensor], steps: int = 10) -> float:
    """Microseconds for one forward and backward."""
    dy = torch.randn_like(inputs[0])
    synchronize = torch.get_device_module(dy.device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        torch.autograd.grad(mlp(*inputs), inputs, dy)
    synchronize()
    return (time.perf_counter() - start) / steps * 1e6


def describe_build() -> str:
    if extension.PROBLEM:
        return extension.PROBLEM
    from xops import _C

    return ", ".join(f"{name} {version}" for name, version in _C.build_info().items())


def describe_version() -> str:
    try:
        return importlib.metadata.version("xops")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def main() -> None:
    argparse.ArgumentParser("python -m xops", description=__doc__).parse_args()
    torch.manual_seed(0)
    gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if gpu else ("cpu", torch.float32)
    shapes = GPU_SHAPES if gpu else CPU_SHAPES
    inputs = make_inputs(*shapes[0], device, dtype)
    print(f"xops    {describe_version()} on torch {torch.__version__}")
    print(f"device  {torch.cuda.get_device_name() if gpu else 'CPU (no CUDA GPU was found)'}")
    print(f"build   {describe_build()}")
    print(f"tier    {xops.explain(*inputs.values())}")
    # Eager's backward warns if it is the first to use the GPU on autograd's thread.
    step_time(xops.swiglu, list(inputs.values()), steps=1)
    assert_matches(xops.swiglu, eager_swiglu, dict(inputs))
    print("check   SwiGLU's output and gradients agree with float64")

    print(f"\n{'T x D x H':<16}{'eager us':>10}{'xops us':>10}{'speed-up':>10}")
    for shape in shapes:
        tensors = list(make_inputs(*shape, device, dtype).values())
        rounds = [[step_time(f, tensors) for f in (eager_swiglu, xops.swiglu)] for _ in range(7)]
        eager, fused = map(statistics.median, zip(*rounds, strict=True))
        print(f"{'x'.join(map(str, shape)):<16}{eager:>10.0f}{fused:>10.0f}{eager / fused:>10.2f}")


if __name__ == "__main__":
    main()
