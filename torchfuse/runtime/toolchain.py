"""Turns printed kernels into binaries, and those into entry points, by what the target needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from torchfuse.codegen.headers import prelude
from torchfuse.codegen.unit import Code
from torchfuse.runtime import cpp, driver, emulator, rtc
from torchfuse.runtime.cache import KernelCache
from torchfuse.runtime.variant import Runner
from torchfuse.targets import CpuTarget, Target


@dataclass(frozen=True)
class Toolchain:
    target: Target
    #: Whether GPU kernels run on the CPU.
    emulate: bool
    cache: KernelCache

    @property
    def runner(self) -> Runner:
        if isinstance(self.target, CpuTarget):
            return "cpu"
        return "emulator" if self.emulate else "gpu"

    def compile(self, codes: Sequence[Code], device: torch.device) -> list[list[Any]]:
        """The entry point of each launch of each code."""
        names = [[each.name + launch.suffix for launch in each.launches] for each in codes]
        if self.runner == "emulator":  # As one library, which is far quicker to build.
            wanted = list(dict.fromkeys(name for group in names for name in group))
            found = self._emulated([codes[0].prelude, *_texts(codes).values()], wanted)
            return [[found[name] for name in group] for group in names]
        pairs = zip(self.binaries(codes), names, strict=True)
        return [self.entry_points(binary, group, device) for binary, group in pairs]

    def start(self, codes: Iterable[Code]) -> Callable[[], dict[str, cpp.Kernel]]:
        """Compiles CPU kernels in the background. The result waits, and gives them by name."""
        target = self.target
        assert isinstance(target, CpuTarget)
        return lru_cache(cpp.start_kernels(prelude(target), _texts(codes), target, self.cache))

    def binaries(self, codes: Sequence[Code]) -> list[bytes]:
        """What `entry_points` loads. For the emulator that is still the source."""
        target = self.target
        if isinstance(target, CpuTarget):
            found = cpp.start_binaries(prelude(target), _texts(codes), target, self.cache)()
            return [found[each.name] for each in codes]
        if not self.emulate:
            return rtc.compile_cached([each.source for each in codes], target, self.cache)
        return [each.source.encode() for each in codes]

    def entry_points(self, binary: bytes, names: Sequence[str], device: torch.device) -> list[Any]:
        found: Any
        if isinstance(self.target, CpuTarget):
            found = cpp.load(binary)
        elif self.emulate:
            found = self._emulated([binary.decode()], names)
        else:
            found = driver.load(binary, names, self.target, device)
        return [found[name] for name in names]

    def _emulated(self, texts: Sequence[str], names: Sequence[str]) -> dict[str, Any]:
        source = "\n".join([*texts, *(f"using tf::{name};" for name in names)])
        return emulator.load(source, names, self.cache)


def _texts(codes: Iterable[Code]) -> dict[str, str]:
    return {each.name: each.headers + each.text for each in codes}
