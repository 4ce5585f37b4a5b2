"""A function that launches each kernel, and adds a variant for each class of sizes that comes."""

from __future__ import annotations

import platform
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from torchfuse.codegen.unit import Code, print_kernel
from torchfuse.errors import TorchfuseError
from torchfuse.kernel.build import Kernel
from torchfuse.kernel.size_class import AnySize, SizeClass
from torchfuse.runtime import artifacts, cpp
from torchfuse.runtime.toolchain import Toolchain
from torchfuse.runtime.variant import Interface, Launch, Variant
from torchfuse.schedule import schedule
from torchfuse.targets import Target


def code_for(kernel: Kernel, target: Target, sizes: SizeClass | None = None) -> Code:
    """By default, for the sizes that were traced."""
    sizes = sizes or SizeClass({symbol: symbol.hint for symbol in kernel.symbols})
    return print_kernel(kernel, schedule(kernel, target, sizes), target)


def launchers(
    codes: Mapping[Kernel, Code],
    toolchains: Mapping[torch.device, Toolchain],
    in_background: bool = False,
) -> dict[Kernel, Launch]:
    """Each takes its kernel's parameters, and then its symbols."""
    return {k: each.launch for k, each in compile_all(codes, toolchains, in_background).items()}


def compile_all(
    codes: Mapping[Kernel, Code],
    toolchains: Mapping[torch.device, Toolchain],
    in_background: bool = False,
) -> dict[Kernel, Launcher]:
    """Compiled together.

    With `in_background`, CPU kernels compile while the caller goes on, and a launch waits for them.
    """
    if sys.platform != "linux":
        raise TorchfuseError(
            f"torchfuse runs its kernels only on Linux, and this is {platform.system()}; "
            "use WSL or a Linux container. Only `explain` without `measure` works here"
        )
    found = {}
    for device, toolchain in toolchains.items():
        own = {kernel: each for kernel, each in codes.items() if kernel.device == device}
        if not own:
            continue
        coming = (
            toolchain.start(own.values()) if in_background and toolchain.runner == "cpu" else None
        )
        entries = [[] for _ in own] if coming else toolchain.compile([*own.values()], device)
        for (kernel, code), each in zip(own.items(), entries, strict=True):
            found[kernel] = Launcher(kernel, code, each, toolchain, coming)
    artifacts.offer()
    return found


class Launcher:
    """A kernel's variants. `launch` takes its parameters, and then its symbols."""

    def __init__(
        self,
        kernel: Kernel,
        code: Code,
        entries: list[Any],
        toolchain: Toolchain,
        coming: Callable[[], Mapping[str, cpp.Kernel]] | None,
    ) -> None:
        self.kernel, self.toolchain = kernel, toolchain
        #: Waits for the first variant, if that compiles in the background.
        self.wait: Callable[[], object] = coming or (lambda: None)
        #: In the order that a call tries them.
        self.made: list[tuple[Interface, Code]] = []
        self._variants: list[Variant] = []
        self._compiling = threading.Lock()
        first = self._add(code, entries, aligned=True)
        if coming:
            first.expect(lambda: coming()[code.name])
        self.launch = first.launch
        _alive.add(self)

    def for_any_size(self) -> list[tuple[Interface, Code]]:
        """More variants, of which the last is right for all calls. Empty if the first one is."""
        kernel, target = self.kernel, self.toolchain.target
        if self.toolchain.runner == "cpu" and not self.made[0][1].guards:
            return []
        # A chain that may have too few rows runs as its parts, and stores a value for each pair.
        floors = [True, False] if any(each.is_chain for each in kernel.sections) else [False]
        hints = {symbol: symbol.hint for symbol in kernel.symbols}
        codes = (code_for(kernel, target, AnySize(hints, has_floors)) for has_floors in floors)
        return [(Interface.of(kernel, code, aligned=None), code) for code in codes]

    def _add(self, code: Code, entries: list[Any], aligned: bool) -> Variant:
        runner = self.toolchain.runner
        interface = Interface.of(self.kernel, code, None if runner == "cpu" else aligned)
        variant = Variant(interface, entries, self.kernel.device, runner)
        variant.hand_on_to(partial(self._compile_next, len(self._variants) + 1))
        self.made.append((interface, code))
        self._variants.append(variant)
        return variant

    def _compile_next(self, place: int, *arguments: Any) -> None:
        kernel, toolchain = self.kernel, self.toolchain
        with self._compiling:
            if place == len(self._variants):
                values = dict(zip(kernel.symbols, arguments[len(kernel.parameters) :], strict=True))
                given = zip(kernel.parameters, arguments, strict=False)
                aligned = not any(a.data_ptr() % 16 for p, a in given if not p.by_value)
                code = code_for(kernel, toolchain.target, SizeClass(values, aligned))
                try:
                    codes, entries = [code], toolchain.compile([code], kernel.device)
                except cpp.MissingCompilerError:
                    # Saved artifacts have these. If they are missing too, the error comes again.
                    general = [each for _, each in self.for_any_size()]
                    codes = [replace(each, guards=code.guards + each.guards) for each in general]
                    entries = toolchain.compile(codes, kernel.device)
                for each in zip(codes, entries, strict=True):
                    last = self._variants[-1]
                    last.hand_on_to(self._add(*each, aligned).launch)
        self._variants[place].launch(*arguments)


def _complete_for_saving() -> None:
    """A machine with no compiler needs each CPU kernel, and one for sizes that have not come."""
    wanted: dict[Toolchain, list[Code]] = defaultdict(list)
    for each in list(_alive):
        if each.toolchain.runner == "cpu":
            each.wait()
            wanted[each.toolchain] += (code for _, code in each.for_any_size())
    for toolchain, codes in wanted.items():
        with suppress(cpp.MissingCompilerError):
            toolchain.binaries(codes)


_alive: weakref.WeakSet[Launcher] = weakref.WeakSet()
artifacts.preparations.append(_complete_for_saving)
