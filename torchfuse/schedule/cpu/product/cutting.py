"""Cuts a product's axes into blocks, and its depth into parts for several threads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torchfuse.ir.index import Axis, Index, clamp, exact_quotient, fixed, product
from torchfuse.ir.layout import volume
from torchfuse.ir.reducers import for_partials
from torchfuse.ir.scalar import reduction
from torchfuse.ir.term import Rewriter, axes_of
from torchfuse.kernel.section import Section
from torchfuse.schedule.cpu.estimates import class_bound, estimate
from torchfuse.schedule.cpu.task import Machine

#: With fewer blocks of results than this, a long depth is shared between threads too.
_ENOUGH_TASKS = 8
#: The multiplications, and the depth, that make a part worth a task and sums of its own.
_PART_POINTS, _PART_DEPTH = 1 << 16, 128
_MOST_PARTS = 32


@dataclass(frozen=True)
class Cut:
    """How to cut a group of axes: into blocks of at most `most` points, in multiples of `unit`."""

    axes: tuple[Axis, ...]
    most: int
    unit: int


@dataclass(frozen=True)
class Block:
    """The part of a product's rows, columns or depth that a task works on at once."""

    axes: tuple[Axis, ...]
    #: Counts through the points of `axes`.
    position: Axis
    #: The points in this block, and in all the blocks that lie end to end with it.
    count: Index
    whole: Index
    #: The axes that tell its blocks apart.
    across: tuple[Axis, ...]

    @property
    def size(self) -> int:
        return fixed(self.position.extent)

    @property
    def room(self) -> Index:
        """The positions that a copy of this block needs room for."""
        return clamp(self.whole, self.size)

    def is_multiple_of(self, unit: int) -> bool:
        return self.size % unit == 0 and exact_quotient(self.whole, unit) is not None

    def tiles(self, length: int, name: str) -> tuple[Axis, list[Index]]:
        """An axis across tiles, and the positions in one."""
        tile = Axis(name, -(-self.size // length))
        others = (self.held(tile * length + k, length) for k in range(1, length))
        return tile, [tile * length, *others]

    def held(self, position: Index, length: int) -> Index:
        """A position in a tile of that length. A ragged tile repeats the block's last."""
        return position if self.is_multiple_of(length) else clamp(position, self.count - 1)


def in_blocks(
    section: Section, cut: Cut, name: str, machine: Machine, flatten: bool = False
) -> tuple[Section, Block]:
    """A block holds the fastest axes that fit, and a part of the next.

    Axes are renamed for their part in the product, so that siblings can share a copy of an operand.
    """
    old: Sequence[Axis] = cut.axes
    if flatten:
        section, flat = section.flattened(old, "flat")
        old = [*axes_of(flat)]
    names = {each: Axis(f"{name}{k}", each.extent) for k, each in enumerate(old)}
    others = {*section.axes} - {*old}
    section = section.rewritten(names, (names.get(each, each) for each in section.axes))
    inner: tuple[Axis, ...] = ()
    whole: Index = 1
    for each in reversed(names.values()):
        points = fixed(whole)
        if cut.most < 2 * points:
            break
        whole *= each.extent
        if not (isinstance(whole, int) and whole <= cut.most):
            unit = cut.unit // math.gcd(cut.unit, points)
            section, within = _tiled(section, each, cut.most // points, unit, machine)
            inner = (within, *inner)
            break
        inner = (each, *inner)
    across = tuple(each for each in section.axes if each not in (*others, *inner))
    position, count = Axis(f"{name}_at", volume(inner)), product(map(section.trips, inner))
    return section, Block(inner, position, count, whole, across)


def _tiled(
    section: Section, whole: Axis, most: int, unit: int, machine: Machine
) -> tuple[Section, Axis]:
    unit = unit if unit <= most else 1
    size, is_only = most // unit * unit, False
    if isinstance(whole.extent, int):  # Of even size, so that the last is not a sliver.
        size = -(-whole.extent // (-(-whole.extent // size) * unit)) * unit
    elif (bound := class_bound(whole.extent, machine)) and bound <= most:
        size, is_only = bound, True
    section, across, within = section.tiled(whole, size)
    assert isinstance(within, Axis)
    if is_only and isinstance(across, Axis):
        section = section.substituted(across, 0)
    return section, within


def in_parts(
    section: Section, sides: Sequence[Cut], depth: Cut, machine: Machine
) -> tuple[Axis, Section, list[Section]]:
    """An axis across parts of the depth, a section that sums one, and one that adds them up."""
    batch = [each for each in section.form.parallel if all(each not in s.axes for s in sides)]
    *blocks, runs = (-(-estimate(each.axes, machine) // each.most) for each in (*sides, depth))
    tasks = math.prod(blocks) * estimate(batch, machine)
    worth = estimate(section.axes, machine) // (tasks * _PART_POINTS)
    most = min(runs, worth, estimate(depth.axes, machine) // _PART_DEPTH, _MOST_PARTS // tasks)
    if tasks >= _ENOUGH_TASKS or most < 2:
        return Axis("part", 1), section, []
    part = Axis("part", 1 << most.bit_length() - 1)
    axes = (part, *section.form.parallel)
    partials = {fold: machine.workspace.place(fold, axes) for fold in section.reductions}
    finished = {
        fold: reduction(for_partials(fold.op), [store.read_back()], [part], fold.kept)
        for fold, store in partials.items()
    }
    total = Section(axes, tuple(map(Rewriter(finished), section.stores)))
    return part, replace(section, stores=tuple(partials.values())), [total]
