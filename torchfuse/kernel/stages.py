"""Turns a section into several that run one after the other, and pass on partial results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import torch

from torchfuse.ir.dtypes import NAMES
from torchfuse.ir.index import Axis, Index, ceil_div
from torchfuse.ir.layout import flatten, volume
from torchfuse.ir.scalar import Apply, Load, Reduction, Scalar, Store, reduction
from torchfuse.ir.term import Rewriter, Term, walk
from torchfuse.kernel.section import WORKSPACE, Section, is_in_place
from torchfuse.kernel.size_class import SizeClass
from torchfuse.kernel.sweeps import depths, frontier

#: The members of a paired reduction's state.
FIELDS = ("first", "second", "third")
_ALIGNMENT = 16


class Workspace:
    """Temporary memory for one call of a kernel: a buffer for each dtype."""

    def __init__(self) -> None:
        self.sizes: dict[torch.dtype, Index] = {}

    def place(self, value: Scalar, axes: Sequence[Axis]) -> tuple[Store, Load]:
        """Room for `value` at each point of `axes`."""
        start = self.sizes.get(value.dtype, 0)
        self.sizes[value.dtype] = start + ceil_div(volume(axes), _ALIGNMENT) * _ALIGNMENT
        name, offset = workspace_name(value.dtype), start + flatten(axes)
        return Store(name, offset, value), Load(name, offset, value.dtype)


def workspace_name(dtype: torch.dtype) -> str:
    return f"{WORKSPACE}_{NAMES[dtype]}"


def state_of(fold: Reduction) -> list[Scalar]:
    if len(fold.values) == 1:
        return [fold]
    return [Apply(name, (fold,), v.dtype) for name, v in zip(FIELDS, fold.values, strict=False)]


def split(
    section: Section, chunk: int, sizes: SizeClass, workspace: Workspace
) -> tuple[Section, Section]:
    """Reduce up to `chunk` elements at a time, and then the partial results in order.

    The section has one sweep and more than `chunk` elements to reduce. If it is mixed, this is
    done to its columns alone.
    """
    across = list(section.reduced_sets[-1])
    if section.kind == "mixed":
        section, rows = section.flattened(across, "row")
        across = [rows]  # type: ignore[list-item]
    else:
        while len(across) > 1 and sizes.at_most(across[-1].extent, chunk):
            chunk //= max(1, sizes.ceiling(across.pop().extent))
    over = set(section.reduced_sets[-1])
    tiled, *halves = section.tiled(across[-1], chunk)
    chunks = {*across[:-1], halves[0]}
    within = (over - set(across) | {halves[1]}) & set(tiled.axes)
    kept = [each for each in tiled.axes if each not in within]
    partials: list[Store] = []
    finished = {}
    for fold in tiled.reductions:
        if within <= set(fold.over):
            state = state_of(reduction(fold.op, fold.values, within, kept))
            stores, loads = zip(*(workspace.place(each, kept) for each in state), strict=True)
            partials += stores
            whole = reduction(fold.op, loads, chunks, fold.kept)
            finished[fold] = whole if whole.over else loads[0]
    last = [store for store in tiled.stores if not store.axes & (within | chunks)]
    first = replace(tiled, stores=(*(s for s in tiled.stores if s not in last), *partials))
    return first, Section(tuple(kept), ()).with_stores(map(Rewriter(finished), last))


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
        if not is_in_place(store) and (is_result(store) or not depth[store])
        if store.axes in (set(kept), set(section.axes))
    ]
    later = [store for store in section.stores if store not in now]
    places = {term: workspace.place(term, kept) for term in frontier(later, is_result)}
    loaded = Rewriter({term: load for term, (_, load) in places.items()})
    stage = section.with_stores([*now, *(store for store, _ in places.values())])
    return stage, section.with_stores(map(loaded, later))


def by_level(section: Section) -> list[Section]:
    """Loops that make each store once. A larger one may read what a smaller one overwrites."""

    def level(store: Store) -> tuple[int, list[str]]:
        return -len(store.axes), sorted(map(str, store.axes))

    levels = groupby(sorted(section.stores, key=level), level)
    return [section.with_stores(stores) for _, stores in levels]


def repeats_a_write_in_place(section: Section) -> bool:
    """It can come to that when simplification removes the reduction that a store stood beside."""
    everything = set(section.axes)
    levels = [everything, *(everything.difference(over) for over in section.reduced_sets)]
    return any(is_in_place(store) and store.axes not in levels for store in section.stores)
