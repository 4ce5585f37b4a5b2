"""Rules for ops that make, copy or rearrange elements. All become index arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch

from torchfuse.frontend.rules.lazy import (
    Lazy,
    Operand,
    broadcast_shape,
    lift,
    positions,
    region,
    replaced,
    where,
)
from torchfuse.frontend.rules.pointwise import masked_fill
from torchfuse.frontend.rules.site import Site, dimensions, known
from torchfuse.frontend.rules.table import Unsupported, rule
from torchfuse.frontend.rules.updates import with_own_element
from torchfuse.ir.index import Expr, Index, at_most, clamp, product
from torchfuse.ir.layout import MAX_PIECES, Shape, coordinates
from torchfuse.ir.scalar import Load, apply, checked, keeping_checks, nonnegative
from torchfuse.ir.term import Rewriter

rule("clone _to_copy lift_fresh_copy")(lambda site, x, **_: x)
rule("convert_element_type")(lambda site, x, dtype: x)
rule("copy")(lambda site, old, new, non_blocking=False: lift(new, site.dtype))
rule("zeros zeros_like new_zeros zero")(lambda site, *_, **__: lift(0, site.dtype))
rule("ones ones_like new_ones")(lambda site, *_, **__: lift(1, site.dtype))
rule("full full_like new_full fill scalar_tensor")(
    lambda site, *args, **_: lift(args[-1], site.dtype)
)
rule("eye")(lambda site, *_, **__: _diagonal(site.shape, 0, 1) & _diagonal(site.shape, 0, -1))
rule("triu")(lambda site, x, offset=0: where(_diagonal(x.shape, offset, 1), x, 0))
rule("tril")(lambda site, x, offset=0: where(_diagonal(x.shape, offset, -1), x, 0))


def _diagonal(shape: Shape, offset: Index, side: int) -> Lazy:
    return region(shape, lambda i: (i[-1] - i[-2] - offset) * side)


@rule("arange")
def arange(site: Site, *args: Any, **_: Any) -> Lazy:
    if site.dtype == torch.bool:
        raise Unsupported("eager does not count in bool")
    start, step = args[0] if len(args) > 1 else 0, args[2] if len(args) > 2 else 1
    if isinstance(start, (int, Expr)) and isinstance(step, (int, Expr)):
        return positions(site.shape, lambda i: i[0] * step + start)
    dtype = torch.float64 if site.dtype.is_floating_point else torch.int64
    return positions(site.shape, lambda i: i[0], dtype) * lift(step, dtype) + lift(start, dtype)


def _require_elements(size: Index) -> None:
    if not at_most(1, size):
        raise Unsupported("an operand may be empty")


def _placed(x: Lazy, dim: int, start: Index, size: Index) -> Lazy:
    """`x` moved to `start` in a dimension of `size`, with its ends repeated around it."""
    _require_elements(x.shape[dim])
    last = x.shape[dim] - 1
    shape = replaced(x.shape, dim, size)
    return x.view(shape, lambda i: replaced(i, dim, clamp(i[dim] - start, last)))


def _from(shape: Shape, dim: int, start: Index) -> Lazy:
    return region(shape, lambda i: i[dim] - start)


def _inserted(outside: Lazy, x: Lazy, dim: int, start: Index, size: Index) -> Lazy:
    inside = _placed(x, dim, start, size)
    before_end = where(_from(inside.shape, dim, start + x.shape[dim]), outside, inside)
    return where(_from(inside.shape, dim, start), before_end, outside)


@rule("cat")
def cat(site: Site, pieces: Sequence[Lazy], dim: int = 0) -> Lazy:
    pieces = [piece.to(site.dtype) for piece in pieces if 0 not in piece.shape]
    if len(pieces) > MAX_PIECES:  # Each piece is read through one more select.
        raise Unsupported(f"it joins more than {MAX_PIECES} tensors")
    dim %= len(site.shape)
    result, start = _placed(pieces[0], dim, 0, site.shape[dim]), pieces[0].shape[dim]
    for piece in pieces[1:]:
        placed = _placed(piece, dim, start, site.shape[dim])
        result = where(_from(site.shape, dim, start), placed, result)
        start += piece.shape[dim]
    return result


@rule("stack")
def stack(site: Site, pieces: Sequence[Lazy], dim: int = 0) -> Lazy:
    return cat(site, [piece.unsqueeze(dim) for piece in pieces], dim)


@rule("constant_pad_nd")
def pad(site: Site, x: Lazy, widths: Sequence[Index], value: Operand = 0) -> Lazy:
    filler = lift(value, site.dtype)
    if 0 in x.shape:
        return filler
    for dim, before in zip(reversed(range(x.rank)), widths[::2], strict=False):
        x = _inserted(filler, x, dim, before, site.shape[dim])
    return x


def _wrapped(position: Index, size: Index) -> Index:
    if not (at_most(0, position) or at_most(position, -1)):
        raise Unsupported("the sign of a position changes between calls")
    return position if at_most(0, position) else position + size


@rule("slice_scatter")
def slice_scatter(
    site: Site, x: Lazy, new: Lazy, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Lazy:
    dim %= x.rank
    if 0 in new.shape:
        return x
    size, new = x.shape[dim], new.to(x.dtype)
    start = clamp(_wrapped(start or 0, size), size)
    _require_elements(new.shape[dim])
    last = new.shape[dim] - 1
    old = x.view(new.shape, lambda i: replaced(i, dim, start + i[dim] * step)).body
    # What `new` takes from the slice that it replaces is read at the result's own index. Then the
    # result can take the memory of `x`, and a chain of such writes needs each of them only once.
    own = Load("own element", 0, x.dtype)
    formula = with_own_element(new.body, old, own, site)
    if formula is own:
        return x
    i = coordinates(x.shape)
    at, gap = i[dim] // step - start // step, i[dim] % step - start % step
    moved = Lazy(new.shape, formula).at(replaced(i, dim, clamp(at, last)))
    inside = reduce(partial(apply, "bit_and"), map(nonnegative, (at, last - at, gap, -gap)))
    return Lazy(x.shape, apply("where", inside, Rewriter({own: x.body})(moved), x.body))


@rule("select_scatter")
def select_scatter(site: Site, x: Lazy, new: Lazy, dim: int, index: Index) -> Lazy:
    return slice_scatter(site, x, new.unsqueeze(dim), dim, index)


def _into_zeros(scatter: Any, site: Site, grad: Lazy, shape: Any, *place: Any) -> Lazy:
    return scatter(site, lift(0, site.dtype).expand(site.shape), grad, *place)


rule("slice_backward")(partial(_into_zeros, slice_scatter))
rule("select_backward")(partial(_into_zeros, select_scatter))


@rule("diagonal_backward")
def diagonal_backward(
    site: Site, grad: Lazy, shape: Any, offset: Index, first: int, second: int
) -> Lazy:
    if 0 in grad.shape:
        return lift(0, site.dtype)
    first, second = (dim % len(site.shape) for dim in (first, second))
    along = first if known(offset, "offset") >= 0 else second

    def source(i: Shape) -> list[Index]:
        others = [each for dim, each in enumerate(i) if dim not in (first, second)]
        return [*others, clamp(i[along], grad.shape[-1] - 1)]

    above = region(site.shape, lambda i: i[second] - i[first] - offset)
    below = region(site.shape, lambda i: i[first] - i[second] + offset)
    return where(above & below, grad.view(site.shape, source), 0)


@rule("flip")
def flip(site: Site, x: Lazy, dims: Sequence[int]) -> Lazy:
    flipped = dimensions(x, dims) if dims else []
    return x.view(
        x.shape, lambda i: [x.shape[k] - 1 - at if k in flipped else at for k, at in enumerate(i)]
    )


@rule("roll")
def roll(site: Site, x: Lazy, shifts: Sequence[Index], dims: Sequence[int] = ()) -> Lazy:
    if not dims or not x.rank:
        return roll(site, x.reshape([product(x.shape)]), shifts, [0]).reshape(x.shape)
    for distance, dim in zip(shifts, [each % x.rank for each in dims], strict=True):
        size = x.shape[dim]
        shift = distance % size
        wrapped = _placed(x, dim, shift - size, size)
        x = where(_from(x.shape, dim, shift), _placed(x, dim, shift, size), wrapped)
    return x


@rule("repeat")
def repeat(site: Site, x: Lazy, times: Sequence[Index]) -> Lazy:
    extra = len(times) - x.rank
    return x.view(site.shape, lambda i: [at % n for at, n in zip(i[extra:], x.shape, strict=True)])


def _lookup(site: Site, x: Lazy, index: Sequence[Index]) -> Lazy:
    return Lazy(site.shape, keeping_checks(x.at(index), index))


def checked_position(index: Lazy, at: Sequence[Index], size: Index, wraps: bool = False) -> Index:
    _require_elements(size)
    index = index.to(torch.int64)
    return checked((where(index < 0, index + size, index) if wraps else index).at(at), size)


@rule("embedding")
def embedding(site: Site, table: Lazy, index: Lazy, *_: Any) -> Lazy:
    i = coordinates(site.shape)
    return _lookup(site, table, [checked_position(index, i[:-1], table.shape[0]), i[-1]])


def _at_least_1d(x: Lazy) -> Lazy:
    return x if x.rank else x.reshape([1])


@rule("gather")
def gather(site: Site, x: Lazy, dim: int, index: Lazy, sparse_grad: bool = False) -> Lazy:
    x, i = _at_least_1d(x), coordinates(site.shape) or (0,)
    dim %= x.rank
    return _lookup(
        site, x, replaced(i, dim, checked_position(_at_least_1d(index), i, x.shape[dim]))
    )


@rule("index_select")
def index_select(site: Site, x: Lazy, dim: int, index: Lazy) -> Lazy:
    x, i = _at_least_1d(x), coordinates(site.shape) or (0,)
    dim %= x.rank
    position = checked_position(_at_least_1d(index), [i[dim]], x.shape[dim])
    return _lookup(site, x, replaced(i, dim, position))


def advanced_positions(x: Lazy, indices: Sequence[Lazy | None]) -> tuple[Shape, list[Index]]:
    """The shape of `x[indices]`, and where in `x` its element is."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise Unsupported("the shape of a mask's selection depends on data")
    shared = broadcast_shape(*given.values())
    # The indexed dimensions stay in place if they are neighbours, and otherwise come first.
    first = min(given) if max(given) - min(given) < len(given) else 0
    rest = [size for dim, size in enumerate(x.shape) if dim not in given]
    i = coordinates(shape := (*rest[:first], *shared, *rest[first:]))
    at, others = i[first : first + len(shared)], iter(i[:first] + i[first + len(shared) :])
    return shape, [
        checked_position(given[dim].expand(shared), at, size, wraps=True)
        if dim in given
        else next(others)
        for dim, size in enumerate(x.shape)
    ]


@rule("index.Tensor _unsafe_index.Tensor")
def advanced_index(site: Site, x: Lazy, indices: Sequence[Lazy | None]) -> Lazy:
    shape, index = advanced_positions(x, indices)
    return Lazy(shape, keeping_checks(x.at(index), index))


def fill_where(site: Site, x: Lazy, indices: Any, value: Lazy, accumulate: bool) -> Lazy:
    """`x[mask] = number`."""
    mask, *others = indices
    if others or accumulate or mask is None or mask.dtype != torch.bool or value.rank:
        raise Unsupported("it scatters")
    return masked_fill(site, x, mask.view(x.shape, lambda i: i[: mask.rank]), value)
