"""Puts a row that is made of pieces together in an array, so that its sweeps need no selects."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from torchfuse.ir.index import Axis, Clamp, Index, at_most, axis, typical
from torchfuse.ir.layout import MAX_PIECES, edge_of
from torchfuse.ir.scalar import Apply, NonNegative, Scalar
from torchfuse.ir.term import Rewriter, Term, find
from torchfuse.kernel.sweeps import depths, frontier
from torchfuse.schedule.cpu.task import CACHED_ROW, Task
from torchfuse.schedule.cpu.vectors import VectorLoop
from torchfuse.schedule.statements import Statement, Write

_MOST_ARRAYS = 3


def gathered(task: Task) -> list[Statement]:
    """The statements that fill the arrays for one row. The task reads them from then on."""
    section, lanes = task.section, task.vectors.lanes
    along = section.axes[-1]
    if task.middle or section.limit(along) or not has_clamps(section.stores, along):
        return []
    if not task.sizes.at_most(along.extent, CACHED_ROW):
        return []
    depth = depths(section.stores)

    def is_pieced(term: Term) -> bool:
        is_select = isinstance(term, Apply) and term.op == "where" and not depth[term]
        return is_select and bool(_edges(term.children[0], along)) and has_clamps([term], along)

    body: list[Statement] = []
    for term in frontier(section.stores, is_pieced)[:_MOST_ARRAYS]:
        pieces = [*pairwise([0, *sorted(_edges(term, along), key=typical), along.extent])]
        if len(pieces) > MAX_PIECES or not all(at_most(start, end) for start, end in pieces):
            continue
        # A piece's last vector spills into the next piece, which is written after it.
        held = task.hold(term, "joined", task.sizes.ceiling(along.extent) + 2 * lanes, along)
        for start, end in pieces:
            piece = axis(along.name, end - start)
            write = [Write((Rewriter({along: start + piece})(held),))]
            vectors = VectorLoop(piece if isinstance(piece, Axis) else None, end - start, lanes)
            body += vectors.each(write)
        task.read_from({term: held})
    return body


def has_clamps(roots: Sequence[Term], along: Axis) -> bool:
    return any(along in each.axes for each in find(Clamp, roots))


def _edges(term: Scalar, along: Axis) -> list[Index]:
    edges = filter(None, (edge_of(each.index) for each in find(NonNegative, [term])))
    return [*dict.fromkeys(at for whole, at in edges if whole is along)]
