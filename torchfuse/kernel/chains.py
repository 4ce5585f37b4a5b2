"""Rewrites of a chain that both targets use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from torchfuse.ir.chain import span
from torchfuse.ir.form import Chain
from torchfuse.ir.index import Axis
from torchfuse.ir.layout import volume
from torchfuse.ir.reducers import for_partials
from torchfuse.ir.scalar import Apply, Reduction, Scalar, reduction
from torchfuse.ir.term import Rewriter, Term, find
from torchfuse.kernel.grouping import group
from torchfuse.kernel.memory import Store
from torchfuse.kernel.section import Section
from torchfuse.kernel.stages import Workspace
from torchfuse.kernel.unrolling import unrolled_fold


def with_simple_folds(section: Section, form: Chain, most: int) -> Section:
    """Folds of up to `most` elements are spelled out, and a fold down the rows reduces only them
    and the batch: its other axes get a fold of their own.
    """

    def simplified(term: Term) -> Term:
        if not isinstance(term, Reduction):
            return term
        inner = [each for each in term.over if each in form.reduced]
        if not inner:
            return term
        down = [each for each in term.over if each not in inner]
        value: Scalar = reduction(term.op, term.values, inner, (*term.kept, *down))
        if isinstance(count := volume(inner), int) and count <= most and has_no_inner_fold(value):
            value = unrolled_fold(term, inner)
        return reduction(for_partials(term.op), [value], down, term.kept) if down else value

    def has_no_inner_fold(fold: Term) -> bool:
        """Spelling out one around another would copy that one, or take its axis away."""
        inside = find(Reduction, fold.children)
        return not isinstance(fold, Reduction) or all(span(e).isdisjoint(fold.over) for e in inside)

    def visit(term: Term) -> Term:
        match term:  # Squares cannot cancel, so their sum loses nothing by a fused multiply-add.
            case Reduction("sum", (Apply("mul", (a, b)),)) if a is b:
                term = Reduction("dot", term.values, term.over, term.kept)
        return simplified(term)

    return replace(section, stores=tuple(map(Rewriter({}, visit), section.stores)))


def in_parts(section: Section, workspace: Workspace) -> Iterator[list[Section]]:
    """The chain as stages of the other forms, which pass on whole results in the workspace."""
    stores = list(section.stores)
    while stores:
        alike: dict[tuple[tuple[Axis, ...], ...], list[Reduction]] = defaultdict(list)
        for fold in find(Reduction, stores):  # Each comes after those inside it.
            own = alike[fold.over, fold.kept]
            if {*own}.issuperset(find(Reduction, fold.values)):
                own.append(fold)
        ready = [folds for folds in alike.values() if folds]
        made = [[each for each in stores if _can_end(each, folds)] for folds in ready]
        plain = [[each] for each in stores if not find(Reduction, [each])]
        stores = [each for each in stores if not any(each in some for some in made + plain)]
        passed = {}
        for folds, own_stores in zip(ready, made, strict=True):
            for fold in (each for each in find(Reduction, stores) if each in folds):
                passed[fold] = workspace.place(fold, [a for a in section.axes if a in fold.kept])
                own_stores.append(passed[fold])
        yield side_by_side(section, made + plain)
        stores = [*map(Rewriter({fold: at.read_back() for fold, at in passed.items()}), stores)]


def _can_end(store: Store, folds: list[Reduction]) -> bool:
    """Whether the section of those folds can make it too."""
    own, first = find(Reduction, [store]), folds[0]
    fits = store.axes == {*first.kept} or (store.axes == span(first) and first.op != "dot")
    return bool(own) and {*folds}.issuperset(own) and fits


def side_by_side(chain: Section, contents: list[list[Store]]) -> list[Section]:
    """Independent sections over some of the chain's axes, one for each list of stores."""
    plain = Section(chain.axes, ())
    return [piece for stores in contents for piece in group(plain.with_stores(stores), None)]
