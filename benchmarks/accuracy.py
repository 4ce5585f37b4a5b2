"""Worst errors of the CPU math header against a wider type, as a Markdown table.

python benchmarks/accuracy.py            # every 61st float32: a few minutes
python benchmarks/accuracy.py --step 1   # all of them: an hour or two
"""

from __future__ import annotations

import argparse
import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

import torchfuse
from torchfuse.targets import CPU_TARGETS, CpuTarget

FLAGS = (
    "-std=c++17", "-O2", "-ffp-contract=off", "-fwrapv", "-fno-math-errno", "-fno-trapping-math",
    "-fno-strict-aliasing", "-shared", "-fPIC",
)  # fmt: skip
HEADERS = ("scalar.h", "float8.h", "cpu/vector.h", "cpu/memory.h", "cpu/math.h")
CHUNK = 1 << 16

#: The float32 functions that are our own code. The others are libm's, or exact.
REFERENCES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    name: getattr(torch, name)
    for name in (
        "exp", "exp2", "expm1", "sigmoid", "log", "log2", "log10", "log1p", "sin", "cos", "atan",
        "sinh", "cosh", "tanh", "erf",
    )
}  # fmt: skip
REFERENCES["normal_cdf"] = torch.special.ndtr


def translation_unit(kernels: str) -> str:
    folder = Path(torchfuse.__file__).parent / "codegen" / "include"
    headers = "".join((folder / name).read_text() for name in HEADERS)
    inline = "#define TF_INLINE inline __attribute__((always_inline))\n"
    return f'{inline}{headers}namespace tf {{ extern "C" {{\n{kernels}\n}} }}\n'


def build(kernels: str, flags: Sequence[str], library: Path, compiler: str | None = None) -> None:
    command = [compiler or os.environ.get("CXX", "g++"), *FLAGS, *flags, "-o", str(library)]
    subprocess.run(
        [*command, "-x", "c++", "-"], input=translation_unit(kernels), text=True, check=True
    )


def runnable_targets() -> list[CpuTarget]:
    names = list(CPU_TARGETS)  # Widest first.
    best = torch.backends.cpu.get_cpu_capability()
    return [CPU_TARGETS[name] for name in names[names.index(best) if best in names else -1 :]]


def sweep_kernels(target: CpuTarget) -> str:
    functions = [(name, "f32", 4) for name in REFERENCES] + [("exp", "f64", 8)]
    return "\n".join(
        f"void sweep_{name}_{ctype}({ctype}* y, const {ctype}* x, i64 size) {{"
        f" constexpr int N = {target.vector_bytes // size};"
        f" for (i64 i = 0; i < size; i += N)"
        f" store(y + i, {name}(load<N>(x + i, size - i)), size - i); }}"
        for name, ctype, size in functions
    )


def evaluate(library: ctypes.CDLL, name: str, x: np.ndarray) -> np.ndarray:
    y = np.empty_like(x)
    library[f"sweep_{name}_f{8 * x.itemsize}"](y.ctypes, x.ctypes, ctypes.c_int64(x.size))
    return y


def float32_inputs(step: int) -> Iterator[np.ndarray]:
    yield np.array([0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan], dtype=np.float32)
    for start in range(0, 1 << 32, CHUNK * step):
        stop = min(start + CHUNK * step, 1 << 32)
        yield np.arange(start, stop, step).astype(np.uint32).view(np.float32)


def ulp_error(actual: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """Infinite for a wrong sign, NaN or infinity."""
    with np.errstate(all="ignore"):
        rounded = exact.astype(actual.dtype)
        error = np.abs(actual - exact) / np.spacing(np.abs(rounded))
    error[actual == rounded] = np.fmin(error[actual == rounded], 0.5)
    error[np.isnan(error) | (np.signbit(actual) != np.signbit(rounded))] = np.inf
    error[np.isnan(actual) & np.isnan(rounded)] = 0
    return error


def worst_error(library: ctypes.CDLL, name: str, step: int) -> float:
    """In ULP over every step-th float32; absolute for normal_cdf, which promises no more."""
    worst = 0.0
    for x in float32_inputs(step):
        actual = evaluate(library, name, x)
        exact = REFERENCES[name](torch.from_numpy(x).double()).numpy()
        if name == "sigmoid":  # As in eager, it is zero once exp(-x) overflows.
            exact[x < -88.722835] = 0
        if name == "normal_cdf":
            with np.errstate(invalid="ignore"):
                error = np.nan_to_num(np.abs(actual - exact), nan=np.inf)
            error[np.isnan(actual) & np.isnan(x)] = 0
        else:
            error = ulp_error(actual, exact)
        worst = max(worst, float(error.max()))
    return worst


def worst_error_of_float64_exp(library: ctypes.CDLL, samples: int) -> float:
    x = np.random.default_rng(0).uniform(-760, 720, samples)
    x = np.concatenate([x, x / 512, [0.0, -0.0, np.inf, -np.inf, np.nan, 1e300, -1e300]])
    with np.errstate(over="ignore"):
        exact = np.exp(x.astype(np.longdouble))
    return float(ulp_error(evaluate(library, "exp", x), exact).max())


def main() -> None:
    parser = argparse.ArgumentParser(description="Sweep the CPU math header for its worst errors.")
    parser.add_argument("--step", type=int, default=61, help="take every STEP-th float32")
    step = parser.parse_args().step
    targets = runnable_targets()
    with tempfile.TemporaryDirectory() as folder:
        libraries = []
        for target in targets:
            path = Path(folder) / f"{target.instruction_set}.so"
            build(sweep_kernels(target), target.flags, path)
            libraries.append(ctypes.CDLL(str(path)))

    def print_row(*cells: str) -> None:
        print("| " + " | ".join(cells) + " |", flush=True)

    print_row("Function", "Error", *(target.instruction_set for target in targets))
    print_row(*["---"] * (2 + len(targets)))
    for name in REFERENCES:
        unit, style = ("absolute", ".1e") if name == "normal_cdf" else ("ULP", ".2f")
        errors = (worst_error(library, name, step) for library in libraries)
        print_row(f"`{name}`", unit, *(format(error, style) for error in errors))
    errors = (worst_error_of_float64_exp(library, 2_000_000) for library in libraries)
    print_row("`exp` (float64)", "ULP", *(f"{error:.2f}" for error in errors))


if __name__ == "__main__":
    main()
