"""A section is one loop nest. These are the ways to reshape its axes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from torchfuse.ir.chain import as_chain, span
from torchfuse.ir.form import Form, Scan, Scatter, classify
from torchfuse.ir.index import Axis, Expr, Index, axis, ceil_div, clamp, exact_quotient, product
from torchfuse.ir.layout import contiguous_strides, volume
from torchfuse.ir.scalar import Apply, IndexValue, Load, NonNegative, Prefix, Reduction, Scalar
from torchfuse.ir.term import Rewriter, axes_of, find, walk
from torchfuse.ir.window import is_window
from torchfuse.kernel.memory import Access, RunCopy, Store, Transpose, Update


@dataclass(frozen=True)
class Section:
    #: Slowest first. Vectors and neighbouring threads run along the last.
    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]
    #: The ragged edges of tiles: a point exists only where each position is below its limit.
    limits: tuple[tuple[Index, Index], ...] = ()
    transposes: tuple[Transpose, ...] = ()
    runs: tuple[RunCopy, ...] = ()
    #: Whether its folds may each use only some of its axes.
    is_chain: bool = False
    #: Whether it is a piece of a window, though it may be too thin for its own loads to show that.
    is_of_window: bool = False

    @cached_property
    def scalars(self) -> list[Scalar]:
        return find(Scalar, self.stores)

    @cached_property
    def reductions(self) -> list[Reduction]:
        return [each for each in self.scalars if isinstance(each, Reduction)]

    @cached_property
    def prefixes(self) -> list[Prefix]:
        return [each for each in self.scalars if isinstance(each, Prefix)]

    @cached_property
    def ordered_axes(self) -> frozenset[Axis]:
        """Those whose points must run in order, so that no pass may split them."""
        orders = (each.order for each in self.stores if isinstance(each, Update))
        return axes_of(*orders, *(each.position for each in self.prefixes))

    @cached_property
    def accesses(self) -> list[Access]:
        return [*(each for each in self.scalars if isinstance(each, Load)), *self.stores]

    @cached_property
    def form(self) -> Form:
        if self.is_chain:
            return as_chain(self.axes, [(each.offset, each.value) for each in self.stores])
        if self.ordered_axes:
            ordered = tuple(each for each in self.axes if each in self.ordered_axes)
            return (Scan if self.prefixes else Scatter)(self.axes, ordered)
        folds = self.reductions
        inside = [*walk(value for each in folds for value in each.values)]
        parallel = {*self.axes}.difference(*(each.over for each in folds))
        only_results = bool(folds) and all(store.axes == parallel for store in self.stores)
        sweeps_once = only_results and not any(isinstance(term, Reduction) for term in inside)
        has_dot = any(each.op == "dot" for each in folds)
        # A matrix product's operand may be made from its indices alone, as a triangular mask is.
        sources = (Load, IndexValue, NonNegative) if has_dot else Load
        loads = (term for term in inside if isinstance(term, Load))
        form = classify(
            self.axes,
            (each.over for each in folds),
            (term.axes for term in inside if sweeps_once and isinstance(term, sources)),
            has_dot,
            only_results and (self.is_of_window or is_window(folds[0].over, loads)),
        )
        assert form is not None, "the planner makes only patterns that have a form"
        return form

    def limit(self, along: Axis) -> Index | None:
        return dict(self.limits).get(along)

    def trips(self, along: Axis) -> Index:
        """The points along an axis: fewer than its extent in the last of some ragged tiles."""
        limit = self.limit(along)
        return along.extent if limit is None else clamp(limit, along.extent)

    def rewritten(self, changes: Mapping[Any, Any], axes: Iterable[Index]) -> Section:
        move = Rewriter(changes)
        return Section(
            tuple(each for each in axes if isinstance(each, Axis)),
            tuple(map(move, self.stores)),
            tuple((move(position), move(limit)) for position, limit in self.limits),
            tuple(map(move, self.transposes)),
            tuple(map(move, self.runs)),
            self.is_chain,
            self.is_of_window,
        )

    def substituted(self, old: Axis, index: Index, *new: Index) -> Section:
        """With `old` equal to `index`, and the axes `new` in its place."""
        at = self.axes.index(old)
        return self.rewritten({old: index}, (*self.axes[:at], *new, *self.axes[at + 1 :]))

    def with_stores(self, stores: Iterable[Store]) -> Section:
        """A section that makes these stores instead, without the axes that they do not need."""
        stores = tuple(stores)
        used = axes_of(*stores).union(*map(span, find(Reduction, stores)))
        return replace(self, axes=tuple(a for a in self.axes if a in used), stores=stores)

    def along(self, fastest: Axis) -> Section:
        return replace(self, axes=(*(a for a in self.axes if a is not fastest), fastest))

    def tiled(self, whole: Axis, size: Index, exact: bool = False) -> tuple[Section, Index, Index]:
        """Also gives the axes across and within tiles. `exact` vouches that `size` divides."""
        ragged = not exact and exact_quotient(whole.extent, size) is None
        count = ceil_div(whole.extent, size) if ragged else whole.extent // size
        across, within = axis(f"{whole}o", count), axis(f"{whole}i", size)
        limit = self.limit(whole)
        rest = replace(self, limits=tuple(each for each in self.limits if each[0] is not whole))
        section = rest.substituted(whole, across * size + within, across, within)
        if limit is not None:
            assert exact, "a ragged axis is tiled only into whole vectors"
            return (
                replace(section, limits=(*section.limits, (across, limit // size))),
                across,
                within,
            )
        edge = ((within, whole.extent - across * size),) if ragged else ()
        return replace(section, limits=section.limits + edge), across, within

    def flattened(self, axes: Sequence[Axis], name: str) -> tuple[Section, Index]:
        """One axis in the place of the last of `axes`; they become its quotients and residues."""
        if len(axes) < 2:
            return self, axes[0] if axes else 0
        flat = Axis(name, volume(axes))
        order = [flat if a is axes[-1] else a for a in self.axes if a not in axes[:-1]]
        return self.rewritten(unflattened(flat, axes), order), flat

    def __str__(self) -> str:
        """Terms that are used twice get a name: spelled out, a graph can be exponentially long."""
        uses = Counter(child for term in walk(self.stores) for child in term.children)
        lines = [f"{self.form.name} {', '.join(f'{each} < {each.extent}' for each in self.axes)}:"]
        shown: dict[Any, Any] = {}
        folds = Reduction, Prefix
        for term in walk(self.stores, lambda term: isinstance(term, Expr)):
            parts = [shown.get(child, child) for child in term.children]
            shown[term] = term.rebuild(parts) if isinstance(term, (Apply, *folds, Store)) else term
            if isinstance(term, Store):
                lines.append(f"  {shown[term]}")
            elif isinstance(term, folds) or (isinstance(term, Apply) and uses[term] > 1):
                lines.append(f"  t{len(lines)} = {shown[term]}")
                shown[term] = _Named(f"t{len(lines) - 1}", term.dtype)
        return "\n".join(lines)


@dataclass(eq=False, repr=False)
class _Named(Scalar):
    name: str
    dtype: torch.dtype

    def __str__(self) -> str:
        return self.name


def unflattened(flat: Axis, axes: Sequence[Axis]) -> dict[Axis, Index]:
    strides = contiguous_strides([each.extent for each in axes])
    index = [flat // stride % each.extent for each, stride in zip(axes, strides, strict=True)]
    return dict(zip(axes, [flat // product(a.extent for a in axes[1:]), *index[1:]], strict=False))
