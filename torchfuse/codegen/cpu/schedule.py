"""Chooses the CPU loop nests of a kernel. No choice depends on the number of threads."""

from __future__ import annotations

from dataclasses import replace

from torchfuse.codegen.cpu.loops import Nest
from torchfuse.codegen.cpu.nest import NestEmitter
from torchfuse.codegen.emitter import Emitter, Functions
from torchfuse.codegen.loops import Block, Statement, call, render
from torchfuse.codegen.schedule import (
    NAME,
    Launch,
    Schedule,
    all_parameters,
    bytes_moved,
    c_type,
    headers,
    in_stages,
    named,
)
from torchfuse.ir.index import Axis, Index, at_most, ceil_div, stride_along
from torchfuse.ir.layout import volume
from torchfuse.ir.scalar import Scalar, total_cost
from torchfuse.ir.term import walk
from torchfuse.kernel.build import Kernel, Parameter
from torchfuse.kernel.section import Section
from torchfuse.kernel.size_class import SizeClass
from torchfuse.kernel.stages import Workspace, split, unfuse
from torchfuse.kernel.sweeps import is_single_sweep
from torchfuse.kernel.transposes import MAX_TILES, crossing, crossing_axis, through_tiles
from torchfuse.targets import CpuTarget

#: Elements in one task of a loop, and in one chunk of a split row.
_TASK = 4096
_ROW_CHUNK = 1 << 14
#: A row of unknown length is unrolled only from this length on.
_SHORT_ROW = 128
#: Rows up to this length keep values between sweeps, and stay in the second-level cache.
_CACHED_ROW = 1 << 16
_LONGEST_ROW = 1 << 20
#: With fewer rows than this, long ones are shared between threads.
_FEW_ROWS = 4
#: Rows that are added into a set of columns one after the other.
_COLUMN_CHUNK = 64
_TALLEST_COLUMN = 2048
_WIDEST_TILE = 1024
_TRANSPOSED_TILE = 64
#: Waking the other threads costs about as much as this many vector instructions.
_PARALLEL_INSTRUCTIONS = 24_000
#: Eager starts no threads for fewer elements, so such work is safe in any forked process.
_PARALLEL_POINTS = 32_768


def prelude() -> str:
    parts = headers("scalar.h", "cpu/vector.h", "cpu/memory.h", "cpu/math.h", "cpu/threads.h")
    return f"#define TF_INLINE inline __attribute__((always_inline))\n{parts}"


def schedule(kernel: Kernel, target: CpuTarget, sizes: SizeClass) -> Schedule:
    workspace = Workspace()
    stages = in_stages(kernel.sections, workspace, _Planner(target, sizes, workspace).plan)
    parameters = all_parameters(kernel, workspace.sizes)
    functions = Functions()
    fields = [f"  {c_type(each)} {each.name};" for each in parameters.values()]
    body: list[Statement] = ["struct Arguments {", *fields, "  i64 threads;", "};"]
    body += "const Arguments& a = *(const Arguments*)packed;", "int status = 0;"
    for stage in stages:
        body += _run(stage, parameters, functions)
    entry = Block(f'extern "C" int {NAME}(const char* packed)', [*body, "return status;"])
    name, text = named(kernel, "\n\n".join([*functions.texts(), render([entry])]))
    return Schedule(
        name=name,
        prelude=prelude(),
        text=text,
        launches=(Launch("", 1, 1),),
        workspaces=workspace.sizes,
        guards=sizes.guards,
        stages=len(stages),
        reduce_methods=("none",) * any(section.reductions for section in kernel.sections),
        bytes_moved=sum(nest.bytes_moved for stage in stages for nest in stage),
    )


def _run(stage: list[Nest], parameters: dict[str, Parameter], functions: Functions) -> list[str]:
    calls = []
    for k, nest in enumerate(stage):
        emitter = NestEmitter(nest, parameters)
        name = functions.add(emitter.emit())
        worker = f"worker.rotated({k})" if k else "worker"
        calls.append(call(name, [worker, *(f"a.{each}" for each in emitter.used)]))
    work = sum(map(_instructions, stage))
    points = sum(nest.points for nest in stage)
    if isinstance(work, int) and isinstance(points, int):
        threads = (
            "a.threads" if work > _PARALLEL_INSTRUCTIONS and points > _PARALLEL_POINTS else "1"
        )
    else:
        sizes = Emitter(parameters)
        sizes.used = {name: f"a.{name}" for name in parameters}
        worth = f"{sizes.index(work)} > {_PARALLEL_INSTRUCTIONS}"
        threads = f"{worth} && {sizes.index(points)} > {_PARALLEL_POINTS} ? a.threads : 1"
    lines = [f"  found |= {each};".replace("\n", "\n  ") for each in calls]
    head = f"status |= in_parallel({threads}, [&](Worker worker) {{"
    return [head, "  int found = 0;", *lines, "  return found;", "});"]


def _instructions(nest: Nest) -> Index:
    section = nest.section
    each = total_cost(section.stores) + 2 * len(section.accesses) + 4 * len(section.transposes)
    return volume(section.axes) * ceil_div(each, nest.lanes)  # type: ignore[operator]


class _Planner:
    def __init__(self, target: CpuTarget, sizes: SizeClass, workspace: Workspace) -> None:
        self.target = target
        self.sizes = sizes
        self.workspace = workspace

    def plan(self, section: Section) -> list[Nest]:
        if section.kind == "loop":
            return [self._loop(section)]
        length, count = volume(section.reduced), volume(section.parallel)
        single = is_single_sweep(section)
        if section.kind == "column":
            if self.sizes.at_most(length, 2 * _COLUMN_CHUNK if single else _TALLEST_COLUMN):
                return [self._columns(section)]
        elif across := self._across_lanes(section):
            return [across]
        elif self.sizes.at_most(length, 2 * _ROW_CHUNK) or (
            self.sizes.at_most(length, _LONGEST_ROW) and not self.sizes.at_most(count, _FEW_ROWS)
        ):
            return self._mixed(section) if section.kind == "mixed" else [self._rows(section)]
        if not single:
            return [nest for each in unfuse(section, self.workspace) for nest in self.plan(each)]
        by_rows = section.kind == "row"
        chunk = _ROW_CHUNK if by_rows else _COLUMN_CHUNK
        first, second = split(section, chunk, self.sizes, self.workspace)
        return [self._rows(first) if by_rows else self._columns(first), *self.plan(second)]

    def _nest(self, section: Section, middle: tuple[Axis, ...], counted: Section) -> Nest:
        """Vectors are as long as the widest type that varies along them allows."""
        varying = [
            term.dtype.itemsize
            for term in walk(section.stores)
            if isinstance(term, Scalar) and section.axes and section.axes[-1] in term.axes
        ]
        widest = max(4, *varying, *(each.dtype.itemsize for each in section.reductions), 0)
        lanes = self.target.vector_bytes // widest
        length = self.sizes.floor(section.axes[-1].extent, _SHORT_ROW) if section.axes else 1
        moved = bytes_moved(counted, self.sizes)
        return Nest(section, lanes, middle, length, volume(counted.axes), bytes_moved=moved)

    def _at_most(self, section: Section, whole: Axis, size: Index) -> tuple[Section, Axis]:
        """With tiles of even size, so that the last is not a sliver."""
        if isinstance(whole.extent, int) and isinstance(size, int):
            if whole.extent <= size:
                return section, whole
            unit = min(size, 16 if whole is section.axes[-1] else 1)
            size = -(-whole.extent // (-(-whole.extent // size) * unit)) * unit
        section, _, within = section.tiled(whole, size)
        assert isinstance(within, Axis)
        return section, within

    def _loop(self, original: Section) -> Nest:
        section = original
        if not section.axes:
            return self._nest(section, (), original)

        def is_tiny(each: Axis) -> bool:
            return self.sizes.at_most(each.extent, 3)

        rows = crossing_axis(section)
        if rows and not (is_tiny(rows) or is_tiny(section.axes[-1])):
            side = _TRANSPOSED_TILE
            section, _ = self._at_most(section, section.axes[-1], side)
            section, rows = self._at_most(section, rows, side)
            return self._nest(through_tiles(section, rows, (side, side, side)), (rows,), original)
        if len(section.axes) > 1:
            longer = (each for each in reversed(section.axes) if not is_tiny(each))
            section = section.along(next(longer, section.axes[-1]))
        length = section.axes[-1].extent
        middle = () if at_most(_TASK + 1, length * 2) else section.axes[-2:-1]
        section, _ = self._at_most(section, section.axes[-1], _TASK)
        if middle:
            count = (
                _TASK // max(length, 1) if isinstance(length, int) else _TASK // (length + 1) + 1
            )
            section, rows = self._at_most(section, middle[0], count)
            middle = (rows,)
        return self._nest(section, middle, original)

    def _rows(self, section: Section) -> Nest:
        middle = section.reduced[:-1]
        nest = self._nest(section, middle, section)
        if is_single_sweep(section):
            return nest
        padded = volume(middle) * ceil_div(section.axes[-1].extent, nest.lanes) * nest.lanes
        if not self.sizes.at_most(padded, _CACHED_ROW):
            return replace(nest, bytes_moved=bytes_moved(section, self.sizes, rereads=True))
        return replace(nest, kept_capacity=padded if isinstance(padded, int) else _CACHED_ROW)

    def _mixed(self, section: Section) -> list[Nest]:
        rows = self.sizes.floor(volume(section.parallel), 128, 512)
        chunk = max(8, min(_COLUMN_CHUNK, rows // 8))
        first, second = split(section, chunk, self.sizes, self.workspace)
        return [replace(self._rows(first), walk=first.reduced_sets[1]), *self.plan(second)]

    def _columns(self, original: Section) -> Nest:
        height, width = 0, _WIDEST_TILE
        if not is_single_sweep(original):
            height = self.sizes.ceiling(volume(original.reduced), step=8)
            width = max(16, min(256, _CACHED_ROW // 2 // height // 16 * 16))
        section, _ = self._at_most(original, original.axes[-1], width)
        return replace(self._nest(section, section.reduced, original), kept_capacity=height * width)

    def _across_lanes(self, original: Section) -> Nest | None:
        """Rows of about one vector go side by side, where they need no horizontal reduction."""
        short = self.target.vector_bytes // 4 * 5 // 4
        if original.kind != "row" or len(original.reduced) > 1 or not original.parallel:
            return None
        [row], across = original.reduced, original.parallel[-1]
        section = original.along(across)
        strided = [a for a in section.accesses if stride_along(a.offset, across) not in (0, 1)]
        tiles = crossing(section, row)
        if (
            len(tiles) > MAX_TILES
            or any(row in each.axes and each not in tiles for each in strided)
            or not self.sizes.at_most(row.extent, short)
            or self.sizes.at_most(across.extent, 15)
        ):
            return None
        side = _TRANSPOSED_TILE
        section, _ = self._at_most(section, across, side)
        nest = self._nest(through_tiles(section, row, (short, side, side)), (row,), original)
        return replace(nest, kept_capacity=short * side)
