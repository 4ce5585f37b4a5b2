"""Spells out a tiny axis, such as the three channels of a picture."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import product

from torchfuse.ir.index import Axis, Index, fixed
from torchfuse.ir.reducers import REDUCERS, for_partials, identity_of
from torchfuse.ir.scalar import Reduction, Scalar, reduction
from torchfuse.ir.term import Rewriter, Term
from torchfuse.kernel.section import Section

_LONGEST, _MOST_UNROLLED_TERMS = 4, 160


def every_point(axes: Sequence[Axis]) -> list[dict[Axis, Index]]:
    """Of axes of fixed extents, with the last running fastest."""
    ranges = (range(fixed(each.extent)) for each in axes)
    return [dict(zip(axes, point, strict=True)) for point in product(*ranges)]


def unrolled_fold(fold: Reduction, axes: Sequence[Axis]) -> Scalar:
    """Its elements along those axes, combined one by one."""
    elements = (tuple(map(Rewriter(point), fold.values)) for point in every_point(axes))
    return reduce(REDUCERS[fold.op].combine, elements, identity_of(fold))[0]


def with_rows_unrolled(section: Section) -> Section | None:
    """Each point of a tiny last axis gets terms of its own, and folds over it are spelled out.

    Vectors or threads then run along the axis before it.
    """
    *slower, last = section.axes
    length = last.extent
    if not (slower and isinstance(length, int) and 0 < length <= _LONGEST):
        return None
    if section.limits or length * len(section.scalars) > _MOST_UNROLLED_TERMS:
        return None
    points = [Rewriter({last: k}) for k in range(length)]

    def spelled_out(term: Term) -> Term:
        if not (isinstance(term, Reduction) and last in term.over):
            return term
        over = [each for each in term.over if each is not last]
        elements = [tuple(map(at, term.values)) for at in points]
        if term.op in ("sum", "dot") and not over:  # Eager's sum of -0.0 is 0.0.
            elements.insert(0, identity_of(term))
        [value] = reduce(REDUCERS[term.op].combine, elements)
        return reduction(for_partials(term.op), [value], over, term.kept) if over else value

    stores = [*map(Rewriter({}, spelled_out), section.stores)]
    return section.with_stores(dict.fromkeys(at(each) for at in points for each in stores))
