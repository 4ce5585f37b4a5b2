"""Puts scheduled nests together as a translation unit, with one entry point for each stage."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from torchfuse.codegen.emitter import Emitter, Functions
from torchfuse.codegen.gpu.cross_thread import Method, lower_thread_reductions
from torchfuse.codegen.gpu.nest import Nest, NestEmitter
from torchfuse.codegen.loops import Block, Statement, call, render
from torchfuse.codegen.schedule import (
    NAME,
    Launch,
    Schedule,
    all_parameters,
    c_type,
    headers,
    named,
)
from torchfuse.ir.index import Index, bounds
from torchfuse.ir.layout import volume
from torchfuse.kernel.build import Kernel, Parameter
from torchfuse.kernel.grouping import indices_in
from torchfuse.kernel.size_class import SizeClass
from torchfuse.kernel.stages import Workspace
from torchfuse.targets import GpuTarget

BLOCK = 256
#: Threads past a ragged edge count a little further than the tensors go.
_LARGEST_32_BIT_INDEX = (1 << 31) - (1 << 24)


def prelude(target: GpuTarget) -> str:
    parts = headers("gpu/dialect.h", "scalar.h", "gpu/math.h", "gpu/memory.h", "gpu/reduce.h")
    return f"#define TF_WARP {target.warp_size}\n{parts}"


def assemble(
    kernel: Kernel,
    stages: list[list[Nest]],
    workspace: Workspace,
    target: GpuTarget,
    sizes: SizeClass,
) -> Schedule:
    parameters = all_parameters(kernel, workspace.sizes)
    narrow = all(sizes.at_most(end, _LARGEST_32_BIT_INDEX) for end in _extremes(kernel, workspace))
    index_type = "i32" if narrow else "i64"
    functions, entries, launches = Functions(), [], []
    methods: list[Method] = []
    for k, stage in enumerate(stages):
        threads = max(BLOCK, *(nest.team for nest in stage))
        callers: dict[str, list[tuple[Index, dict[str, str]]]] = defaultdict(list)
        for nest in stage:
            emitter = NestEmitter(nest, parameters, sizes, threads, index_type)
            function = emitter.emit()
            methods += lower_thread_reductions(function, target.warp_size)
            callers[functions.add(function)].append((nest.blocks(threads), emitter.used))
        suffix = f"_stage{k}" if len(stages) > 1 else ""
        launches.append(Launch(suffix, sum(nest.blocks(threads) for nest in stage), threads))
        # Without the 1, ptxas spills a few registers to fit one more block.
        head = f'extern "C" __global__ void __launch_bounds__({threads}, 1)\n{NAME}{suffix}'
        declared = [f"{c_type(each)} {each.name}" for each in parameters.values()]
        entries.append(render([Block(call(head, declared), _dispatch(callers, parameters))]))
    name, text = named(kernel, "\n\n".join([*functions.texts(), *entries]))
    return Schedule(
        name=name,
        prelude=prelude(target),
        text=text,
        launches=tuple(launches),
        workspaces=workspace.sizes,
        guards=sizes.guards,
        stages=len(stages),
        reduce_methods=tuple(dict.fromkeys(method.value for method in methods)),
        bytes_moved=sum(nest.bytes_moved for stage in stages for nest in stage),
    )


def _extremes(kernel: Kernel, workspace: Workspace) -> Iterable[Index]:
    """Sizes that no index of the kernel exceeds, in either direction."""
    ends: list[Index] = [*kernel.symbols, *workspace.sizes.values()]
    ends += [-symbol for symbol in kernel.symbols]
    for section in kernel.sections:
        ends.append(volume(section.axes))
        for form in indices_in(section):
            low, high = bounds(form) or (0, 1 << 62)
            ends += -low, high
    return dict.fromkeys(ends)


def _dispatch(
    callers: Mapping[str, list[tuple[Index, dict[str, str]]]], parameters: Mapping[str, Parameter]
) -> list[Statement]:
    """Each section has a range of blocks. Equal ones pick their tensors, then share one call."""
    if [len(each) for each in callers.values()] == [1]:
        [(function, [(_, used)])] = callers.items()
        return [f"{call(function, ['blockIdx.x', *used])};"]
    sizes = Emitter(parameters)
    sizes.used = {name: name for name in parameters}
    body: list[Statement] = ["i64 block = blockIdx.x;"]
    for function, ranges in callers.items():
        (blocks, first), *others = ranges
        chosen = {f"my_{local}": name for name, local in first.items()} if others else {}
        inside: list[Statement] = [f"auto {local} = {name};" for local, name in chosen.items()]
        for more, used in others:
            first_block = sizes.index(blocks)
            picks = [f"{local} = {name};" for local, name in zip(chosen, used, strict=True)]
            inside.append(
                Block(f"if (block >= {first_block})", [*picks, f"first = {first_block};"])
            )
            blocks += more
        inside[:0] = ["i64 first = 0;"] * bool(others)
        place = "block - first" if others else "block"
        inside += f"{call(function, [place, *(chosen or first)])};", "return;"
        body += (
            Block(f"if (block < {sizes.index(blocks)})", inside),
            f"block -= {sizes.index(blocks)};",
        )
    return body[:-1]
