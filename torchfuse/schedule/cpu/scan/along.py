"""A scan along vectors: a prefix within each, and a carry from one to the next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from torchfuse.ir.index import Axis, Index, stride_along
from torchfuse.ir.reducers import REDUCERS, State, combined, identity_of, state_of
from torchfuse.ir.scalar import Apply, Load, Prefix, Reduction, Scalar, apply, cast
from torchfuse.ir.term import Rewriter, Term
from torchfuse.kernel.memory import Store
from torchfuse.kernel.scans import prefixes_in
from torchfuse.kernel.section import Section
from torchfuse.kernel.sweeps import Sweep
from torchfuse.schedule.common import Places
from torchfuse.schedule.cpu import rows
from torchfuse.schedule.cpu.task import Machine, Nest, Task, lanes_for
from torchfuse.schedule.cpu.vectors import VectorBody, VectorLoop
from torchfuse.schedule.statements import (
    Assign,
    Below,
    Body,
    Declare,
    For,
    If,
    LaneReduce,
    Prefetch,
    Statement,
    Variable,
    Vector,
)


class _WidePrefix(Prefix):
    """Of float32, kept in float64. It takes each vector by halves, so other work has full ones."""


def nest(section: Section, machine: Machine) -> Nest:
    narrow = replace(section, stores=tuple(map(Rewriter({}, _narrowed), section.stores)))
    if lanes_for(narrow, machine.target) > lanes_for(section, machine.target):
        section = narrow
    task = Task(section, machine, ())
    capacity, rereads = rows.room_to_carry(task)
    body = [*task.each_sweep(_sweep, capacity), *task.write(task.last_stores)]
    return task.nest(body, rereads=rereads)


def _narrowed(term: Term) -> Term:
    match term:
        case Apply("cast", (Prefix(op, (Apply("cast", (x,), torch.float64),), at),), torch.float32):
            return _WidePrefix(op, (x,), at) if x.dtype == torch.float32 else term
    return term


def _sweep(task: Task, sweep: Sweep, stores: list[Store], ahead: Sequence[Load]) -> Body:
    earlier = task.sweeps[: task.sweeps.index(sweep)]
    prefixes = prefixes_in(sweep, (term for each in earlier for term in each.carried))
    if not prefixes:
        return rows.sweep_row(task, sweep, stores, ahead)
    carries = {each: _start(task, each) for each in prefixes}
    totals = {fold: _total(task, fold) for fold in sweep.reductions}

    def one_vector(_copy: int, count: Index | None) -> Body:
        places, body = task.places, list[Statement]()
        for prefix, (carry, _) in carries.items():
            # The lanes past the end come first only if the scan runs backwards.
            element = _element(task, prefix, places, count if prefix.is_backward else None)
            state, steps = _step(task, prefix, element, carry)
            places |= dict(zip(state_of(prefix), state, strict=True))
            body += steps
        for fold, (total, _) in totals.items():
            [value] = _element(task, fold, places, count)
            if total.dtype != value.dtype:
                whole = _spread(task, value, body)
                value = apply("add", _half(whole, 0), _half(whole, 1))
            body.append(Assign((total,), (combined(fold, total, value),)))
        return [*body, *task.write(map(places.resolve, stores))]

    is_backward = prefixes[0].is_backward
    loop = (
        _descending(task.vectors, one_vector, _next_row(task))
        if is_backward
        else task.vectors.loop(one_vector, ahead=ahead)
    )
    starts = [each for _, start in (*carries.values(), *totals.values()) for each in start]
    results = {fold: Variable(task.names.fresh(fold.op), fold.dtype, ()) for fold in totals}
    task.places |= results
    ends = [LaneReduce(f.op, results[f], cast(total, f.dtype)) for f, (total, _) in totals.items()]
    return [*starts, *loop, *ends]


def _total(task: Task, fold: Reduction) -> tuple[Variable, Body]:
    """A sum has one accumulator here, which would drift in float32. So it takes half vectors."""
    body = list[Statement]()
    start = _spread(task, identity_of(fold)[0], body)
    if (fold.op, fold.dtype) == ("sum", torch.float32):
        start = _spread(task, _half(start, 0), body)
    return start, body


def _spread(task: Task, value: Scalar, body: list[Statement]) -> Variable:
    """`value` as a vector, even if its lanes are all alike. It adds the declaration to `body`."""
    [vector] = _variables(task, "vector", (value,))
    body.append(Declare(vector, value))
    return vector


def _variables(task: Task, stem: str, like: State) -> tuple[Variable, ...]:
    return tuple(Variable(task.names.fresh(stem), each.dtype, (task.lane,)) for each in like)


def _element(task: Task, fold: Prefix | Reduction, places: Places, count: Index | None) -> State:
    values = zip(map(places.resolve, fold.values), identity_of(fold), strict=True)
    if count is None:
        return tuple(value for value, _ in values)
    return tuple(apply("where", Below(task.lane, count), *each) for each in values)


def _start(task: Task, prefix: Prefix) -> tuple[tuple[Variable, ...], Body]:
    """The variables that carry it from one vector to the next, and their declarations."""
    identity = identity_of(prefix)
    carry = _variables(task, "carry", identity)
    if not isinstance(prefix, _WidePrefix):
        return carry, [*map(Declare, carry, identity)]
    wide = _variables(task, "carry", (half := _half(carry[0], 0),))
    return wide, [Declare(carry[0], identity[0]), Declare(wide[0], half)]


def _half(vector: Scalar, which: int) -> Scalar:
    return cast(Apply(f"half_of<{which}>", (vector,), vector.dtype), torch.float64)


def _step(
    task: Task, prefix: Prefix, element: State, carry: tuple[Variable, ...]
) -> tuple[State, Body]:
    """The state after each lane of one vector, and the statements that make it."""
    own, lanes = _variables(task, "element", element), task.vectors.lanes
    body: list[Statement] = [*map(Declare, own, element)]
    if not isinstance(prefix, _WidePrefix):
        return _in_lanes(task, prefix, own, carry, lanes, body), body
    halves = {
        k: _in_lanes(task, prefix, (_half(own[0], k),), carry, lanes // 2, body)[0]
        for k in ((1, 0) if prefix.is_backward else (0, 1))
    }
    narrow = tuple(cast(halves[k], prefix.dtype) for k in (0, 1))
    return (Apply("join_halves", narrow, prefix.dtype),), body


def _in_lanes(
    task: Task,
    prefix: Prefix,
    state: State,
    carry: tuple[Variable, ...],
    lanes: int,
    body: list[Statement],
) -> State:
    """Adds its statements to `body`. The next vector waits for one combine, that of `carry`."""
    combine = REDUCERS[prefix.op].combine
    for level in range(lanes.bit_length() - 1):
        before = f"run_before<{-(1 << level) if prefix.is_backward else 1 << level}>"
        pairs = zip(state, identity_of(prefix), strict=True)
        state = combine(tuple(Apply(before, pair, pair[0].dtype) for pair in pairs), state)
    last = f"repeat_lane<{0 if prefix.is_backward else lanes - 1}>"
    total = tuple(Apply(last, (each,), each.dtype) for each in state)
    result = _variables(task, "prefix", state)
    body += *map(Declare, result, combine(carry, state)), Assign(carry, combine(carry, total))
    return result


def _next_row(task: Task) -> list[Load]:
    """The hardware does not foresee a walk that goes down each row and up from row to row."""
    along = task.section.axes[-1]
    return [
        Load(each.buffer, each.offset + step, each.dtype)
        for each in task.section.accesses
        for row in task.outer[-1:]
        if stride_along(each.offset, along) == 1 and (step := stride_along(each.offset, row))
    ]


def _descending(vectors: VectorLoop, body: VectorBody, ahead: Sequence[Load]) -> Body:
    along, lanes = vectors.along, vectors.lanes
    assert along is not None
    whole, rest = vectors.trips // lanes, vectors.trips % lanes
    back = Axis("back", along.extent)
    step = [*map(Prefetch, ahead), *body(0, None)]
    loop = For(back, [Vector(along, (whole - 1 - back) * lanes, step)], stop=whole)
    if rest == 0:
        return [loop]
    return [If((Below(0, rest),), [Vector(along, whole * lanes, body(0, rest), rest)]), loop]
