"""What fusion decides."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from torchfuse.fusion.pattern import Kind, Pattern
from torchfuse.fusion.refusal import Refusal
from torchfuse.fusion.tracker import Entry, Log
from torchfuse.ir.graph import Call, Computed, Graph


@dataclass(frozen=True, eq=False)
class Partition:
    """The contents of one kernel: one pattern, or several independent loops."""

    patterns: tuple[Pattern, ...]
    #: The values that it stores.
    results: tuple[str, ...]

    @property
    def kind(self) -> Kind:
        return self.patterns[0].kind if len(self.patterns) == 1 else Kind.HORIZONTAL

    @cached_property
    def members(self) -> dict[str, Computed]:
        return {name: value for each in self.patterns for name, value in each.members.items()}

    @cached_property
    def operands(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for each in self.patterns for name in each.operands))

    @property
    def roots(self) -> tuple[str, ...]:
        """The results that nothing in the partition reads."""
        read = {name for member in self.members.values() for name in member.reads}
        return tuple(name for name in self.results if name not in read)

    @cached_property
    def dominant(self) -> Computed:
        """What a report names it by: a row reduction, else a column one, else the largest root."""
        ranked = [
            ((bool(home.reduced), home.reduced == {*each.form.reduced}, each.points), home.value)
            for each in self.patterns
            for name, home in each.homes.items()
            if home.reduced or name in self.roots
        ]
        return max(ranked, key=lambda entry: entry[0])[1]

    @property
    def log(self) -> Log:
        entries = (entry for each in self.patterns for entry in each.log)
        return (*entries, Entry("return", self.results))


@dataclass(frozen=True)
class Refused:
    producer: Computed
    consumer: Computed
    reason: Refusal


@dataclass(frozen=True)
class FusionPlan:
    graph: Graph
    #: In the order they run.
    units: list[Partition | Call]
    refusals: list[Refused]

    @property
    def partitions(self) -> list[Partition]:
        return [unit for unit in self.units if isinstance(unit, Partition)]

    def __str__(self) -> str:
        return "\n".join(
            f"{unit.kind.value}: {'; '.join(map(str, unit.log))}"
            if isinstance(unit, Partition)
            else str(unit)
            for unit in self.units
        )
