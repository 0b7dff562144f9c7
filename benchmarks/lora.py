"""Times a SwiGLU MLP with an adapter on each projection, beside PEFT and the frozen products.

The base is in bf16, and the adapters are in fp32 under bf16 autocast.
"""

import argparse
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import peft
import torch
from torch import Tensor
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP

import xops
from benchmarks import runner
from benchmarks.cases import Shape
from benchmarks.timing import Job

DEFAULT = ((4096, 4096, 14336), (4096, 2048, 8192), (4096, 576, 1536))
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def add_flags(parser: argparse.ArgumentParser, rank: int | None) -> None:
    parser.add_argument("--rank", type=int, default=rank, help="of an adapter on each projection")
    parser.add_argument("--dropout", type=float, default=0.0, help="of the adapters")


def with_adapters(model: Any, rank: int, dropout: float) -> Any:
    """On every linear layer but the head."""
    kinds = (*PROJECTIONS, "q_proj", "k_proj", "v_proj", "o_proj")
    config = peft.LoraConfig(
        r=rank, target_modules=list(kinds), lora_alpha=2 * rank, lora_dropout=dropout
    )
    return peft.get_peft_model(model, config).get_base_model()


def as_function(mlp: Any, dropout: float, recompute: bool) -> Callable[[Tensor], Tensor]:
    layers = [getattr(mlp, name) for name in PROJECTIONS]
    weights = [layer.weight for layer in layers]
    adapters = [
        xops.LoRA(n.lora_A.default.weight, n.lora_B.default.weight, n.scaling["default"], dropout)
        for n in layers
    ]
    return lambda x: xops.lora_swiglu(x, weights, adapters, recompute=recompute)


def contender(name: str, mlp: Any, dropout: float) -> Any:
    if name in ("xops", "xops-compile", "xops-recompute"):
        mlp = as_function(mlp, dropout, name == "xops-recompute")
    if name == "xops-patched":
        xops.patch(mlp)
    if name == "liger":
        from liger_kernel.transformers import LigerSwiGLUMLP

        mlp.forward = MethodType(LigerSwiGLUMLP.forward, mlp)
    if name == "axolotl":
        from axolotl.kernels.lora import apply_lora_mlp_swiglu

        # In place, its backward would overwrite the x of the next step.
        mlp.forward = functools.partial(apply_lora_mlp_swiglu, mlp, inplace=False)
    return torch.compile(mlp, fullgraph=True, dynamic=False) if name.endswith("compile") else mlp


def products(x: Tensor, mlp: Any) -> dict[str, Job]:
    """The frozen weights' products through cuBLAS, with gate and up as one."""
    inner, down = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]), mlp.down_proj.weight

    @torch.no_grad()
    def run(backward: bool) -> None:
        both = x @ inner.T
        y = both[:, : down.shape[1]] @ down.T
        if backward:
            torch.mm(y, down)
            torch.mm(both, inner)

    return {"inference": lambda _: lambda: run(False), "both": lambda _: lambda: run(True)}


def jobs(size: Shape, rank: int, dropout: float, name: str) -> dict[str, Job]:
    t, d, h = size
    torch.manual_seed(0)
    options: Any = {"hidden_size": d, "intermediate_size": h, "num_attention_heads": 1}
    with torch.device(runner.DEVICE):
        x = torch.randn(1, t, d, dtype=torch.bfloat16, requires_grad=True)
        mlp = LlamaMLP(LlamaConfig(**options, head_dim=2)).bfloat16()
    if name == "gemms":
        return products(x[0], mlp)
    mlp = with_adapters(mlp, rank, dropout)
    factors = [parameter for parameter in mlp.parameters() if parameter.requires_grad]
    for factor in factors:
        torch.nn.init.normal_(factor, std=0.02)  # a B of zeros would draw less power
    function = torch.autocast(runner.DEVICE, torch.bfloat16)(contender(name, mlp, dropout).__call__)
    return runner.whole_passes(lambda x, *_: function(x), [x, *factors])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.lora", description=__doc__)
    parser.add_argument("--shape", nargs="+", type=runner.shape, metavar="TxDxH")
    parser.add_argument("--passes", nargs="+", choices=("inference", "both"), default=["both"])
    add_flags(parser, 16)
    default = ("xops", "xops-patched", "eager", "compile", "liger", "axolotl", "gemms")
    args = runner.parse_arguments(parser, default, ["xops-compile", "xops-recompute"])
    label = f"r{args.rank} p{args.dropout:g}{' graph' if args.graph else ''}"
    workloads = [
        runner.Workload(
            f"{'x'.join(map(str, size))} {label}",
            tuple(args.passes),
            functools.partial(jobs, size, args.rank, args.dropout),
            graph_steps=1 if args.graph else 0,
        )
        for size in args.shape or DEFAULT
    ]
    runner.run(workloads, args, "SwiGLU with LoRA, T x D x H")


if __name__ == "__main__":
    main()
