"""Rules for matrix products. Each is a `dot` reduction, unless the library runs it faster."""

from __future__ import annotations

from typing import Any

import torch

from torchfuse.frontend.rules.lazy import Lazy
from torchfuse.frontend.rules.library import Dimensions, reason_for_library
from torchfuse.frontend.rules.site import Site, known
from torchfuse.frontend.rules.table import Unsupported, rule
from torchfuse.ir.dtypes import math_dtype
from torchfuse.ir.index import product


def _product(
    site: Site, a: Lazy, b: Lazy, addend: Lazy | None = None, beta: Any = 1, alpha: Any = 1
) -> Lazy:
    """Of `[..., rows, depth]` and a vector or `[..., depth, columns]`. It rounds once, at the end.

    A batch that the result lacks is summed too.
    """
    beta, alpha = known(beta, "beta"), known(alpha, "alpha")
    if alpha == 0:
        raise Unsupported("with alpha=0, it is the library that decides whether a NaN counts")
    *batch, rows, depth = a.shape
    is_vector = b.rank == 1
    columns = 1 if is_vector else b.shape[-1]
    size = Dimensions(product(batch), rows, columns, depth)
    if reason := reason_for_library(size, a.dtype, site.product_target):
        raise Unsupported(reason)
    # Narrow integers wrap to the same result, whether they do so at each step or at the end.
    wide = math_dtype(site.dtype) if a.is_float or site.dtype.itemsize > 4 else torch.int32
    if not is_vector:
        shape = (*batch, rows, columns, depth)
        a = a.view(shape, lambda i: (*i[:-2], i[-1]))
        b = b.view(shape, lambda i: (*i[:-3], i[-1], i[-2]))
    summed = [*range(a.rank - 1 - len(site.shape)), a.rank - 1]

    def finish(total: Lazy) -> Lazy:
        total = total * alpha
        if addend is not None and beta != 0:
            total = total + addend.to(wide) * beta
        return total.to(site.dtype)

    return site.reduce("dot", a.to(wide) * b.to(wide), summed, keepdim=False, then=finish)


rule("mm.default bmm.default mv.default _int_mm.default")(_product)


@rule("addmm.default baddbmm.default addbmm.default addmv.default")
def add_product(site: Site, addend: Lazy, a: Lazy, b: Lazy, **scales: Any) -> Lazy:
    return _product(site, a, b, addend, **scales)
