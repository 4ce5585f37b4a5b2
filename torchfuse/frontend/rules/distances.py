"""Rules for `cdist`. Each is a reduction whose operands miss an axis, as a product's do."""

from __future__ import annotations

import math
from collections.abc import Callable

from torchfuse.frontend.rules.arithmetic import power_by_number
from torchfuse.frontend.rules.lazy import Lazy, call, lift, where
from torchfuse.frontend.rules.library import Dimensions, reason_for_library_distances
from torchfuse.frontend.rules.site import Site
from torchfuse.frontend.rules.table import Unsupported, rule
from torchfuse.ir.index import at_most, product

#: Up to this depth, subtracting the points costs no more than adding their norms to a product.
_SHALLOW = 4


@rule("_cdist_forward")
def distances(site: Site, x: Lazy, y: Lazy, p: float, compute_mode: int | None = None) -> Lazy:
    x, y = _paired(x.widened(), y.widened())
    gap = x - y

    def fold(op: str, term: Lazy, then: Callable[[Lazy], Lazy] = lambda total: total) -> Lazy:
        return site.reduce(op, term, [term.rank - 1], keepdim=False, then=then)

    if p == 0:
        return fold("sum", call("minimum", call("ceil", abs(gap)), 1))  # NaN stays NaN.
    if p == math.inf:  # Eager passes over a NaN.
        largest = fold("peak", where(abs(gap) > 0, abs(gap), 0))
        return call("maximum", largest, 0)
    if p == 2:
        return call("sqrt", fold("dot", gap * gap))
    return _power(fold("sum", _power(abs(gap), p)), 1 / p)


@rule("_euclidean_dist")
def euclidean_distances(site: Site, x: Lazy, y: Lazy) -> Lazy:
    """From the product of the points and their norms, which loses digits as it does in eager."""
    *batch, rows, columns = site.shape
    size = Dimensions(product(batch), rows, columns, x.shape[-1])
    if reason := reason_for_library_distances(size, site.dtype, site.product_target):
        raise Unsupported(reason)
    if at_most(size.depth, _SHALLOW):
        return distances(site, x, y, 2)
    x, y = _paired(x.widened(), y.widened())
    x_norm, y_norm, cross = (
        site.reduce(op, term, [term.rank - 1], keepdim=False)
        for op, term in (("sum", x * x), ("sum", y * y), ("dot", x * y))
    )
    return call("sqrt", call("maximum", call("multiply_add", cross, -2, x_norm) + y_norm, 0))


@rule("_cdist_backward")
def distances_backward(site: Site, grad: Lazy, x: Lazy, y: Lazy, p: float, distance: Lazy) -> Lazy:
    """The gradient of `x`. A pair of equal points adds nothing to it."""
    if p == 0 or 0 in grad.shape:
        return lift(0, site.dtype)
    x, y = _paired(x, y)
    gap = x - y
    if p not in (1, math.inf):
        grad = site.intermediate(where(distance.eq(0), 0, grad / _power(distance, p - 1)))
    if p == math.inf:
        excess = abs(gap) - distance.unsqueeze(-1)
        slope = where(excess < 0, 0, _sign(gap) + excess)  # An infinite gap gives NaN.
    elif p == 1:
        slope = _sign(gap)
    elif p < 2:
        slope = where(gap.eq(0), 0, call("copysign", _power(abs(gap), p - 1), gap))
    else:
        slope = gap * _power(abs(gap), p - 2)
    return site.reduce("dot", grad.unsqueeze(-1) * slope, [gap.rank - 2], keepdim=False)


def _paired(x: Lazy, y: Lazy) -> tuple[Lazy, Lazy]:
    """As `[..., rows, 1, depth]` and `[..., 1, columns, depth]`."""
    return x.unsqueeze(-2), y.unsqueeze(-3)


def _power(x: Lazy, exponent: float) -> Lazy:
    return power_by_number(x, lift(exponent, x.dtype))


def _sign(x: Lazy) -> Lazy:
    """It keeps a NaN."""
    return where(abs(x) > 0, call("copysign", 1, x), x)
