"""Which results are written over memory that already exists."""

from __future__ import annotations

from collections import Counter

from torchfuse.fusion.pattern import Home, Pattern
from torchfuse.fusion.plan import FusionPlan, Partition
from torchfuse.ir.graph import Graph, Value
from torchfuse.ir.index import product
from torchfuse.ir.layout import is_dense


def written_in_place(graph: Graph) -> dict[str, str]:
    """Maps the result of each write in place to the value whose memory it takes."""
    return {value.name: value.overwrites for value in graph.values.values() if value.overwrites}


def donations(plan: FusionPlan) -> dict[str, str]:
    """Maps results to operands whose memory they can take, because nothing reads those again.

    That saves an allocation, and the kernel then writes to memory that is already in cache.
    """
    graph = plan.graph
    last_reader = {
        name: unit
        for unit in plan.units
        for name in (unit.operands if isinstance(unit, Partition) else unit.reads)
    }
    sharers = Counter(value.memory for value in graph.values.values())
    # The caller keeps the graph's inputs, and gets its outputs.
    callers = {each.name for each in graph.inputs} | {each.base for each in graph.outputs.values()}
    given: dict[str, str] = {}
    for partition in plan.partitions:
        readers = Counter(name for each in partition.patterns for name in each.operands)
        for pattern in partition.patterns:
            dying = [
                value
                for value in map(graph.values.__getitem__, pattern.operands)
                if last_reader[value.name] is partition and readers[value.name] == 1
                if sharers[value.memory] == 1 and value.memory not in graph.shared_memory
                if value.name not in callers
            ]
            for name in partition.results:
                home = pattern.homes.get(name)
                if home and not home.value.overwrites:
                    donor = next((each for each in dying if _fits(each, home, pattern)), None)
                    if donor:
                        dying.remove(donor)
                        given[name] = donor.name
    return given


def _fits(donor: Value, home: Home, pattern: Pattern) -> bool:
    """Whether each element of `donor` is read only where the result's element replaces it."""
    result = home.value
    return (
        (donor.dtype, donor.device) == (result.dtype, result.device)
        and bool(result.shape)
        and product(donor.shape) == product(result.shape)
        and is_dense(donor.shape, donor.strides)
        and is_dense(result.shape, result.strides)
        and pattern.form.covers(home.kept)
        and all(load.offset == home.offset for load in pattern.operands[donor.name])
    )
