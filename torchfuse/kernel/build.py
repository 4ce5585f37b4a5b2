"""Inlines a partition's formulas into sections, under names that repeated layers share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from torchfuse.fusion.inlining import Inliner
from torchfuse.fusion.pattern import Pattern
from torchfuse.fusion.plan import Partition
from torchfuse.ir.graph import Graph, Value, op_name
from torchfuse.ir.index import Axis, Symbol, at_most, symbols_in
from torchfuse.ir.layout import halves_of
from torchfuse.ir.term import Rewriter
from torchfuse.kernel.grouping import group
from torchfuse.kernel.memory import Buffer, Role, Store, Update
from torchfuse.kernel.section import Section
from torchfuse.kernel.size_class import SizeClass

_COMMON_SHORT_ROWS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)


@dataclass(frozen=True)
class Kernel:
    parameters: tuple[Buffer, ...]
    #: One for each pattern, with the pattern's own axes.
    ungrouped: tuple[Section, ...]
    symbols: tuple[Symbol, ...]
    ops: tuple[str, ...]
    #: The one of them that stands for it.
    dominant_op: str
    device: torch.device
    prefer_columns: bool | None

    @cached_property
    def sections(self) -> list[Section]:
        return [piece for nest in self.ungrouped for piece in group(nest, self.prefer_columns)]

    def with_short_rows_fixed(self, sizes: SizeClass) -> Kernel:
        """Loops around a short row of unknown length cost as much as its work, so the lengths
        that models favour each get a variant in which they are constants.
        """
        rows = [each.axes[-1].extent for each in self.sections if len(each.axes) > 1]
        values = {
            symbols[0]: sizes.exactly(symbols[0])
            for row in rows
            if len(symbols := symbols_in([row])) == 1 and sizes.among(row, _COMMON_SHORT_ROWS)
        }
        axes = {each for nest in self.ungrouped for each in nest.axes}
        fixed = {each: Axis(each.name, Rewriter(values)(each.extent)) for each in axes}
        if not values or any(at_most(each.extent, 1) for each in fixed.values()):
            return self
        nests = [
            nest.rewritten(values | fixed, map(fixed.__getitem__, nest.axes))
            for nest in self.ungrouped
        ]
        return replace(self, ungrouped=tuple(nests))

    def __str__(self) -> str:
        return "\n".join(map(str, self.sections))


def build_kernel(
    graph: Graph, partition: Partition, reused: Mapping[str, str], prefer_columns: bool | None
) -> tuple[Kernel, list[str]]:
    """Also gives the value for each parameter. `reused` maps a result to the memory it takes."""
    device = partition.patterns[0].device
    taken = {reused[name]: name for name in partition.results if name in reused}
    shared = {taken[name] for name in partition.operands if name in taken}
    arguments = [name for name in partition.operands if name not in taken] + [*partition.results]
    counts: Counter[str] = Counter()
    parameters = {}
    for name in arguments:
        value = graph.values[name]
        if name in partition.results:
            role, stem = (Role.IN_PLACE, "inout") if name in shared else (Role.OUTPUT, "out")
        else:
            role, stem = _role_of_operand(value, device), "in"
        parameters[name] = Buffer(f"{stem}{counts[stem]}", role, value.dtype, 0)
        counts[stem] += 1
    buffers = {name: parameters[taken.get(name, name)] for name in (*arguments, *taken)}
    nests = [_section(pattern, partition.results, buffers) for pattern in partition.patterns]
    members = sorted(partition.members.values(), key=lambda value: graph.position[value.name])
    ops = tuple(dict.fromkeys(op_name(member.origin) for member in members))
    live = tuple(nest for nest in nests if nest.stores)
    symbols = tuple(symbols_in(term for nest in live for term in (*nest.axes, *nest.stores)))
    named = ops, op_name(partition.dominant.origin)
    kernel = Kernel(tuple(parameters.values()), live, symbols, *named, device, prefer_columns)
    return kernel, arguments


def _role_of_operand(value: Value, device: torch.device) -> Role:
    if getattr(value, "by_value", False):
        return Role.NUMBER
    return Role.INPUT if value.device == device else Role.HOST_TENSOR


def _section(pattern: Pattern, results: tuple[str, ...], buffers: Mapping[str, Buffer]) -> Section:
    inliner = Inliner(pattern, buffers.__getitem__)
    stores = [Store(buffers[n], *inliner.result(n)) for n in results if n in pattern.homes]
    if value := pattern.accumulation:
        stores = [Update(s.buffer, s.offset, s.value, value.op, value.order) for s in stores]
    if pattern.chain:
        return Section(pattern.axes, (), is_chain=True).with_stores(stores)
    section = Section(tuple(pattern.memory_order), tuple(stores))
    if pattern.halved is None:
        return section
    low, high = (half[pattern.halved] for half in halves_of(pattern.halved))
    first, second = (section.substituted(pattern.halved, half, low) for half in (low, high))
    return replace(first, stores=first.stores + second.stores)
