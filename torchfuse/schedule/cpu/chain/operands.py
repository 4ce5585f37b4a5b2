"""Copies and tables that all rows share, made once in a stage before the blocks."""

from __future__ import annotations

import torch

from torchfuse.ir.chain import in_terms_of_distance
from torchfuse.ir.index import Axis, Index, stride_along
from torchfuse.ir.layout import is_dense, stride_hint
from torchfuse.ir.scalar import Checked, IndexValue, Load, Reduction, Scalar, total_cost
from torchfuse.ir.term import Rewriter, Term, find
from torchfuse.kernel.memory import Store
from torchfuse.kernel.products import main_load
from torchfuse.kernel.section import Section
from torchfuse.kernel.sweeps import frontier
from torchfuse.schedule.cpu.chain.block import Block
from torchfuse.schedule.cpu.chain.turns import has_folds
from torchfuse.schedule.cpu.estimates import estimate

#: Each block would run these instructions on single elements.
_CHEAP_PROLOGUE = 4
#: Up to this cost, computing a vector takes no longer than to load it from a table.
_CHEAP_DISTANCE = 6
#: Rows that lie far apart fall into few sets of the cache. A copy pays from this many blocks on.
_MANY_BLOCKS = 6


def shared_copies(section: Section, block: Block) -> dict[Scalar, Store]:
    """An operand is read where it lies, unless it has a prologue or lies scattered."""

    def is_shared(term: Term) -> bool:
        return isinstance(term, Reduction) or block.row not in term.axes

    copies = {}
    for fold in section.reductions:
        is_product = block.row in fold.kept and bool(block.inner(fold))
        for term in frontier(fold.values, is_shared):
            data = main_load([term], block.inner(term))
            if isinstance(term, Reduction) or data is None or term in copies:
                continue
            if total_cost([term]) > _CHEAP_PROLOGUE or (is_product and not _is_ready(term, block)):
                inner = sorted(block.inner(term), key=lambda a: -stride_hint(data.offset, a))
                axes = [*(each for each in block.form.batch if each in term.axes), *inner]
                copies[term] = block.machine.workspace.place(term, axes)
    return copies


def tables(section: Section, block: Block) -> dict[Scalar, tuple[Section, Load]]:
    """A costly term of only the distance from row to column, as a relative bias is, is tabulated.

    Gives the section that fills each table, and the load that reads it, along the rows.
    """
    row, found = block.row, {}

    def by_distance(term: Term) -> tuple[Scalar, Axis, Index] | None:
        if not (isinstance(term, Scalar) and row in term.axes and len(block.inner(term)) == 1):
            return None
        [column] = block.inner(term)
        distance = Axis("distance", row.extent + column.extent - 1)
        at = row - column + column.extent - 1
        entry = None if has_folds(term) else in_terms_of_distance(term, row, column, distance)
        return (entry, distance, at) if entry else None

    for term in frontier(section.stores, lambda each: by_distance(each) is not None):
        tabulated = by_distance(term)
        # A load at a computed index goes lane by lane, and so does a cast from int64 on AVX2.
        is_wide = any(each.dtype == torch.int64 for each in find(IndexValue, [term]))
        if tabulated and (is_wide or find(Checked, [term]) or total_cost([term]) > _CHEAP_DISTANCE):
            entry, distance, at = tabulated
            axes = (*(each for each in block.form.batch if each in entry.axes), distance)
            store = block.machine.workspace.place(entry, axes)
            found[term] = Section(axes, (store,)), Rewriter({distance: at})(store.read_back())
    return found


def _is_ready(term: Scalar, block: Block) -> bool:
    if not isinstance(term, Load):
        return False
    axes = block.inner(term)
    strides = tuple(stride_along(term.offset, each) or 0 for each in axes)
    users = [block.row, *(each for each in block.form.batch if each not in term.axes)]
    is_brief = estimate(users, block.machine) < _MANY_BLOCKS * block.shape.rows
    return is_brief or is_dense(tuple(each.extent for each in axes), strides)
