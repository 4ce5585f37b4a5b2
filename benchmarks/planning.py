"""Time lowering and planning as a graph grows, on a deep chain and on a wide graph."""

import argparse
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks import results
from torchfuse.frontend.lower import lower
from torchfuse.fusion.planner import plan
from torchfuse.options import Options
from torchfuse.targets import parse_target


def deep(x: Tensor, ops: int) -> list[Tensor]:
    for _ in range(ops // 5):
        x = (x - x.mean(1, keepdim=True)).tanh() * 2 + x
    return [x]


def wide(x: Tensor, ops: int) -> list[Tensor]:
    return [((x + k).sin() * x).sum(k % 2) for k in range(ops // 4)]


def seconds_to_plan(program: Callable[[Tensor, int], list[Tensor]], ops: int) -> tuple[float, int]:
    module = make_fx(lambda x: program(x, ops), tracing_mode="fake")(torch.ones(64, 96))
    start = time.perf_counter()
    targets = {torch.device("cpu"): parse_target("cpu")}
    fused = plan(lower(module, targets), Options(), targets)
    return time.perf_counter() - start, len(fused.partitions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, nargs="+", default=[1000, 3000, 10000])
    counts = parser.parse_args().ops
    headings = ["graph", "ops", "kernels", "seconds", "time per op, against the first size"]
    table = results.Table(f"Planning: {results.machine('cpu')}", headings)
    for program in (deep, wide):
        runs = [(ops, *seconds_to_plan(program, ops)) for ops in counts]
        for ops, seconds, kernels in runs:
            growth = seconds / ops / (runs[0][1] / runs[0][0])
            table.row([program.__name__, str(ops), str(kernels), f"{seconds:.2f}", f"{growth:.2f}"])


if __name__ == "__main__":
    main()
