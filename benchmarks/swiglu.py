"""Times SwiGLU in xops beside its peers and beside its bare matrix products."""

import argparse
import dataclasses

from benchmarks import contenders, runner
from benchmarks.cases import PASSES, PRECISIONS, SUITES, Case, random_cases


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.swiglu", description=__doc__)
    add = parser.add_argument
    add("--suite", nargs="+", choices=SUITES, default=[], help="default: vit llm")
    add("--shape", nargs="+", type=runner.shape, default=[], metavar="TxDxH")
    add("--random", type=int, default=0, metavar="COUNT", help="draw this many shapes")
    add("--seed", type=int, default=0, help="of the drawn shapes")
    add("--passes", nargs="+", choices=PASSES, help="in place of each case's own")
    add("--precision", choices=PRECISIONS, help="in place of each case's own")
    add("--bias", action=argparse.BooleanOptionalAction, help="in place of each case's own")
    add("--cold", action=argparse.BooleanOptionalAction, help="keep the weights out of L2")
    return runner.parse_arguments(parser, contenders.DEFAULT, contenders.OTHERS)


def choose_cases(args: argparse.Namespace) -> list[Case]:
    suites = args.suite or ([] if args.shape or args.random else ["vit", "llm"])
    cases = [case for suite in suites for case in SUITES[suite]]
    cases += [Case(size, PASSES) for size in args.shape] + random_cases(args.random, args.seed)
    fields = ("precision", "bias", "graph", "cold")
    changes = {name: getattr(args, name) for name in fields if getattr(args, name) is not None}
    if args.passes:
        changes["passes"] = tuple(args.passes)
    return list(dict.fromkeys(dataclasses.replace(case, **changes) for case in cases))


def workload(case: Case) -> runner.Workload:
    problem = contenders.Problem(case, runner.DEVICE)
    graph_steps = problem.weight_sets if case.graph else 0
    return runner.Workload(str(case), case.passes, problem.jobs, graph_steps)


def main() -> None:
    args = parse_arguments()
    runner.run([workload(case) for case in choose_cases(args)], args, "SwiGLU, T x D x H")


if __name__ == "__main__":
    main()
