"""The one timer: contenders take turns in short, shuffled rounds.

A GPU that throttles on power runs 5 to 8% faster or slower with what ran just before, so timing
one contender after the other would favour whichever went first.
"""

import contextlib
import gc
import random
import time
from collections.abc import Callable, Iterator

import torch

Job = Callable[[int], Callable[[], object]]
"""Takes a count, prepares for that many steps without being timed, and returns what runs one."""

ROUND_SECONDS = 0.02
MOST_STEPS = 200


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def seconds_per_step(job: Job, steps: int) -> float:
    """Wall time, so the slower of the host and the GPU sets it."""
    run = job(steps)
    synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        run()
    synchronize()
    return (time.perf_counter() - start) / steps


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def race(jobs: dict[str, Job], rounds: int) -> dict[str, list[float]]:
    """Each job's seconds per step, for each round."""
    steps = {}
    for name, job in jobs.items():
        seconds_per_step(job, 2)  # compiles, tunes and fills the allocator's cache
        steps[name] = max(2, min(MOST_STEPS, round(ROUND_SECONDS / seconds_per_step(job, 2))))
    times: dict[str, list[float]] = {name: [] for name in jobs}
    shuffle = random.Random(0)
    with _no_collection():
        for _ in range(rounds):
            for name in shuffle.sample(list(jobs), len(jobs)):
                times[name].append(seconds_per_step(jobs[name], steps[name]))
    return times


def graphed(job: Job, steps: int) -> Job:
    """The job as replays of a CUDA graph that holds `steps` steps."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        seconds_per_step(job, steps)
        run = job(steps)
        graph.capture_begin()
        for _ in range(steps):
            run()
        graph.capture_end()
    return lambda _: graph.replay


def peak_mebibytes(job: Job) -> float:
    """The most GPU memory that one step holds beyond what was there before it."""
    run = job(1)
    time.sleep(0.01)  # autograd's thread lets go of the last step's gradients only once it runs
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    run()
    return float(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before) / 2**20
