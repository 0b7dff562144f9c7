"""Times each token's log-probability and entropy, with a gradient for each log-probability."""

import argparse
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import xops
from benchmarks import loss, runner
from benchmarks.cases import Shape
from benchmarks.timing import Job

DEFAULT = ((8192, 2048, 151936), (8192, 896, 151936))


def eager(x: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    every = F.linear(x, weight).float().log_softmax(-1)
    return every.gather(1, target[:, None])[:, 0], -(every.exp() * every).sum(-1).detach()


def fused(x: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, Tensor | None]:
    result = xops.linear_log_probs(x, weight, target, entropy=True)
    return result.log_probs, result.entropy


def trl(x: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    from trl.trainer import utils

    names, outputs = vars(utils), ("log_probs", "entropy")
    settings = 1.0, names["_CHUNKED_LOGPROB_CHUNK_SIZE"], None, 1.0, outputs
    result = names["_ChunkedLogProbFunction"].apply(x, weight, None, target, *settings)
    return result[0], result[1]


def jobs(size: Shape, name: str) -> dict[str, Job]:
    x, weight, target = loss.draw(size, torch.bfloat16)
    functions: dict[str, Callable[..., tuple[Tensor, object]]] = {"xops": fused, "trl": trl}
    function = functions.get(name.removesuffix("-compile"), eager)
    if name.endswith("compile"):
        function = torch.compile(function, fullgraph=True, dynamic=False)
    inputs = x.requires_grad_(), weight.requires_grad_(), target
    return runner.whole_passes(lambda *tensors: function(*tensors)[0], inputs)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.log_probs", description=__doc__)
    parser.add_argument("--shape", nargs="+", type=runner.shape, metavar="TxDxV")
    args = runner.parse_arguments(parser, ("xops", "eager", "compile", "trl"), ["xops-compile"])
    workloads = [
        runner.Workload(
            "x".join(map(str, size)),
            ("inference", "both"),
            functools.partial(jobs, size),
            graph_steps=1 if args.graph else 0,
        )
        for size in args.shape or DEFAULT
    ]
    runner.run(workloads, args, "Log-probabilities, T x D x V")


if __name__ == "__main__":
    main()
