"""Time one call of a tiny function, which is nearly all guards, wrappers and the launch."""

import argparse
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import torchfuse  # noqa: F401  (registers the backend in a checkout that is not installed)
from benchmarks import measure, results


def tiny(x: Tensor, y: Tensor) -> Tensor:
    return (x * y + 1).relu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=float, default=3.0, help="of timing")
    parser.add_argument("--output", type=Path, metavar="STEM", help="write STEM.json")
    arguments = parser.parse_args()

    x, y = torch.randn(2, 64, device=arguments.device)
    calls = {}
    for side in ("torchfuse", "inductor", "eager"):
        calls[side] = partial(tiny if side == "eager" else torch.compile(tiny, backend=side), x, y)
        measure.check_close(side, [calls[side]()], [tiny(x, y)], measure.TOLERANCES["float32"])
    measure.kernels_and_fallbacks(calls["torchfuse"])
    seconds, noisy = measure.median_times(calls, arguments.seconds)

    table = results.Table(f"One call: {results.machine(arguments.device)}", ["side", "µs"])
    for side, time in seconds.items():
        table.row([results.label(side, noisy), f"{time * 1e6:.2f}"])
    results.save(arguments.output, arguments.device, [{"seconds": seconds, "noisy": noisy}])


if __name__ == "__main__":
    main()
