"""Dimension grouping: the fewest and simplest axes for a section, ordered by stride."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain, groupby, permutations

from torchfuse.ir.chain import points
from torchfuse.ir.form import Chain, Mixed, Product, Window
from torchfuse.ir.index import (
    Axis,
    Expr,
    Index,
    Quotient,
    Residue,
    Sum,
    at_most,
    axis,
    by_varying_part,
    fixed,
    stride_along,
)
from torchfuse.ir.layout import (
    MAX_PIECES,
    by_stride,
    divisions_in,
    edge_of,
    finer_axes,
    regrouping,
    stride_hint,
)
from torchfuse.ir.scalar import Load, NonNegative, Reduction
from torchfuse.ir.term import Term, axes_of, find, walk
from torchfuse.kernel.memory import Store
from torchfuse.kernel.section import Section
from torchfuse.kernel.shortcuts import with_shortcuts

_SHORT_AXIS = 16


def group(section: Section, prefer_columns: bool | None) -> list[Section]:
    section = with_shortcuts(_refined(section))
    pieces = _cut_at_regions(replace(section, is_of_window=isinstance(section.form, Window)))
    return [_oriented(_renamed(_coalesced(_ordered(_refined(p)))), prefer_columns) for p in pieces]


def _refined(section: Section) -> Section:
    """Split the axes that indices divide, so that no division is left in the loops."""
    while split := finer_axes(section.stores, section.ordered_axes):
        whole, high, low = split
        section = section.substituted(whole, high * low.extent + low, high, low)
    section = section.with_stores(section.stores)
    if section.is_chain or not divisions_in(section.stores):
        return section
    for step in regrouping(indices_in(section), section.form.groups, section.ordered_axes):
        last, new = max(step, key=section.axes.index), sorted(axes_of(*step.values()), key=str)
        axes = (new if each is last else [each] * (each not in step) for each in section.axes)
        section = section.rewritten(step, chain.from_iterable(axes))
    return section


def _free_axes(section: Section) -> list[Axis]:
    """Those whose parts can run as nests of their own."""
    reduced = {each for over in section.form.groups for each in over}
    return [
        a for a in section.axes if a not in reduced and all(a in s.axes for s in section.stores)
    ]


def _cut_at_regions(section: Section) -> list[Section]:
    """Give each side of a cat or pad its own loops, where it needs no select and no clamp.

    A piece that would only put back what is there already, in a write in place, is left out.
    """
    done: list[Section] = []
    pending = [section]
    while pending:
        piece = pending.pop()
        cuts = _cuts(piece)
        if not cuts or len(done) + len(pending) + 2 > MAX_PIECES:
            done.append(piece)
            continue
        parts = _parts(piece, min(cuts, key=piece.axes.index), cuts)
        pending += filter(None, map(_without_idle_stores, reversed(parts)))
    return done or [section]


def _parts(section: Section, whole: Axis, cuts: Mapping[Axis, list[Index]]) -> list[Section]:
    at, count = cuts[whole][0], len(cuts[whole]) + 1
    low, high = axis(whole.name, at), axis(whole.name, whole.extent - at)
    interleave = whole.extent == count <= _SHORT_AXIS or whole.extent in (3, 4)
    if interleave and _is_fastest(whole, section):
        parts = [section.substituted(whole, k) for k in range(fixed(whole.extent))]
    else:
        parts = [section.substituted(whole, *each) for each in ((low, low), (at + high, high))]
    # Equal halves often read each other's data, so they share one pass too.
    if len({each.axes for each in parts}) == 1 and len(section.stores) * len(parts) <= MAX_PIECES:
        return [replace(parts[0], stores=tuple(s for each in parts for s in each.stores))]
    return parts


def _without_idle_stores(section: Section) -> Section | None:
    stores = [s for s in section.stores if type(s) is not Store or s.value is not s.read_back()]
    if len(stores) < len(section.stores):
        section = section.with_stores(stores)
    return _refined(section) if stores else None


def _cuts(section: Section) -> dict[Axis, list[Index]]:
    """For each axis, the places at which a region ends, or a division's last whole period."""
    found: dict[Axis, dict[Index, None]] = {}
    terms = [t for t in walk(section.stores) if isinstance(t, (NonNegative, Quotient, Residue))]
    axes = _free_axes(section) if terms else []
    for term in terms:
        match term:
            case NonNegative(index) if edge := edge_of(index):
                whole, at = edge
            case Quotient(Axis() as whole, int(period)) | Residue(Axis() as whole, int(period)):
                at = whole.extent // period * period
            case _:
                continue
        # With symbolic sizes a piece may turn out empty, which does no harm.
        is_inner = whole in axes and at not in (0, whole.extent)
        if is_inner and at_most(0, at) and at_most(at, whole.extent):
            found.setdefault(whole, {})[at] = None
    return {whole: [*ats] for whole, ats in found.items() if not _selects_well(whole, section)}


def _selects_well(whole: Axis, section: Section) -> bool:
    """Whether the pieces would be slivers of a vector, and a select needs no load of its own."""
    return (
        at_most(whole.extent, _SHORT_AXIS)
        and _is_fastest(whole, section)
        and not any(each.in_place for each in section.stores)
        and {stride_along(each.offset, whole) for each in find(Load, section.stores)} - {0} == {1}
    )


def _is_fastest(whole: Axis, section: Section) -> bool:
    return len(section.axes) > 1 and all(stride_hint(s.offset, whole) == 1 for s in section.stores)


def _ordered(section: Section) -> Section:
    accesses = [(each.offset, each.dtype.itemsize) for each in reversed(section.accesses)]
    form = section.form
    if isinstance(form, Chain):
        return _chain_ordered(section, form)
    if not isinstance(form, Product):
        return replace(section, axes=tuple(by_stride(section.axes, accesses)))
    stores = [(each.offset, each.dtype.itemsize) for each in section.stores]
    axes = (*by_stride(form.parallel, stores), *by_stride(form.reduced, accesses))
    return replace(section, axes=axes)


def _chain_ordered(section: Section, form: Chain) -> Section:
    """No access has all its axes. The depth of its first large product comes last."""
    depth = max(section.reductions, key=points).over if section.reductions else ()

    def place(each: Axis) -> tuple[bool, bool, bool, int]:
        strides = (stride_hint(access.offset, each) for access in section.accesses)
        least = min(filter(None, strides), default=0)
        return each in depth, each in form.reduced, each is form.row, -least

    return replace(section, axes=tuple(sorted(section.axes, key=place)))


def indices_in(section: Section) -> list[Expr]:
    return indices_of(section.stores)


def indices_of(roots: Iterable[Term]) -> list[Expr]:
    """Every index or size that something other than a sum uses."""
    used = (
        child
        for term in walk(roots)
        if not isinstance(term, (Sum, Reduction))
        for child in term.children
    )
    return list(dict.fromkeys(each for each in used if isinstance(each, Expr)))


def _coalesced(section: Section) -> Section:
    """Merge neighbouring axes of one group that every index walks as one."""
    if section.is_chain:  # Its axes have no one order, so any two may be neighbours.
        merged = (_merged(section, *pair) for pair in permutations(section.axes, 2))
        return _coalesced(simpler) if (simpler := next(filter(None, merged), None)) else section
    for at in reversed(range(len(section.axes) - 1)):
        section = _merged(section, *section.axes[at : at + 2]) or section
    return section


def _merged(section: Section, slow: Axis, fast: Axis) -> Section | None:
    groups = [*section.form.groups, *(fold.kept for fold in section.reductions if section.is_chain)]
    if any((slow in each) != (fast in each) for each in groups) or not all(
        walks_as_one(index, slow, fast) for index in indices_in(section)
    ):
        return None
    both = Axis(fast.name, slow.extent * fast.extent)
    axes = (both if each is fast else each for each in section.axes if each is not slow)
    return section.rewritten({slow: 0, fast: both}, axes)


def walks_as_one(index: Expr, slow: Axis, fast: Axis) -> bool:
    parts = by_varying_part(index)
    multiplied = any(len(part) > 1 and (slow in part or fast in part) for part in parts)
    return not multiplied and parts.get((slow,), 0) == parts.get((fast,), 0) * fast.extent


def _renamed(section: Section) -> Section:
    """So that equal loops print equal source."""
    axes = [
        Axis(f"{'r' if each in section.form.reduced else 'p'}{k}", each.extent)
        for k, each in enumerate(section.axes)
    ]
    return section.rewritten(dict(zip(section.axes, axes, strict=True)), axes)


def _oriented(section: Section, prefer_columns: bool | None) -> Section:
    """Where groups alternate, either form needs a transpose, which stays in the indices."""
    groups = len(list(groupby(section.axes, section.form.reduced.__contains__)))
    if prefer_columns is None or groups < 3 or isinstance(section.form, (Mixed, Chain)):
        return section
    return section.along((section.form.parallel if prefer_columns else section.form.reduced)[-1])
