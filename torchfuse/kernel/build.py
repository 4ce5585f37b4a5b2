"""Inlines a partition's formulas into sections, under names that repeated layers share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from torchfuse.fusion.pattern import Pattern
from torchfuse.fusion.plan import Partition
from torchfuse.ir.graph import Graph, Value, op_name
from torchfuse.ir.index import Axis, Symbol, at_most, symbols_in
from torchfuse.ir.layout import halves_of
from torchfuse.ir.scalar import Load, Scalar, keeping_checks
from torchfuse.ir.term import Rewriter, Term
from torchfuse.kernel.grouping import group
from torchfuse.kernel.memory import Buffer, Role, Store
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
    return Kernel(tuple(parameters.values()), live, symbols, ops, device, prefer_columns), arguments


def _role_of_operand(value: Value, device: torch.device) -> Role:
    if getattr(value, "by_value", False):
        return Role.NUMBER
    return Role.INPUT if value.device == device else Role.HOST_TENSOR


def _section(pattern: Pattern, results: tuple[str, ...], buffers: Mapping[str, Buffer]) -> Section:
    inline = _Inliner(pattern, buffers)
    stores = [
        Store(buffers[name], inline(home.offset), inline(Load(name, home.offset, home.value.dtype)))
        for name in results
        if (home := pattern.homes.get(name))
    ]
    section = Section(tuple(pattern.memory_order), tuple(stores))
    if pattern.halved is None:
        return section
    low, high = (half[pattern.halved] for half in halves_of(pattern.halved))
    first, second = (section.substituted(pattern.halved, half, low) for half in (low, high))
    return replace(first, stores=first.stores + second.stores)


class _Inliner:
    """Replaces each load of a member by its formula, once for each index it is needed at."""

    def __init__(self, pattern: Pattern, buffers: Mapping[str, Buffer]) -> None:
        self._pattern = pattern
        self._buffers = buffers
        self._formulas: dict[Term, Scalar] = {}
        self._done: dict[Term, Any] = {}

    def __call__(self, root: Any) -> Any:
        if not isinstance(root, Term):
            return root
        done = self._done
        stack: list[Any] = [root]
        while stack:
            term = stack[-1]
            inlined = isinstance(term, Load) and term.buffer in self._pattern.members
            parts = [self._formula(term)] if inlined else term.children
            if missing := [part for part in parts if isinstance(part, Term) and part not in done]:
                stack += missing
                continue
            new = [done.get(part, part) for part in parts]
            if inlined:
                done[term] = new[0]
            elif isinstance(term, Load):
                done[term] = Load(self._buffers[term.buffer], new[0], term.dtype)
            else:
                done[term] = term if new == list(parts) else term.rebuild(new)
            stack.pop()
        return done[root]

    def _formula(self, load: Load) -> Scalar:
        if load not in self._formulas:
            value, home = self._pattern.members[load.buffer], self._pattern.homes.get(load.buffer)
            if home and (value.reduction or home.offset == load.offset):
                move = Rewriter(dict(zip(value.axes, home.index, strict=True)))
            else:
                move = value.at(load.offset)
            self._formulas[load] = keeping_checks(move(value.body), [load.offset])
        return self._formulas[load]
