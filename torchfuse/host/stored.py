"""A program as a saved function holds it: source text, binaries and plain data.

Nothing here needs the IR or a compiler to be loaded, so the passes before it are free to change.
Later releases must keep reading it. That fixes the tags below, the fields of `Interface`,
`Unfused` and `Replayable`, the names in `GLOBALS`, and how a binary takes its arguments.
"""

from __future__ import annotations

import platform
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, fields
from itertools import pairwise
from operator import attrgetter
from typing import Any

import torch
from torch import fx

from torchfuse.codegen.unit import Code
from torchfuse.errors import TorchfuseError
from torchfuse.host.program import Program
from torchfuse.ir.graph import Graph
from torchfuse.kernel.build import Kernel
from torchfuse.options import Options
from torchfuse.runtime.cache import KernelCache
from torchfuse.runtime.capture import LoadedProgram
from torchfuse.runtime.launcher import Launcher
from torchfuse.runtime.replay import Replayable
from torchfuse.runtime.toolchain import Toolchain
from torchfuse.runtime.unfused import Slot, Unfused
from torchfuse.runtime.variant import Interface, Launch, Variant
from torchfuse.targets import CPU_TARGETS, CpuTarget, parse_target, require_instructions, target_of
from torchfuse.torch_private import HigherOrderOperator, OpOverload

_WHAT = "this saved function"


def store(program: Program, launchers: Mapping[Kernel, Launcher]) -> dict[str, Any]:
    """Each kernel has the variants that calls have needed so far, and one for all other sizes."""
    variants = {kernel: [*each.made, *each.for_any_size()] for kernel, each in launchers.items()}
    codes: dict[torch.device, list[Code]] = defaultdict(list)
    for kernel, made in variants.items():
        codes[kernel.device] += (code for _, code in made)
    binaries = {
        device: iter(program.toolchains[device].binaries(own)) for device, own in codes.items()
    }
    kernels = {
        kernel: {
            "device": kernel.device,
            "target": _store_target(program.toolchains[kernel.device]),
            "variants": [(plain(each), next(binaries[kernel.device])) for each, _ in made],
        }
        for kernel, made in variants.items()
    }
    numbers = {kernel: k for k, kernel in enumerate(kernels)}
    constants = program.constants.items()
    return {
        "source": program.source,
        "kernels": list(kernels.values()),
        "launches": {name: numbers[c] for name, c in constants if isinstance(c, Kernel)},
        "constants": {name: c for name, c in constants if not isinstance(c, Kernel)},
        "unfused": program.unfused and plain(program.unfused),
        "replayable": program.replayable and plain(program.replayable),
        "seeds": program.seeds,
    }


def load(stored: Mapping[str, Any]) -> LoadedProgram:
    kernels = [*map(_load_kernel, stored["kernels"])]
    constants = stored["constants"] | {name: kernels[k] for name, k in stored["launches"].items()}
    unfused = stored["unfused"] and Unfused(**stored["unfused"])
    replayable = stored["replayable"] and Replayable(**stored["replayable"])
    return Program(stored["source"], constants, {}, {}, unfused, replayable, stored["seeds"]).bind(
        {}
    )


def plain(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _store_target(toolchain: Toolchain) -> dict[str, Any]:
    target = toolchain.target
    stored: dict[str, Any] = {"runner": toolchain.runner, "name": str(target)}
    if isinstance(target, CpuTarget):
        stored |= {"machine": platform.machine(), "instructions": target.instruction_set}
        stored |= {"bfloat16_dot": target.has_bfloat16_dot}
    return stored


def _load_target(stored: Mapping[str, Any], device: torch.device) -> Toolchain:
    """It is checked before any binary is loaded."""
    cache = KernelCache(Options.resolve({}).cache_path)
    if stored["runner"] == "cpu":
        if stored["machine"] != platform.machine():
            raise TorchfuseError(
                f"{_WHAT} was built on {stored['machine']}; build it on {platform.machine()}"
            )
        require_instructions(stored["instructions"], stored["bfloat16_dot"], _WHAT)
        return Toolchain(CPU_TARGETS[stored["instructions"]], False, cache)
    target = parse_target(stored["name"]) if device.type == "cpu" else target_of(device)
    if str(target) != stored["name"]:
        raise TorchfuseError(
            f"{_WHAT} was built for {stored['name']}, and {device} is another GPU; "
            f'build it for target="{target}"'
        )
    return Toolchain(target, stored["runner"] == "emulator", cache)


def _load_kernel(stored: Mapping[str, Any]) -> Launch:
    device = stored["device"]
    toolchain, variants = _load_target(stored["target"], device), []
    for described, binary in stored["variants"]:
        interface = Interface(**described)
        entries = toolchain.entry_points(binary, interface.entry_points, device)
        variants.append(Variant(interface, entries, device, toolchain.runner))
    for first, second in pairwise(variants):
        first.hand_on_to(second.launch)
    variants[-1].hand_on_to(_refuse)
    return variants[0].launch


def _refuse(*_: Any) -> None:
    raise TorchfuseError(f"{_WHAT} has no kernel for sizes over 2**40")


def describe(thing: Any) -> tuple[str, Any] | None:
    """Plain data for an object among a program's constants; None if it can stay as it is."""
    match thing:
        case OpOverload():
            return "op", str(thing)
        case HigherOrderOperator():
            return "op", f"higher_order.{thing.name()}"
        case Slot(name):
            return "slot", name
        case fx.GraphModule():
            return "graph", plain(Unfused.of(Graph(thing)))
    is_ours = str(getattr(thing, "__module__", "")).partition(".")[0] == "torchfuse"
    if is_ours or isinstance(thing, (torch.ScriptObject, torch.nn.Module)):
        name = getattr(thing, "__name__", type(thing).__name__)
        raise TorchfuseError(f"a graph that uses {name} cannot be saved")
    return None


def restore(description: tuple[str, Any]) -> Any:
    match description:
        case "slot", name:
            return Slot(name)
        case "graph", graph:
            return _Body(Unfused(**graph))
        case "op", name:
            try:
                return attrgetter(name)(torch.ops)
            except AttributeError:
                raise TorchfuseError(
                    f"{_WHAT} calls the op {name}; import the code that defines it first"
                ) from None
    raise AssertionError(description)


@dataclass(frozen=True, eq=False)
class _Body:
    """Stands for a graph that a higher-order op is given."""

    graph: Unfused

    def __call__(self, *inputs: Any) -> Any:
        return self.graph.run(list(inputs))
