"""A printed host program with its kernels' source: what is cached, and loaded to be run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from torchfuse.codegen.unit import Code
from torchfuse.frontend.passes import streams
from torchfuse.frontend.rules.random import draw_seeds
from torchfuse.host.printer import GLOBALS
from torchfuse.kernel.build import Kernel
from torchfuse.runtime.capture import LoadedProgram
from torchfuse.runtime.launcher import launchers
from torchfuse.runtime.replay import Replayable, Replayer
from torchfuse.runtime.toolchain import Toolchain
from torchfuse.runtime.unfused import Unfused
from torchfuse.runtime.variant import Launch
from torchfuse.torch_private import boxed, suppresses_errors


@dataclass(frozen=True)
class Program:
    source: str
    #: The objects that the source names. Loading replaces each `Kernel` by its launcher.
    constants: dict[str, Any]
    codes: dict[Kernel, Code]
    toolchains: dict[torch.device, Toolchain]
    #: Only for a backward graph: what runs instead when an input is not plain memory.
    unfused: Unfused | None = None
    #: Only if calls are to be replayed as CUDA graphs.
    replayable: Replayable | None = None
    #: The length of a last input that the caller does not give, with the seeds of `fuse_random`.
    seeds: int = 0

    def load(self) -> LoadedProgram:
        """Compiles the kernels. The result takes a list of inputs, and leaves that list empty."""
        # Torch has work left before it runs a forward graph. But it can fall back to eager only
        # from an error that is raised now.
        in_background = self.unfused is None and not suppresses_errors()
        return self.bind(launchers(self.codes, self.toolchains, in_background))

    def bind(self, launch: Mapping[Kernel, Launch]) -> LoadedProgram:
        namespace: dict[str, Any] = GLOBALS | {
            n: launch[c] if isinstance(c, Kernel) else c for n, c in self.constants.items()
        }
        exec(compile(self.source, "<torchfuse program>", "exec"), namespace)
        run = namespace["run"]
        if self.replayable:
            run = Replayer(run, self.replayable)
        if self.unfused:
            run = self.unfused.guard(run)
        if self.replayable and self.seeds:
            run = partial(_with_seeds, run, self.seeds, self.replayable.device)
        if any(each is streams.enter_stream for each in self.constants.values()):
            run = streams.leaving_streams(run)
        return boxed(run)


def _with_seeds(run: LoadedProgram, count: int, device: torch.device, inputs: list[Any]) -> Any:
    inputs.append(draw_seeds(count, device))
    return run(inputs)
