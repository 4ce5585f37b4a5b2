"""Every place where the tool reaches into torchfuse."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from tools.ptx import libcuda
from torchfuse.pipeline import Toolchain
from torchfuse.runtime import driver, rtc
from torchfuse.targets import GpuTarget

Setter = Callable[[Any, str, Any], None]


def install() -> None:
    """Sends to the driver the CUDA kernels that would have gone to the emulator."""
    _bypass_emulator()
    _compile_to_ptx()
    use_stand_in(setattr)


def use_stand_in(set_attribute: Setter) -> None:
    """Makes the stand-in GPU 0, with CPU tensors on it. Tests pass a setter that they can undo."""
    path, load = libcuda.path(), driver.load

    def load_on_gpu_0(
        code: bytes, names: Sequence[str], target: GpuTarget, device: torch.device
    ) -> dict[str, driver.Launch]:
        return load(code, names, target, torch.device("cuda", 0))

    set_attribute(driver, "load", load_on_gpu_0)
    set_attribute(driver, "loaded_library", lambda name: path)
    set_attribute(driver, "current_stream_handle", lambda index: 0)


def _bypass_emulator() -> None:
    # Only reads are changed. Toolchains are pickled into the graph cache, whose entries must mean
    # the same with the tool and without it.
    def read(toolchain: Toolchain) -> bool:
        is_cuda = isinstance(toolchain.target, GpuTarget) and toolchain.target.dialect == "cuda"
        return vars(toolchain)["emulate"] and not is_cuda

    def write(toolchain: Toolchain, emulate: bool) -> None:
        vars(toolchain)["emulate"] = emulate

    Toolchain.emulate = property(read, write)  # type: ignore[assignment, misc]


def _compile_to_ptx() -> None:
    """The driver takes a cubin or PTX. NVRTC still makes both, and the stand-in gets the PTX."""
    compiler = rtc.compiler_for("cuda")
    compile_both = compiler.compile

    def compile_ptx(source: str, arch: str) -> rtc.GpuBinary:
        binary = compile_both(source, arch)
        return replace(binary, code=binary.ptx.encode())

    compiler.compile = compile_ptx  # type: ignore[method-assign]
    compiler.identity += " as PTX"  # Keeps these cache entries apart from the cubins.
