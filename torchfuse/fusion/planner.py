"""Applies the merge rules to a graph, in order and to a fixed point."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch

from torchfuse.fusion import access_cost, chain_cost, cost, rules
from torchfuse.fusion.chains import Chains
from torchfuse.fusion.dependencies import Unit, contraction, in_order
from torchfuse.fusion.pattern import Kind, Pattern
from torchfuse.fusion.plan import FusionPlan, Partition, Refused
from torchfuse.fusion.refusal import Refusal
from torchfuse.fusion.state import Units
from torchfuse.ir.form import Product
from torchfuse.ir.graph import Call, Computed, Graph
from torchfuse.ir.scalar import Apply, Load
from torchfuse.options import Options
from torchfuse.targets import Costs, Target

#: How many earlier kernels a kernel is offered to, in horizontal fusion.
_CANDIDATES = 4
#: Siblings with more calls between them stay apart: merging keeps a result alive meanwhile.
_MAX_CALLS_BETWEEN_SIBLINGS = 8
#: A loop this small costs less than its launch does.
_SMALL_LOOP_POINTS = 1 << 16
#: CUDA passes at most 4096 bytes of arguments, at 8 each; the rest is left for sizes.
_MAX_ARGUMENTS = 448
_MAX_LOOPS = 96
_MAX_RECOMPUTED_VALUES = 16

Merge = Callable[[Pattern, Pattern], "Pattern | Refusal"]


def plan(graph: Graph, options: Options, targets: Mapping[torch.device, Target]) -> FusionPlan:
    planner = _Planner(graph, options, {device: each.costs for device, each in targets.items()})
    planner.merge_along_edges()
    while planner.recompute() | planner.merge_siblings():
        planner.merge_along_edges()
    planner.sink_prologues()
    planner.make_chains()
    planner.bundle_products()
    planner.bundle_small_loops()
    return planner.finish()


def _data_free(graph: Graph, costs: Mapping[torch.device, Costs]) -> set[str]:
    """Constants, ranges and masks that are cheaper to compute anywhere than to load."""
    totals: dict[str, int] = {}
    for node in graph.nodes:
        if isinstance(node, Computed) and not node.reduction and not node.overwrites:
            total = node.cost + sum(totals.get(name, 1 << 20) for name in node.reads)
            if total <= costs[node.device].free_instructions:
                totals[node.name] = total
    return set(totals) - {value.overwrites for value in graph.values.values()}


def _widens_integers(pattern: Pattern) -> bool:
    """Stored, such a value would take more bytes than its source, and halve a CPU's lanes."""
    match pattern.members[pattern.name].body:
        case Apply("cast", (Load(dtype=torch.int32),), torch.int64):
            return len(pattern.members) == 1
    return False


def _multiplies(pattern: Pattern, name: str) -> bool:
    """Whether `name` is an operand of a matrix product there, and not of its epilogue."""
    depth = pattern.form.reduced if pattern.dots and not pattern.chain else ()
    return any(not load.axes.isdisjoint(depth) for load in pattern.operands[name])


class _Planner:
    def __init__(self, graph: Graph, options: Options, costs: Mapping[torch.device, Costs]) -> None:
        self.graph = graph
        self.options = options
        self.units = Units(graph)
        self.costs = costs
        self.data_free = _data_free(graph, costs)
        #: Patterns never change, so a refusal stands until one of the two merges with another.
        self.refused: dict[tuple[Pattern, Pattern, str], Refusal] = {}
        self.awaits_chains = options.fuse_reductions

    def sink(self, producer: Pattern, consumer: Pattern) -> Pattern | Refusal:
        return rules.sink(producer, consumer, self.graph.values, self.costs[consumer.device])

    def merge_along_edges(self) -> None:
        joins = (Kind.REDUCE_TREE, Kind.REDUCE_TREE_PLUS_TRIVIAL, Kind.ANCHOR)
        while True:
            changed = self._sink_trivials()
            for kind in joins:
                changed |= self._join_neighbours(kind)
            if not (changed or self._sink_products()):
                return

    def sink_prologues(self) -> None:
        """Last, because what lies between two products is better as the first one's epilogue."""
        while self._sink_trivials(into_operands=True):
            pass

    def make_chains(self) -> None:
        if not self.awaits_chains:
            return
        chains = Chains(self.units, self.costs)
        chains.make_all()
        chains.inline_masks(self._formula)
        for pair in chains.slower:
            self.refused[(*pair, "chain")] = Refusal.CHAIN_IS_SLOWER
        self.awaits_chains = False
        self._join_neighbours(Kind.REDUCE_TREE_PLUS_TRIVIAL)
        self._sink_products()

    def _may_end_a_chain(self, pattern: Pattern) -> bool:
        """Then it waits with any epilogue that a chain cannot have, such as a rotary embedding."""
        if not (self.awaits_chains and isinstance(pattern.form, Product)):
            return False
        makers = map(self.units.maker.get, chain_cost.squares_read(pattern))
        return any(each and each.patterns for each in makers)

    def _may_start_a_chain(self, product: Unit, loop: Unit) -> bool:
        """Inlined into a loop that slices or pads it, a product could no longer be in a chain."""
        is_read_once = len(loop.pattern.operands[product.pattern.name]) == 1
        return self.awaits_chains and is_read_once and chain_cost.is_huge_square(product.pattern)

    def _sink_trivials(self, into_operands: bool = False) -> bool:
        changed = False
        for unit in reversed(self.units.ordered_kernels()):
            name, readers = unit.pattern.name, self.units.readers[unit.pattern.name]
            if unit.pattern.kind is not Kind.TRIVIAL or not readers:
                continue
            if len(readers) == 1 and name not in self.graph.required:
                [reader] = readers
                if into_operands or not _multiplies(reader.pattern, name):
                    changed |= self._try("sink", self.sink, unit, reader)
            elif self._is_not_worth_storing(unit.pattern):
                changed |= self._inline_everywhere(unit, unit.pattern)
        return changed

    def _is_not_worth_storing(self, pattern: Pattern) -> bool:
        if pattern.name in self.data_free:
            return self.data_free.issuperset(pattern.operands)
        return _widens_integers(pattern) and not (
            pattern.name in self.graph.required or self.units.touches_written_memory(pattern)
        )

    def _sink_products(self) -> bool:
        """Into a loop that could not join them, as it reads them at several indices or in part."""
        changed = False
        merge = partial(rules.sink_product, values=self.graph.values)
        for unit in self.units.ordered_kernels():
            name, readers = unit.pattern.name, self.units.readers[unit.pattern.name]
            is_bare = unit.pattern.kind is Kind.REDUCE and unit.pattern.dots
            if is_bare and len(readers) == 1 and name not in self.graph.required:
                [reader] = readers
                waits = self._may_end_a_chain(unit.pattern) or self._may_start_a_chain(unit, reader)
                if not (reader.pattern.reduces or waits):
                    changed |= self._try("sink", merge, unit, reader)
        return changed

    def _join_neighbours(self, kind: Kind) -> bool:
        changed = False
        merge = partial(rules.join, kind, values=self.graph.values)
        for consumer in self.units.ordered_kernels():
            for name in list(consumer.pattern.operands) if consumer.patterns else ():
                producer = self.units.maker.get(name)
                if (
                    producer not in (None, consumer)
                    and producer.patterns
                    and rules.merged_kind(producer.pattern, consumer.pattern) is kind
                    and not (consumer.pattern.writes and self._may_end_a_chain(producer.pattern))
                ):
                    changed |= self._try("join", merge, producer, consumer)
        return changed

    def _forbidden(self, first: Pattern, second: Pattern) -> Refusal | None:
        if not self.options.fuse_reductions and (first.reduces or second.reduces):
            return Refusal.REDUCTIONS_NOT_FUSED
        return Refusal.DEVICES_DIFFER if first.device != second.device else None

    def _try(self, attempt: str, merge: Merge, first: Unit, second: Unit) -> bool:
        key = first.pattern, second.pattern, attempt
        if key in self.refused:
            return False
        move = self._forbidden(first.pattern, second.pattern) or contraction(first, second)
        merged = move if isinstance(move, Refusal) else merge(first.pattern, second.pattern)
        if isinstance(merged, Pattern) and self._loses(first.pattern, second, merged, first):
            merged = Refusal.ACCESS_IS_SLOWER
        if isinstance(merged, Refusal):
            self.refused[key] = merged
            return False
        assert not isinstance(move, Refusal)
        self.units.merge(move, merged)
        return True

    def _loses(self, first: Pattern, second: Unit, merged: Pattern, *merging: Unit) -> bool:
        def is_stored(name: str) -> bool:
            return name in self.graph.required or not self.units.readers[name] <= {second, *merging}

        costs = self.costs[merged.device]
        return access_cost.merging_loses(first, second.pattern, merged, is_stored, costs)

    def recompute(self) -> bool:
        """Let the readers of a stored value compute it themselves, where that moves less."""
        changed = False
        for unit in self.units.ordered_kernels():
            for name in list(unit.pattern.homes) if unit.patterns else ():
                readers = self.units.readers[name]
                if name in self.graph.required or not readers:
                    continue
                if self._is_sampled(name):
                    formula = self._formula(unit.pattern, name, from_reduced=True)
                    changed |= bool(formula and self._inline_everywhere(unit, formula))
                    continue
                formula = self._widening(unit.pattern, name) or self._formula(unit.pattern, name)
                alone = sum(map(self.units.is_stored, unit.pattern.homes)) == 1
                costs = self.costs[unit.pattern.device]
                if formula and cost.recomputing_pays(formula, len(readers), alone, costs):
                    changed |= self._inline_everywhere(unit, formula)
        return changed

    def _is_sampled(self, name: str) -> bool:
        """Whether its readers look at a small part of it, as a loss does at log-probabilities."""
        loads = [load for each in self.units.readers[name] for load in each.pattern.operands[name]]
        return 16 * cost.bytes_read(loads) <= cost.bytes_in(self.graph.values[name])

    def _widening(self, pattern: Pattern, name: str) -> Pattern | None:
        """A Trivial that makes `name` from fewer bytes that `pattern` stores anyway, as a norm's
        float32 input is made from a 16-bit residual.
        """
        value = pattern.members[name]
        stored = all(each in pattern.homes and self.units.is_stored(each) for each in value.reads)
        if value.reduction or not (
            stored and 0 < cost.bytes_read(value.loads) < cost.bytes_in(value)
        ):
            return None
        formula = Pattern.of(value)
        return None if self.units.touches_written_memory(formula) else formula

    def _formula(self, pattern: Pattern, name: str, from_reduced: bool = False) -> Pattern | None:
        """A Trivial that makes `name` from the operands of `pattern`, if there is a short one.

        With `from_reduced` it may also load the pattern's reduced values, which are then stored.
        """
        reduced = {each for each, home in pattern.homes.items() if home.reduced and from_reduced}
        reduced.discard(name)
        members = {each: value for each, value in pattern.members.items() if each not in reduced}
        needed = replace(pattern, members=members).needed_for([name]).values()
        if len(needed) > _MAX_RECOMPUTED_VALUES or any(value.reduction for value in needed):
            return None
        last, *others = sorted(needed, key=lambda value: -self.graph.position[value.name])
        formula = Pattern.of(last)
        for value in others:
            if value.name not in formula.operands:
                continue
            merged = self.sink(Pattern.of(value), formula)
            if isinstance(merged, Refusal) or value.overwrites:
                return None
            formula = merged
        in_memory = all(
            operand not in self.units.maker or self.units.maker[operand].patterns != [pattern]
            for operand in formula.operands
            if operand not in reduced
        )
        return formula if in_memory and not self.units.touches_written_memory(formula) else None

    def _inline_everywhere(self, source: Unit, formula: Pattern) -> bool:
        """Into all the readers or none, so that a value is never both loaded and computed."""
        merges = []
        for reader in in_order(self.units.readers[formula.name]):
            merged = self._forbidden(formula, reader.pattern) or self.sink(formula, reader.pattern)
            if isinstance(merged, Refusal) or self._loses(formula, reader, merged):
                return False
            merges.append((reader, merged))
        for reader, merged in merges:
            self.units.inline(source, reader, merged)
        self.units.release(source, formula.name)
        return True

    def merge_siblings(self) -> bool:
        """Join kernels that sweep the same data, so that it is read once."""
        changed = False
        merge = partial(rules.join, Kind.HORIZONTAL, values=self.graph.values)
        calls_before = self._calls_before()
        sweepers: dict[str, deque[Unit]] = defaultdict(lambda: deque(maxlen=_CANDIDATES))
        for unit in self.units.ordered_kernels():
            pattern = unit.pattern
            swept = [load.buffer for load in pattern.reads if pattern.form.covers(load.axes)]
            for other in in_order({other for name in swept for other in sweepers[name]}):
                if (
                    other.patterns
                    and other.rank < unit.rank
                    and other not in unit.earlier
                    and other.pattern.points == unit.pattern.points
                    and calls_before[unit.rank] - calls_before[other.rank]
                    <= _MAX_CALLS_BETWEEN_SIBLINGS
                ):
                    changed |= self._try("siblings", merge, other, unit)
            for name in dict.fromkeys(swept):
                sweepers[name].append(unit)
        return changed

    def bundle_products(self) -> None:
        """Products of one operand share a launch, and so the pass that prepares that operand."""
        users: dict[str, deque[Unit]] = defaultdict(lambda: deque(maxlen=_CANDIDATES))
        calls_before = self._calls_before()
        for unit in self.units.ordered_kernels():
            operands = [name for name in unit.pattern.operands if _multiplies(unit.pattern, name)]
            for other in in_order({other for name in operands for other in users[name]}):
                between = calls_before[unit.rank] - calls_before[other.rank]
                if other.patterns and between <= _MAX_CALLS_BETWEEN_SIBLINGS:
                    self._add_to_bundle(other, unit)
            for name in operands:
                users[name].append(unit)

    def _calls_before(self) -> list[int]:
        """For each rank."""
        call_ranks = {unit.rank for unit in self.units.calls}
        return list(accumulate(k in call_ranks for k in range(len(self.graph.nodes))))

    def bundle_small_loops(self) -> None:
        """Independent loops share a launch if they are small, or update tensors in place."""
        bundles: deque[Unit] = deque(maxlen=_CANDIDATES)
        for unit in self.units.ordered_kernels():
            pattern = unit.pattern
            batched = "_foreach_" in str(self.graph.values[pattern.name].origin.target)
            small = pattern.points <= _SMALL_LOOP_POINTS
            if not (batched or (not pattern.reduces and (small or pattern.writes))):
                continue
            for bundle in bundles:
                if self._add_to_bundle(bundle, unit):
                    bundles.remove(bundle)
                    break
            bundles.append(unit)

    def _add_to_bundle(self, bundle: Unit, unit: Unit) -> bool:
        patterns = bundle.patterns + unit.patterns
        arguments = sum(len(each.operands) + len(each.homes) for each in patterns)
        if arguments > _MAX_ARGUMENTS or len(patterns) > _MAX_LOOPS:
            return False
        if bundle in unit.earlier or bundle.rank > unit.rank:
            return False
        move = self._forbidden(bundle.pattern, unit.pattern) or contraction(bundle, unit)
        if not isinstance(move, Refusal):
            self.units.merge(move, *patterns)
        return not isinstance(move, Refusal)

    def finish(self) -> FusionPlan:
        units: list[Partition | Call] = []
        for unit in in_order([*self.units.kernels, *self.units.calls]):
            stored = [name for each in unit.patterns for name in each.homes]
            stored = sorted(
                filter(self.units.is_stored, stored), key=self.graph.position.__getitem__
            )
            if unit.call or stored:
                units.append(unit.call or Partition(tuple(unit.patterns), tuple(stored)))
        final = {pattern: unit for unit in self.units.kernels for pattern in unit.patterns}
        refusals: dict[tuple[Pattern, Pattern, bool], Refused] = {}
        for (first, second, attempt), reason in self.refused.items():
            if first in final and final.get(second, final[first]) is not final[first]:
                key = first, second, attempt == "chain"
                refusals.setdefault(key, self._refused(first, second, reason))
        return FusionPlan(self.graph, units, list(refusals.values()))

    def _refused(self, first: Pattern, second: Pattern, reason: Refusal) -> Refused:
        passed = next((name for name in first.homes if name in second.operands), first.name)
        reader = next((v.name for v in second.members.values() if passed in v.reads), second.name)
        return Refused(self.graph.computed(passed), self.graph.computed(reader), reason)
