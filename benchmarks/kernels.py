"""Time fused kernels: torchfuse, Inductor, eager, and a copy of the bytes that each must move."""

import argparse
import importlib.util
import itertools
import sys
import traceback
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch

import torchfuse  # noqa: F401  (registers the backend in a checkout that is not installed)
from benchmarks import measure, results
from benchmarks.workloads import SIZES, WORKLOADS, Tensors

COMPILERS = {
    "torchfuse": partial(torch.compile, backend="torchfuse", dynamic=False),
    "inductor": partial(torch.compile, backend="inductor", dynamic=False),
    "eager": lambda function: function,
    "dynamic": partial(torch.compile, backend="torchfuse", dynamic=True),
}
TIMED_SIDES = ("torchfuse", "inductor", "eager", "copy")
# A column's heading, and the two sides whose times it divides.
RATIOS = {
    "x Inductor": ("inductor", "torchfuse"),
    "x eager": ("eager", "torchfuse"),
    "of copy": ("copy", "torchfuse"),
    "dynamic/static": ("dynamic", "torchfuse"),
}


@dataclass
class Result:
    workload: str
    dtype: str
    size: str
    least_bytes: int
    kernels: int
    fallbacks: list[str]
    seconds: dict[str, float]
    noisy: bool
    peak_bytes: dict[str, int]

    def ratios(self) -> list[float]:
        pairs = [pair for pair in RATIOS.values() if pair[0] in self.seconds]
        return [self.seconds[above] / self.seconds[below] for above, below in pairs]


def run_workload(name: str, dtype: str, size: str, arguments: argparse.Namespace) -> Result:
    torch.compiler.reset()
    device = arguments.device
    make = partial(Tensors, size, getattr(torch, dtype), device)
    reference = WORKLOADS[name](make(widen=True))
    expected = reference.run(reference.function)
    tolerance = max(measure.TOLERANCES[dtype], reference.least_tolerance)

    calls: dict[str, measure.Call] = {}
    kernels, fallbacks = {}, set()
    for side, compiler in COMPILERS.items():
        if side == "dynamic" and not arguments.dynamic:
            continue
        workload = WORKLOADS[name](make())  # one each, because some update their inputs
        calls[side] = call = partial(workload.run, compiler(workload.function))
        outputs = call()
        if side != "eager":
            measure.check_close(side, outputs, expected, tolerance)
        if side in ("torchfuse", "dynamic"):
            kernels[side], left_to_aten = measure.kernels_and_fallbacks(call)
            fallbacks.update(left_to_aten)

    peaks = {side: measure.peak_bytes(call, device) for side, call in calls.items()}
    # Half of the bytes are read and half written.
    source = torch.ones(workload.least_bytes // 8, dtype=torch.float32, device=device)
    calls["copy"] = partial(torch.empty_like(source).copy_, source)
    clock = measure.gpu_clock if device == "cuda" else measure.wall_clock
    seconds, noisy = measure.median_times(calls, arguments.seconds, clock)
    return Result(
        name,
        dtype,
        size,
        workload.least_bytes,
        kernels["torchfuse"],
        sorted(fallbacks),
        seconds,
        noisy,
        peaks,
    )


def headings(dynamic: bool) -> list[str]:
    return [
        "workload",
        *(heading for heading, pair in RATIOS.items() if dynamic or "dynamic" not in pair),
        *(f"{side} µs" for side in TIMED_SIDES),
        "GB/s: " + " / ".join(TIMED_SIDES),
        "peak MB: " + " / ".join(TIMED_SIDES[:-1]),
        "kernels",
    ]


def cells(result: Result) -> list[str]:
    return [
        results.label(result.workload, result.noisy),
        *(f"{ratio:.2f}" for ratio in result.ratios()),
        *(f"{result.seconds[side] * 1e6:.0f}" for side in TIMED_SIDES),
        " / ".join(
            f"{result.least_bytes / result.seconds[side] / 1e9:.0f}" for side in TIMED_SIDES
        ),
        " / ".join(f"{result.peak_bytes[side] / 1e6:.1f}" for side in TIMED_SIDES[:-1]),
        str(result.kernels),
    ]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", nargs="+", choices=measure.TOLERANCES, default=["float32"])
    parser.add_argument("--size", nargs="+", choices=SIZES, help="default: medium; huge on a GPU")
    parser.add_argument("-k", nargs="+", default=[""], metavar="TEXT", help="names that hold TEXT")
    parser.add_argument("--dynamic", action="store_true", help="time dynamic=True as well")
    parser.add_argument("--seconds", type=float, default=1.0, help="of timing per workload")
    parser.add_argument("--output", type=Path, metavar="STEM", help="write STEM.json and STEM.png")
    arguments = parser.parse_args()
    arguments.size = arguments.size or ["huge" if arguments.device == "cuda" else "medium"]
    arguments.names = [name for name in WORKLOADS if any(text in name for text in arguments.k)]
    if not arguments.names:
        parser.error(f"-k matches none of {', '.join(WORKLOADS)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    measure.keep_freed_memory()
    finished: list[Result] = []
    problems = []
    for size, dtype in itertools.product(arguments.size, arguments.dtype):
        title = f"{dtype}, {size}: {results.machine(arguments.device)}"
        table = results.Table(title, headings(arguments.dynamic))
        ratios = []
        for name in arguments.names:
            try:
                result = run_workload(name, dtype, size, arguments)
            except Exception as error:  # one fault should not cost the other figures
                traceback.print_exc(limit=-3)
                problems.append(f"{name} ({dtype}, {size}) was not timed: {error}")
                continue
            if result.fallbacks:
                problems.append(f"{name} ({dtype}, {size}) left to ATen: {result.fallbacks}")
            table.row(cells(result))
            ratios.append(result.ratios())
            finished.append(result)
            results.save(arguments.output, arguments.device, map(asdict, finished))
        means = (f"{geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
        table.row([f"geomean of {len(ratios)}", *means])

    if arguments.output and finished and importlib.util.find_spec("matplotlib"):
        from benchmarks import chart

        chart.draw(Path(f"{arguments.output}.json"))
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
