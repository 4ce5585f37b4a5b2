"""What one ATen graph goes through, in order."""

from __future__ import annotations

import logging
from dataclasses import dataclass

import torch
from torch import fx

from torchfuse.codegen.unit import Code
from torchfuse.errors import TorchfuseError
from torchfuse.frontend.lower import lower
from torchfuse.fusion.plan import FusionPlan
from torchfuse.fusion.planner import plan
from torchfuse.fusion.subgraph import subgraphs
from torchfuse.host import capturable
from torchfuse.host.build import build_host_program
from torchfuse.host.donation import donations, written_in_place
from torchfuse.host.printer import print_python
from torchfuse.host.program import Program
from torchfuse.host.steps import HostProgram
from torchfuse.kernel.build import Kernel, build_kernel
from torchfuse.options import Options
from torchfuse.runtime.cache import KernelCache
from torchfuse.runtime.launcher import code_for
from torchfuse.runtime.toolchain import Toolchain
from torchfuse.runtime.unfused import Unfused
from torchfuse.runtime.verify import Verifier
from torchfuse.targets import CpuTarget, Target, parse_target, require_instructions, target_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Translation:
    """A graph as steps and kernel source, before any compiler has run."""

    plan: FusionPlan
    host: HostProgram
    #: Repeated layers share a kernel, and so its code.
    codes: dict[Kernel, Code]
    #: Maps each result that is written over another value to that value.
    reused: dict[str, str]
    targets: dict[torch.device, Target]


def translate(module: fx.GraphModule, options: Options, donate: bool = True) -> Translation:
    targets = targets_for(module, options)
    graph = lower(module, targets, options.fuse_products)
    log.debug("IR:\n%s", graph)
    fused = plan(graph, options, targets)
    log.debug("plan:\n%s", fused)
    reused = written_in_place(graph) | (donations(fused) if donate else {})
    built = {
        partition: build_kernel(graph, partition, reused, options.prefer_column_reductions)
        for partition in fused.partitions
    }
    distinct = dict.fromkeys(kernel for kernel, _ in built.values())
    codes = {kernel: code_for(kernel, targets[kernel.device]) for kernel in distinct}
    for kernel, code in codes.items():
        log.debug("sections:\n%s\nsource:\n%s", kernel, code.text)
    references = subgraphs(fused) if options.verify else {}
    verifiers = {
        partition: Verifier(codes[kernel].name, kernel.ops, references[partition])
        for partition, (kernel, _) in built.items()
        if options.verify
    }
    host = build_host_program(fused, built, reused, verifiers)
    return Translation(fused, host, codes, reused, targets)


def program_of(module: fx.GraphModule, options: Options, replays: bool = False) -> Program:
    """With `replays`, it runs as a CUDA graph where that gives the same results."""
    replays = replays and _can_replay(module, options)
    seeds = capturable.take_seeds_as_input(module.graph) if replays else 0
    translation = translate(module, options)
    source, constants = print_python(translation.host.steps)
    log.debug("program:\n%s", source)
    graph = translation.plan.graph
    unfused = Unfused.of(graph) if graph.is_backward else None
    tools = toolchains(translation, options)
    replayable = capturable.describe(translation.plan) if replays else None
    return Program(source, constants, translation.codes, tools, unfused, replayable, seeds)


def _can_replay(module: fx.GraphModule, options: Options) -> bool:
    verifies = "each call is verified" if options.verify else None
    if reason := verifies or next(capturable.obstacles(module.graph), None):
        log.info("this graph is not replayed: %s", reason)
    return not reason


def toolchains(translation: Translation, options: Options) -> dict[torch.device, Toolchain]:
    found = {}
    for device in dict.fromkeys(kernel.device for kernel in translation.codes):
        target, on_cpu = translation.targets[device], device.type == "cpu"
        if on_cpu and not (isinstance(target, CpuTarget) or options.emulate):
            raise TorchfuseError(
                f"the target is {target}, but the tensors are on the CPU; move them to a GPU, "
                "or set emulate=True to run the GPU kernels on the CPU"
            )
        if isinstance(target, CpuTarget):
            require_instructions(target.instruction_set, target.has_bfloat16_dot, "the target")
        found[device] = Toolchain(target, on_cpu, KernelCache(options.cache_path))
    return found


def targets_for(module: fx.GraphModule, options: Options) -> dict[torch.device, Target]:
    """The target for each CPU or GPU device that the graph's tensors are on."""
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
