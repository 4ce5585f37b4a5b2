"""Time and peak memory of whole models, in inference and in a forward and backward pass."""

import argparse
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

import torchfuse  # noqa: F401  (registers the backend in a checkout that is not installed)
from benchmarks import measure, results, steps, zoo

SIDES = ("torchfuse", "inductor", "eager")


def run_model(name: str, mode: str, arguments: argparse.Namespace) -> dict[str, Any]:
    torch.compiler.reset()
    example = zoo.build(name, arguments.size, arguments.device)
    model = example.model.train(mode == "training")
    expected = steps.STEPS[mode](model, example)
    calls = {}
    for side in SIDES:
        compiled = model if side == "eager" else torch.compile(model, backend=side, dynamic=False)
        calls[side] = partial(steps.STEPS[mode], compiled, example)
        steps.check(side, calls[side](), expected)
    kernels, left_to_aten = measure.kernels_and_fallbacks(calls["torchfuse"])
    seconds, noisy = measure.median_times(calls, arguments.seconds, warm_caches=False)
    return {
        "model": name,
        "mode": mode,
        "kernels": kernels,
        "left_to_aten": left_to_aten,
        "peak_bytes": {side: measure.peak_bytes(calls[side], arguments.device) for side in SIDES},
        "seconds": seconds,
        "noisy": noisy,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_models = ["gpt2", "bert", "llama", "vit", "resnet"]
    parser.add_argument("--models", nargs="+", choices=zoo.MODELS, default=default_models)
    parser.add_argument("--mode", nargs="+", choices=steps.STEPS, default=list(steps.STEPS))
    parser.add_argument("--size", choices=zoo.SIZES, default="bench")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=float, default=3.0, help="of timing per model and mode")
    parser.add_argument("--output", type=Path, metavar="STEM", help="write STEM.json")
    arguments = parser.parse_args()
    measure.keep_freed_memory()

    headings = ["model", "x Inductor", "x eager"]
    headings += [f"{side} {unit}" for unit in ("ms", "peak MB") for side in SIDES]
    records = []
    for mode in arguments.mode:
        table = results.Table(f"{mode}: {results.machine(arguments.device)}", headings)
        ratios = []
        for name in arguments.models:
            records.append(run_model(name, mode, arguments))
            seconds, peaks = records[-1]["seconds"], records[-1]["peak_bytes"]
            ratios.append([seconds[side] / seconds["torchfuse"] for side in SIDES[1:]])
            table.row(
                [
                    results.label(name, records[-1]["noisy"]),
                    *(f"{ratio:.2f}" for ratio in ratios[-1]),
                    *(f"{seconds[side] * 1e3:.1f}" for side in SIDES),
                    *(f"{peaks[side] / 1e6:.1f}" for side in SIDES),
                ]
            )
            results.save(arguments.output, arguments.device, records)
        means = (f"{geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
        table.row(["geomean", *means])


if __name__ == "__main__":
    main()
