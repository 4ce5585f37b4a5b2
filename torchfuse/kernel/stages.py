"""Turns a section into several that run one after the other, and pass on partial results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import torch

from torchfuse.ir.dtypes import NAMES
from torchfuse.ir.index import Axis, Index, Symbol, axis, round_up
from torchfuse.ir.layout import flatten, volume
from torchfuse.ir.reducers import state_of
from torchfuse.ir.scalar import Reduction, Scalar, reduction
from torchfuse.ir.term import Rewriter, Term, walk
from torchfuse.kernel.memory import Buffer, Role, Store
from torchfuse.kernel.section import Section
from torchfuse.kernel.size_class import SizeClass
from torchfuse.kernel.sweeps import depths, frontier

_ALIGNMENT = 16
#: How many of the CPU's threads run a call, and which of them this is.
THREADS = Symbol("threads", 1, 1)
THREAD = Axis("thread", THREADS)


class Workspace:
    """Temporary memory for one call of a kernel: a buffer for each dtype."""

    def __init__(self) -> None:
        self.sizes: dict[Buffer, Index] = {}

    def place(self, value: Scalar, axes: Sequence[Axis]) -> Store:
        """Room for `value` at each point of `axes`."""
        buffer, start = self.reserve(value.dtype, volume(axes))
        return Store(buffer, start + flatten(axes), value)

    def reserve(self, dtype: torch.dtype, size: Index) -> tuple[Buffer, Index]:
        """Also gives where the room starts."""
        buffer = Buffer(f"work_{NAMES[dtype]}", Role.WORKSPACE, dtype, 0)
        start = self.sizes.get(buffer, 0)
        self.sizes[buffer] = start + round_up(size, _ALIGNMENT)
        return buffer, start

    def reserve_for_each_thread(self, dtype: torch.dtype, size: Index) -> tuple[Buffer, Index]:
        """Also gives where the room of `THREAD` starts."""
        size = round_up(size, _ALIGNMENT)
        buffer, start = self.reserve(dtype, THREADS * size)
        return buffer, start + THREAD * size


def split(
    section: Section, chunk: int, sizes: SizeClass, workspace: Workspace
) -> tuple[Section, Section]:
    """Reduce up to `chunk` elements at a time, and then the partial results in order.

    The section has one sweep and more than `chunk` elements to reduce. If it is mixed, this is
    done to its columns alone, after `with_rows_as_one`.
    """
    across = list(section.form.groups[-1])
    while len(across) > 1 and sizes.at_most(across[-1].extent, chunk):
        chunk //= max(1, sizes.ceiling(across.pop().extent))
    whole = [each for each in section.form.groups[-1] if each not in across]
    tiled, _, within = section.tiled(across[-1], chunk)
    return in_two_steps(tiled, [*whole, within], workspace)


def with_rows_as_one(mixed: Section) -> tuple[Section, Axis]:
    """With a single axis for its columns to be reduced over, and that axis."""
    section, rows = mixed.flattened(mixed.form.groups[-1], "row")
    assert isinstance(rows, Axis)
    return section, rows


def dealt_out(
    section: Section, count: Index, turns: int, workspace: Workspace
) -> tuple[Section, Section]:
    """As `split` of a mixed section, into `count` chunks that take a row each in so many turns."""
    section, rows = with_rows_as_one(section)
    turn, chunk = Axis("turn", turns), axis("chunk", count)
    dealt = section.substituted(rows, turn * count + chunk, turn, chunk)
    if rows.extent != count * turns:
        dealt = replace(dealt, limits=(*dealt.limits, (chunk, rows.extent - turn * count)))
    return in_two_steps(dealt, [turn], workspace)


def in_two_steps(
    section: Section, first: Sequence[Index], workspace: Workspace
) -> tuple[Section, Section]:
    """Reduces along the axes `first`, and then the partial results along the others."""
    within = {each for each in section.axes if each in first}
    kept = [each for each in section.axes if each not in within]
    partials: list[Store] = []
    finished, reduced = {}, set(within)
    for fold in section.reductions:
        if within <= set(fold.over):
            state = state_of(reduction(fold.op, fold.values, within, kept))
            stores = [workspace.place(each, kept) for each in state]
            loads = [store.read_back() for store in stores]
            partials += stores
            whole = reduction(fold.op, loads, set(fold.over) - within, fold.kept)
            finished[fold] = whole if whole.over else loads[0]
            reduced.update(fold.over)
    last = [store for store in section.stores if not store.axes & reduced]
    others = (store for store in section.stores if store not in last)
    total = Section(tuple(kept), ()).with_stores(map(Rewriter(finished), last))
    return replace(section, stores=(*others, *partials)), total


def unfuse(section: Section, workspace: Workspace) -> list[Section]:
    """One section for each sweep, where rows or columns are too long or too few to stay whole."""
    stages = []
    while section.reductions:
        stage, section = _first_sweep(section, workspace)
        stages.append(stage)
    return stages + by_level(section)


def _first_sweep(section: Section, workspace: Workspace) -> tuple[Section, Section]:
    depth = depths(section.stores)
    over = next(each.over for each in section.reductions if depth[each] == 1)
    kept = [each for each in section.axes if each not in over]
    blocked: set[Term] = set()
    for term in walk(section.stores):
        other_fold = isinstance(term, Reduction) and (term.over != over or depth[term] > 1)
        if other_fold or any(child in blocked for child in term.children):
            blocked.add(term)

    def is_result(term: Term) -> bool:
        return depth[term] == 1 and term not in blocked and term.axes <= set(kept)

    now = [
        store
        for store in section.stores
        if not store.in_place and (is_result(store) or not depth[store])
        if store.axes in (set(kept), set(section.axes))
    ]
    later = [store for store in section.stores if store not in now]
    places = {term: workspace.place(term, kept) for term in frontier(later, is_result)}
    loaded = Rewriter({term: store.read_back() for term, store in places.items()})
    stage = section.with_stores([*now, *places.values()])
    return stage, section.with_stores(map(loaded, later))


def by_level(section: Section) -> list[Section]:
    """A loop for each set of axes that is stored to, so that no element is stored twice.

    Larger loops come first: in `y = x * total; total += 1`, the first reads the old total.
    """

    def level(store: Store) -> tuple[int, list[str]]:
        return -len(store.axes), sorted(map(str, store.axes))

    levels = groupby(sorted(section.stores, key=level), level)
    return [section.with_stores(stores) for _, stores in levels]


def repeats_a_write_in_place(section: Section) -> bool:
    """Whether one nest would update an element more than once.

    `total.add_(x.sum(1))` is made once for each row. If the sum is then simplified away, the
    nest is a plain loop over all of `x`, and no part of it runs once for each row.
    """
    return any(s.in_place and not section.form.visits_once(s.axes) for s in section.stores)
