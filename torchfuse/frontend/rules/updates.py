"""Finds where the new elements of a slice are made from its old ones, as in `x[a:b] += y`."""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx

from torchfuse.frontend.memory import is_aten, written
from torchfuse.frontend.rules.site import Site
from torchfuse.ir.graph import Computed
from torchfuse.ir.scalar import Load, Scalar, has_checks
from torchfuse.ir.term import Rewriter, walk
from torchfuse.torch_private import OpOverload

#: How many values deep, and how many nodes back, the search goes.
_DEPTH, _NODES = 4, 24


def with_own_element(new: Scalar, old: Scalar, own: Scalar, site: Site) -> Scalar:
    """`new` with `own` in the place of `old`, also inside the values that were made just for it."""

    def replacing(formula: Scalar, depth: int) -> Scalar:
        def inlined(term: Any) -> Any:
            value = site.value(term.buffer) if isinstance(term, Load) and depth else None
            if not (isinstance(value, Computed) and _can_move(value, site)):
                return term
            inside = replacing(value.at(term.offset)(value.body), depth - 1)
            return inside if own in walk([inside]) else term

        return Rewriter({old: own}, inlined)(formula)

    return replacing(new, _DEPTH) if isinstance(old, Load) else new


def _can_move(value: Computed, site: Site) -> bool:
    """It will also see elements outside the slice, so it must not be able to fail."""
    is_plain = not (has_checks([value.body]) or value.reduction or value.overwrites)
    return is_plain and len(value.origin.users) == 1 and _is_recent(value.origin, site)


def _is_recent(node: fx.Node, site: Site) -> bool:
    """Whether nothing writes or waits between `node` and the op of `site`."""
    for _ in range(_NODES):
        node = node.next
        is_op = isinstance(node.target, OpOverload) or isinstance(node.meta.get("val"), Tensor)
        if node.op != "call_function" or written(node) or (is_op and not is_aten(node)):
            return False
        if node is site.node:
            return True
    return False
