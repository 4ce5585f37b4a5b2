"""Python functions that launch a kernel, with a variant compiled for each class of sizes."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from torchfuse import torch_private
from torchfuse.codegen.cpu import schedule as cpu
from torchfuse.codegen.gpu import schedule as gpu
from torchfuse.codegen.schedule import Schedule, all_parameters, c_type
from torchfuse.errors import BadIndexError, TorchfuseError
from torchfuse.kernel.build import Kernel, Parameter
from torchfuse.kernel.size_class import SizeClass
from torchfuse.runtime import cpp, driver, emulator, rtc
from torchfuse.runtime.cache import KernelCache
from torchfuse.targets import CpuTarget, GpuTarget, Target

_BAD_INDEX = 1


@dataclass(frozen=True)
class Toolchain:
    target: Target
    #: Whether GPU kernels run on the CPU.
    emulate: bool
    cache: KernelCache


def schedule_for(kernel: Kernel, target: Target, sizes: SizeClass | None = None) -> Schedule:
    """By default, for the sizes that were traced."""
    sizes = sizes or SizeClass({symbol: symbol.hint for symbol in kernel.symbols})
    kernel = kernel.with_short_rows_fixed(sizes)
    if isinstance(target, CpuTarget):
        return cpu.schedule(kernel, target, sizes)
    return gpu.schedule(kernel, target, sizes)


def launchers(
    schedules: Mapping[Kernel, Schedule], toolchains: Mapping[torch.device, Toolchain]
) -> dict[Kernel, Callable[..., None]]:
    """Compiled together. Each takes its kernel's parameters, and then its symbols."""
    found = {}
    for device, toolchain in toolchains.items():
        own = {kernel: each for kernel, each in schedules.items() if kernel.device == device}
        entries = _compile(list(own.values()), device, toolchain) if own else []
        for (kernel, schedule), each in zip(own.items(), entries, strict=True):
            found[kernel] = _Variant(kernel, schedule, each, toolchain, aligned=True).launch
    return found


def _compile(
    schedules: Sequence[Schedule], device: torch.device, toolchain: Toolchain
) -> list[list[Any]]:
    """The entry point of each launch of each schedule."""
    target, cache = toolchain.target, toolchain.cache
    names = [[each.name + launch.suffix for launch in each.launches] for each in schedules]
    texts = {each.name: each.text for each in schedules}
    found: list[Any]
    if isinstance(target, CpuTarget):
        found = [cpp.load_kernels(schedules[0].prelude, texts, target, cache)] * len(names)
    elif toolchain.emulate:
        wanted = list(dict.fromkeys(name for group in names for name in group))
        parts = [schedules[0].prelude, *texts.values(), *(f"using tf::{n};" for n in wanted)]
        found = [emulator.load("\n".join(parts), wanted, cache)] * len(names)
    else:
        codes = rtc.compile_cached([each.source for each in schedules], target, cache)
        found = [
            driver.load(code, group, target, device)
            for code, group in zip(codes, names, strict=True)
        ]
    return [[loaded[name] for name in group] for loaded, group in zip(found, names, strict=True)]


class _Variant:
    """Checks that a call is of its class, and otherwise hands it to the next variant."""

    def __init__(
        self,
        kernel: Kernel,
        schedule: Schedule,
        entries: list[Any],
        toolchain: Toolchain,
        aligned: bool,
    ) -> None:
        self._kernel = kernel
        self._toolchain = toolchain
        self._next: _Variant | None = None
        self._compiling = threading.Lock()
        parameters = list(all_parameters(kernel, schedule.workspaces).values())
        layout = "".join({"f64": "d", "i64": "q"}.get(c_type(p), "Q") for p in parameters)
        layout += "q" * isinstance(toolchain.target, CpuTarget)
        self._namespace: dict[str, Any] = {
            **{f"entry{k}": entry for k, entry in enumerate(entries)},
            "otherwise": self._compile_next,
            "pack": struct.Struct(layout).pack,
            "torch": torch,
            "threads": torch.get_num_threads,
            "profiler": torch.autograd.profiler,
            "profiler_range": torch_private.profiler_range,
            "empty": partial(torch.empty, device=kernel.device),
            "spans": _spans,
            "fail": partial(_fail, kernel),
        }
        source = _launcher_source(kernel, schedule, parameters, toolchain, aligned)
        exec(compile(source, f"<torchfuse {schedule.name}>", "exec"), self._namespace)
        self.launch: Callable[..., None] = self._namespace["launch"]

    def _compile_next(self, *arguments: Any) -> None:
        kernel, toolchain = self._kernel, self._toolchain
        with self._compiling:
            if self._next is None:
                values = dict(zip(kernel.symbols, arguments[len(kernel.parameters) :], strict=True))
                given = zip(kernel.parameters, arguments, strict=False)
                aligned = not any(a.data_ptr() % 16 for p, a in given if p.form == "tensor")
                schedule = schedule_for(kernel, toolchain.target, SizeClass(values, aligned))
                [entries] = _compile([schedule], kernel.device, toolchain)
                self._next = _Variant(kernel, schedule, entries, toolchain, aligned)
                self._namespace["otherwise"] = self._next.launch
        self._next.launch(*arguments)


def _launcher_source(
    kernel: Kernel,
    schedule: Schedule,
    parameters: list[Parameter],
    toolchain: Toolchain,
    aligned: bool,
) -> str:
    arguments = ", ".join([*(each.name for each in kernel.parameters), *map(str, kernel.symbols)])
    tensors = [each.name for each in parameters if each.form == "tensor"]
    own = [each.name for each in kernel.parameters if each.form == "tensor"]
    lines = [f"{name}_at = {name}.data_ptr()" for name in own]
    guards = list(schedule.guards)
    if isinstance(toolchain.target, GpuTarget):
        low_bits = " | ".join(f"{name}_at" for name in own)
        guards.append(f"({low_bits}) & 15 {'==' if aligned else '!='} 0")
    if guards:
        lines += [f"if not ({' and '.join(guards)}):", f"    return otherwise({arguments})"]
    for name, (dtype, size) in zip(tensors[len(own) :], schedule.workspaces.items(), strict=True):
        lines += [f"{name} = empty({size}, dtype={dtype})", f"{name}_at = {name}.data_ptr()"]
    spelling = {"tensor": "{}_at", "host tensor": "{}.item()"}
    packed = [spelling.get(each.form, "{}").format(each.name) for each in parameters]
    if isinstance(toolchain.target, CpuTarget):
        packed.append("threads()")
        run = ["if status := entry0(packed): fail(status)"]
    else:
        run = []
        for k, launch in enumerate(schedule.launches):
            start = f"entry{k}({launch.blocks}, {launch.threads}, packed"
            checked = f"{start}, spans({', '.join(tensors)}))"
            emulated = f"if {launch.blocks} and (status := {checked}): fail(status)"
            run.append(emulated if toolchain.emulate else f"{start})")
    lines += [
        f"packed = pack({', '.join(packed)})",
        f"if {torch_private.is_profiling_source()}:",
        f"    with profiler_range('torchfuse::{schedule.name}'):",
        *(f"        {line}" for line in run),
        "    return",
        *run,
    ]
    return "\n    ".join([f"def launch({arguments}):", *lines])


def _spans(*tensors: torch.Tensor) -> list[tuple[int, int]]:
    """The memory that the emulator lets a kernel touch."""
    return [
        (
            t.data_ptr(),
            t.itemsize * (1 + sum((n - 1) * s for n, s in zip(t.shape, t.stride(), strict=True))),
        )
        for t in tensors
        if t.numel()
    ]


def _fail(kernel: Kernel, status: int) -> None:
    place = f"in a kernel of {', '.join(kernel.ops)}"
    if status & _BAD_INDEX:
        raise BadIndexError(f"index out of range {place}")
    raise TorchfuseError(f"ZeroDivisionError {place}")
