"""Decides the loops of a kernel for a target. Each form has a file under `cpu/` and `gpu/`."""

from __future__ import annotations

from torchfuse.kernel.build import Kernel
from torchfuse.kernel.size_class import SizeClass
from torchfuse.schedule import cpu, gpu
from torchfuse.schedule.statements import Schedule
from torchfuse.targets import CpuTarget, Target


def schedule(kernel: Kernel, target: Target, sizes: SizeClass) -> Schedule:
    kernel = kernel.with_short_rows_fixed(sizes)
    if isinstance(target, CpuTarget):
        return cpu.schedule(kernel, target, sizes)
    return gpu.schedule(kernel, target, sizes)
