"""Binds a kernel's loops to GPU threads, from plain data about the target."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchfuse.codegen.gpu.launches import BLOCK, assemble
from torchfuse.codegen.gpu.nest import Nest
from torchfuse.codegen.gpu.pairing import pair_reductions
from torchfuse.codegen.schedule import Schedule, bytes_moved, in_stages
from torchfuse.ir.dtypes import math_dtype
from torchfuse.ir.index import Axis, Index, axis, by_varying_part, fixed, stride_along
from torchfuse.ir.layout import volume
from torchfuse.ir.scalar import Load
from torchfuse.kernel.build import Kernel
from torchfuse.kernel.section import Section
from torchfuse.kernel.size_class import SizeClass, power_of_two_above
from torchfuse.kernel.stages import Workspace, split, unfuse
from torchfuse.kernel.sweeps import is_single_sweep, keep_between, plan_sweeps
from torchfuse.kernel.transposes import MAX_TILES, crossing, crossing_axis, through_tiles
from torchfuse.targets import GpuTarget

_PACK_BYTES = 16
#: Packs that a thread asks for at once: enough to cover the latency of memory.
_STEPS = 4
#: Threads on each multiprocessor that keep the memory bus busy.
_THREADS_TO_FILL = 1024
#: The share of a thread's registers that may hold data; the rest is for addresses and math.
_DATA_SHARE = 0.5
_MAX_RESIDENT_ELEMENTS = 64
#: Elements that one thread adds up in a row, which bounds the rounding error.
_LONGEST_RUN = 2048
_MAX_KEPT = 2
#: Left for the buffers of the reduction helpers.
_RESERVED_SHARED_BYTES = 4096


def schedule(kernel: Kernel, target: GpuTarget, sizes: SizeClass) -> Schedule:
    workspace = Workspace()
    # The sections of a launch share its block size.
    largest_team = 2 * BLOCK if len(kernel.sections) == 1 else BLOCK
    planner = _Planner(target, sizes, workspace, largest_team)
    sections = [piece for each in kernel.sections for piece in planner.without_odd_tail(each)]
    return assemble(kernel, in_stages(sections, workspace, planner.plan), workspace, target, sizes)


def _data(section: Section) -> list[Load]:
    """The loads that differ at every point."""
    return [a for a in section.accesses if isinstance(a, Load) and a.axes >= set(section.axes)]


def _as_axis(index: Index, name: str) -> Axis:
    return index if isinstance(index, Axis) else Axis(name, 1)


class _Planner:
    def __init__(
        self, target: GpuTarget, sizes: SizeClass, workspace: Workspace, largest_team: int
    ) -> None:
        self.target = target
        self.sizes = sizes
        self.workspace = workspace
        self.largest_team = largest_team
        self.full = target.multiprocessors * _THREADS_TO_FILL
        self.shared_left = target.shared_bytes - _RESERVED_SHARED_BYTES

    def without_odd_tail(self, section: Section) -> Iterator[Section]:
        """A flat loop of odd length still gets whole packs, if its tail runs beside it."""
        if section.kind == "loop" and len(section.axes) == 1:
            [whole], width = section.axes, self._widest_pack(section)
            if not self.sizes.divides(width, whole.extent) and not self.sizes.at_most(
                whole.extent, BLOCK
            ):
                body = whole.extent // width * width
                low, high = axis(whole.name, body), axis(whole.name, whole.extent % width)
                yield section.substituted(whole, low, low)
                yield section.substituted(whole, body + high, high)
                return
        yield section

    def plan(self, section: Section) -> list[Nest]:
        if section.kind == "loop":
            return [self._loop(section)]
        if section.kind == "mixed":
            return self._mixed(section)
        bind = self._columns if section.kind == "column" else self._rows
        nest = bind(section)
        if not nest.streams:
            return [nest]
        section = pair_reductions(section)
        nest = bind(section)
        length = self.sizes.ceiling(volume(section.reduced), step=4)
        per_thread = length // nest.team
        teams = self.full // 4 // nest.team
        if per_thread <= _LONGEST_RUN and (
            per_thread <= 64 or not self.sizes.at_most(nest.outer.extent, teams)
        ):
            return [nest]
        if not is_single_sweep(section):
            return self._unfused(section)
        chunks = max(2, 8 * teams // self.sizes.ceiling(nest.outer.extent, step=4))
        chunk = min(max(length // chunks // nest.team, 16), _LONGEST_RUN // 2) * nest.team
        first, second = split(
            section, power_of_two_above(chunk + 1) // 2, self.sizes, self.workspace
        )
        return [bind(first), *self.plan(second)]

    def _unfused(self, section: Section) -> list[Nest]:
        return [nest for each in unfuse(section, self.workspace) for nest in self.plan(each)]

    def _widest_pack(self, section: Section) -> int:
        """16 bytes of the narrowest large tensor, but no more than 32 of the widest."""
        fastest = section.axes[-1]
        packed = [each for each in section.accesses if stride_along(each.offset, fastest) == 1]
        largest = [each for each in packed if each.axes >= set(section.axes)] or packed
        sizes = [each.dtype.itemsize for each in largest]
        return min(8, _PACK_BYTES // min(sizes), 2 * _PACK_BYTES // max(sizes)) if sizes else 1

    def _pack_width(self, section: Section) -> int:
        if not section.axes:
            return 1
        width, fastest = self._widest_pack(section), section.axes[-1]
        lengths = [fastest.extent, *by_varying_part(section.limit(fastest) or 0).values()]
        while not all(self.sizes.divides(width, length) for length in lengths):
            width //= 2
        return width

    def _bound(
        self, section: Section, elements: Sequence[Axis], walk: Axis | None = None
    ) -> tuple[Section, Axis, Axis, Axis]:
        """The section over three axes: one for teams, one for their threads, one for lanes."""
        width, lane = self._pack_width(section), Axis("lane", 1)
        if width > 1:
            fastest = section.axes[-1]
            section, packs, within = section.tiled(fastest, width, exact=True)
            lane = Axis("lane", width)
            section = section.substituted(within, lane, lane)  # type: ignore[arg-type]
            elements = [packs if a is fastest else a for a in elements]  # type: ignore[misc]
        inner = [a for a in section.axes if a in elements]
        rest = [a for a in section.axes if a not in (*inner, lane, walk)]
        section, element = section.flattened(inner, "element")
        section, outer = section.flattened(rest, "outer")
        return section, _as_axis(outer, "outer"), _as_axis(element, "element"), lane

    def _steps(self, section: Section, width: int) -> int:
        """Fewer at once where each is already many loads."""
        loaded = sum(load.dtype.itemsize for load in _data(section)) * width
        # It is bytes in flight that cover latency, so narrow packs need more steps.
        most = _STEPS if loaded >= _PACK_BYTES // 2 else 4 * _STEPS
        return max(1, min(most, power_of_two_above(8 * _PACK_BYTES // max(loaded, 1) + 1) // 2))

    def _loop(self, original: Section) -> Nest:
        moved = bytes_moved(original, self.sizes)
        if tiled := self._transposing(original):
            return replace(tiled, bytes_moved=moved)
        section, _, packs, lane = self._bound(original, original.axes)
        small = self.sizes.at_most(packs.extent, 2 * self.full)
        steps = 1 if small else self._steps(original, fixed(lane.extent))
        outer: Index = 0
        element: Index = packs
        if packs in section.axes:
            section, outer, element = section.tiled(packs, BLOCK * steps)
        axes = _as_axis(outer, "outer"), _as_axis(element, "element"), lane
        return Nest(section, *axes, BLOCK, steps, bytes_moved=moved)

    def _transposing(self, section: Section) -> Nest | None:
        rows = crossing_axis(section)
        if not rows or any(self.sizes.at_most(a.extent, 7) for a in (rows, section.axes[-1])):
            return None
        sizes = [access.dtype.itemsize for access in crossing(section, rows)[:MAX_TILES]]
        side = 32 if max(sizes) > 2 else 64
        needed = side * (side + 1) * sum(sizes)
        if needed > self.shared_left:
            return None
        self.shared_left -= needed
        section, _, columns = section.tiled(section.axes[-1], side)
        section, _, row = section.tiled(rows, side)
        assert isinstance(row, Axis)
        assert isinstance(columns, Axis)
        # The odd pitch spreads a column of the tile over all the banks.
        section = through_tiles(section, row, (side, side, side + 1))
        section, outer, element, lane = self._bound(section, [row, columns])
        return Nest(section, outer, element, lane, BLOCK, -(-fixed(element.extent) // BLOCK))

    def _room(self, section: Section, elements: int, threads: int, extra: int = 0) -> int | None:
        """How many values fit between sweeps beside a thread's share of the data, if that does."""
        registers = min(self.target.block_registers // max(threads, 2 * BLOCK), 255)
        free = registers * 4 * _DATA_SHARE / max(elements, 1) - extra
        free -= sum(load.dtype.itemsize for load in _data(section))
        if free < 0 or elements > _MAX_RESIDENT_ELEMENTS:
            return None
        sweeps, _ = plan_sweeps(section)
        keep_between(sweeps, lambda term: bool(term.axes & set(section.reduced)), _MAX_KEPT, 0)
        kept = [math_dtype(term.dtype).itemsize for sweep in sweeps for term in sweep.kept]
        return len(kept) if sum(kept) <= free else 0

    def _fitted(self, nest: Nest, original: Section, teams: Sequence[int], extra: int = 0) -> Nest:
        """With the first size of team whose registers hold all its elements, or else streaming."""
        width = fixed(nest.lane.extent)
        if self.sizes.at_most(nest.element.extent, teams[-1] * _MAX_RESIDENT_ELEMENTS // width):
            packs = self.sizes.ceiling(nest.element.extent)
            for team in teams:
                steps = max(1, -(-packs // team))
                kept = self._room(original, steps * width, team, extra)
                if kept is not None and (steps <= 2 * _STEPS or not is_single_sweep(original)):
                    moved = bytes_moved(original, self.sizes)
                    return replace(nest, team=team, steps=steps, kept=kept, bytes_moved=moved)
        team = teams[0] if is_single_sweep(original) or nest.by_columns else teams[-1]
        moved = bytes_moved(original, self.sizes, rereads=True)
        steps = self._steps(original, width)
        return replace(nest, team=team, steps=steps, streams=True, bytes_moved=moved)

    def _rows(self, original: Section) -> Nest:
        walk = original.reduced_sets[1][0] if original.kind == "mixed" else None
        section, outer, element, lane = self._bound(original, original.reduced, walk)
        team = BLOCK
        if self.sizes.at_most(element.extent, BLOCK * _STEPS):
            packs = power_of_two_above(self.sizes.ceiling(element.extent))
            # Short rows share a warp. Where rows are few, each gets all the threads it can use.
            team = max(min(packs, 8), packs // (2 if walk else _STEPS))
            if not walk and packs == 2 * _STEPS * self.target.warp_size and fixed(lane.extent) < 4:
                team = self.target.warp_size  # Too little work to pay for barriers.
            if not walk and self.sizes.at_most(outer.extent, self.full // 4 // team):
                team = packs
        teams = [size for size in (team, 2 * team, 4 * team) if size <= self.largest_team]
        columns = [each for each in original.reductions if walk in each.over]
        nest = Nest(section, outer, element, lane, team, 1, walk=walk)
        teams = [min(team, BLOCK), *teams]
        return self._fitted(nest, original, teams, sum(each.dtype.itemsize for each in columns))

    def _columns(self, original: Section) -> Nest:
        section, outer, element, lane = self._bound(original, original.reduced)
        across = 32
        if self.sizes.at_most(outer.extent, 16 * self.target.multiprocessors):
            # Narrow strips make more blocks. Columns long enough to split have enough anyway.
            across = 8 if self.sizes.at_most(element.extent, _LONGEST_RUN) else across
        if self.sizes.at_most(outer.extent, across // 2):
            across = self.sizes.ceiling(outer.extent)
        team = BLOCK // power_of_two_above(across)
        if self.sizes.at_most(element.extent, team * _STEPS):
            team = power_of_two_above(-(-self.sizes.ceiling(element.extent) // _STEPS))
        # A taller team means a narrower strip, which is worth it only to read a column once.
        teams = [team] if is_single_sweep(original) else [team, *(t for t in (16, 32) if t > team)]
        nest = Nest(section, outer, element, lane, team, 1, by_columns=True)
        return self._fitted(nest, original, teams)

    def _mixed(self, section: Section) -> list[Nest]:
        """Each team finishes its rows one by one, and keeps partial columns in registers."""
        trial = self._rows(split(section, 2, self.sizes, Workspace())[0])
        if trial.streams:
            return self._unfused(section)
        rows = self.sizes.ceiling(volume(section.parallel), step=4)
        # Whole waves: registers allow three small blocks on a multiprocessor, or one large one.
        threads = self.full * 3 // 4 if trial.team <= BLOCK else self.full
        chunk = min(max(-(-rows * trial.team // threads), 8), _LONGEST_RUN)
        first, second = split(section, chunk, self.sizes, self.workspace)
        return [self._rows(first), *self.plan(second)]
