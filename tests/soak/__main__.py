"""Random shapes, strides and dtypes. On a GPU, every allocation has guard bands.

    python -m tests.soak --cases 2000

PyTorch takes another allocator only before its first allocation, so this is a program of its own.
"""

import argparse
import os

import torch

from tests.soak.arena import Arena
from tests.soak.cases import draw_case, judge


def main():
    parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first case")
    args = parser.parse_args()
    arena = Arena(12 << 30) if torch.cuda.is_available() else None
    failures, live_counts = 0, []
    for seed in range(args.first, args.first + args.cases):
        if failure := judge(draw_case(seed, "cuda" if arena else "cpu")):
            print(failure, flush=True)
            failures += 1
        if (seed + 1) % 100 == 0:
            print(f"reached case {seed}", flush=True)
        if arena:
            arena.check_guards()
            # cuBLAS keeps workspaces from its first use on each thread, whenever that comes.
            torch._C._cuda_clearCublasWorkspaces()
            arena.rewind()
            live_counts.append(len(arena.live))
    leaked = live_counts[-1] - live_counts[len(live_counts) // 2] if arena else 0
    if arena and leaked:
        print("bytes still allocated:", [end - start for start, end in arena.spans])
    memory = f", {leaked} leaks, guard bands intact" if arena else " on the CPU"
    print(f"{args.cases} cases, {failures} mismatches{memory}", flush=True)
    # Leaves at once: at a normal exit, PyTorch frees memory after the arena's callbacks are gone.
    os._exit(int(failures > 0 or leaked > 0))


if __name__ == "__main__":
    main()
