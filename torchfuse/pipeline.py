"""The stages that one ATen graph goes through, in order."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import fx

from torchfuse.codegen.schedule import Schedule
from torchfuse.errors import TorchfuseError
from torchfuse.frontend.lower import lower
from torchfuse.fusion.plan import FusionPlan, Partition
from torchfuse.fusion.planner import plan
from torchfuse.fusion.subgraph import subgraphs
from torchfuse.kernel.buffers import donations, written_in_place
from torchfuse.kernel.build import Kernel, build_kernel
from torchfuse.options import Options
from torchfuse.runtime.cache import KernelCache
from torchfuse.runtime.launcher import Toolchain, launchers, schedule_for
from torchfuse.runtime.program import KernelCall, Program, assemble
from torchfuse.runtime.verify import Verifier
from torchfuse.targets import CpuTarget, Target, parse_target, target_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Translation:
    """A graph as source text, before any compiler has run."""

    plan: FusionPlan
    #: Each partition's kernel, and the values that are its arguments.
    kernels: dict[Partition, tuple[Kernel, list[str]]]
    #: Repeated layers share a kernel, and so a schedule.
    schedules: dict[Kernel, Schedule]
    #: Results that are written over other values.
    reused: dict[str, str]
    targets: dict[torch.device, Target]


def translate(module: fx.GraphModule, options: Options, donate: bool = True) -> Translation:
    targets = _targets(module, options)
    graph = lower(module, targets)
    log.debug("IR:\n%s", graph)
    fused = plan(graph, options)
    log.debug("plan:\n%s", fused)
    reused = written_in_place(graph) | (donations(fused) if donate and not options.verify else {})
    prefer_columns = options.prefer_column_reductions
    kernels = {p: build_kernel(graph, p, reused, prefer_columns) for p in fused.partitions}
    distinct = dict.fromkeys(kernel for kernel, _ in kernels.values())
    schedules = {kernel: schedule_for(kernel, targets[kernel.device]) for kernel in distinct}
    for kernel, schedule in schedules.items():
        log.debug("sections:\n%s\nsource:\n%s", kernel, schedule.text)
    return Translation(fused, kernels, schedules, reused, targets)


def compile_kernels(translation: Translation, options: Options) -> dict[Partition, KernelCall]:
    launch: dict[Kernel, Callable[..., None]] = {}
    for device, target in translation.targets.items():
        on_cpu = device.type == "cpu"
        kernels = [kernel for kernel in translation.schedules if kernel.device == device]
        if kernels and on_cpu and not (isinstance(target, CpuTarget) or options.emulate):
            raise TorchfuseError(
                f"the target is {target}, but the tensors are on the CPU; move them to a GPU, "
                "or set emulate=True to run the GPU kernels on the CPU"
            )
        toolchain = Toolchain(target, on_cpu, KernelCache(options.cache_path))
        schedules = [translation.schedules[kernel] for kernel in kernels]
        launch.update(zip(kernels, launchers(kernels, schedules, toolchain), strict=True))
    calls = {}
    references = subgraphs(translation.plan) if options.verify else {}
    for partition, (kernel, arguments) in translation.kernels.items():
        name, subgraph = translation.schedules[kernel].name, references.get(partition)
        verifier = Verifier(name, kernel.ops, subgraph) if subgraph else None
        calls[partition] = KernelCall(launch[kernel], arguments, kernel.symbols, verifier)
    return calls


def compile_module(module: fx.GraphModule, options: Options) -> Program:
    translation = translate(module, options)
    return assemble(translation.plan, compile_kernels(translation, options), translation.reused)


def _targets(module: fx.GraphModule, options: Options) -> dict[torch.device, Target]:
    """The target for each device that the graph's tensors are on, of those we generate for."""
    found: dict[torch.device, None] = {}
    for node in module.graph.nodes:
        result = node.meta.get("val")
        for each in result if isinstance(result, (list, tuple)) else [result]:
            if isinstance(each, torch.Tensor) and each.device.type in ("cpu", "cuda"):
                found[each.device] = None
    gpus = [device for device in found if device.type != "cpu"]
    targets = {device: target_of(device) for device in found}
    if options.target is None and not options.emulate:
        return targets
    wanted = parse_target(options.target or "cuda:sm_90")
    if not gpus:
        return dict.fromkeys(found, wanted)
    for device in gpus:
        if options.emulate or str(targets[device]) != str(wanted):
            asked = "emulate=True" if options.emulate else f"the target {wanted}"
            raise TorchfuseError(
                f"{asked} does not fit tensors on {device}, which is {targets[device]}; "
                "leave the option out, or move the tensors"
            )
    return targets
