"""Trains one small Llama in fp32, in bf16, and in bf16 with xops.patch, and compares the losses.

All three see the same batches of a text file's bytes, from the same random weights. With
--rank, they train adapters instead, on a model that has had a quarter as many steps before.
"""

import argparse
import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from tqdm import tqdm

import xops
from benchmarks import lora
from benchmarks.runner import DEVICE, sizes


def train(model: Any, batches: Tensor, autocast: bool, name: str) -> Tensor:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    losses = []
    for ids in tqdm(batches, desc=name):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def draw(curves: dict[str, Tensor], gaps: dict[str, Tensor], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    panels = zip(figure.subplots(1, 2), (curves, gaps), ("loss", "difference"), strict=True)
    for axes, lines, label in panels:
        for name, values in lines.items():
            axes.plot(values, label=name, linewidth=1)
        axes.set(xlabel="step", ylabel=label)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.convergence", description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--shape", type=sizes, default=(16, 512), metavar="BATCHxLENGTH")
    parser.add_argument("--chart", type=Path, metavar="FILE")
    lora.add_flags(parser, None)
    args = parser.parse_args()
    batch, length = args.shape
    data = torch.tensor(list(args.text.read_bytes()))
    if len(data) < length:
        parser.error(f"{args.text} is shorter than one sequence of {length} bytes")

    torch.manual_seed(0)
    windows = data.unfold(0, length, 1)
    batches, earlier = windows[torch.randint(len(windows), (2, args.steps, batch))].to(DEVICE)
    widths = {"vocab_size": 256, "hidden_size": 384, "intermediate_size": 1024}
    counts = {"num_hidden_layers": 4, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model("llama", **widths, **counts)
    start = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE)
    if args.rank:
        train(start, earlier[: args.steps // 4 + 1], False, "pretraining")
        start = lora.with_adapters(start, args.rank, args.dropout)
    models = {name: copy.deepcopy(start) for name in ("fp32", "bf16", "patched bf16")}
    xops.patch(models["patched bf16"])

    curves = {name: train(model, batches, name != "fp32", name) for name, model in models.items()}
    pairs = (("bf16", "fp32"), ("patched bf16", "bf16"), ("patched bf16", "fp32"))
    gaps = {f"{name} - {other}": curves[name] - curves[other] for name, other in pairs}
    print(f"the loss goes from {curves['fp32'][0]:.3f} to {curves['fp32'][-1]:.3f}")
    for name, gap in gaps.items():
        print(f"{name}: root mean square {gap.square().mean().sqrt():.2e}")
    if args.chart:
        draw(curves, gaps, args.chart)


if __name__ == "__main__":
    main()
