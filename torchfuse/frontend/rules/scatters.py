"""Rules for ops that store at loaded indices. Each gives a `Scattered`, or a formula of some."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from torchfuse.frontend.rules.lazy import Lazy, Operand, lift, replaced, where
from torchfuse.frontend.rules.movement import advanced_positions, checked_position, fill_where
from torchfuse.frontend.rules.site import Scattered, Site, reducer_for
from torchfuse.frontend.rules.table import Unsupported, rule
from torchfuse.ir.dtypes import HALVES
from torchfuse.ir.graph import External, Value
from torchfuse.ir.index import Axis, at_most, product
from torchfuse.ir.layout import coordinates, volume
from torchfuse.ir.reducers import REDUCERS
from torchfuse.ir.scalar import Checked, Load
from torchfuse.ir.term import axes_of, find
from torchfuse.targets import GpuTarget

_REDUCERS = {"add": "sum", "multiply": "prod", "amax": "max", "amin": "min", "mean": "sum"}
#: A GPU sorts the indices first, which pays only if each stands for this many elements.
_WORTH_SORTING = 8
#: From this many elements on, a pass over them costs more than a call to ATen does.
_LARGE = 1 << 15


def is_in_memory(x: Lazy, value: Callable[[str], Value]) -> bool:
    """Whether it is an input or a result of ATen, so that there is nothing to inline."""
    return isinstance(x.body, Load) and isinstance(value(x.body.buffer), External)


def _require_dense(site: Site, scatter: Scattered) -> None:
    """For the forms that pass over the whole result again, where eager visits only the places."""
    size = product(scatter.start.shape)
    is_sparse = at_most(4 * product(scatter.values.shape), size)
    is_copied = is_in_memory(scatter.start, site.value) and at_most(_LARGE, size)
    if is_sparse and is_copied and not isinstance(site.target, GpuTarget):
        raise Unsupported("it changes few elements, and fusing it would take passes over all")


def _row(scatter: Scattered) -> list[Axis]:
    """The axes along which elements share their indices."""
    chosen = axes_of(*find(Checked, scatter.place), *scatter.meeting)
    return [each for each in scatter.place if isinstance(each, Axis) and each not in chosen]


def _finished(site: Site, scatter: Scattered, include_self: bool = True) -> Scattered | Lazy:
    """`scatter.op` is still torch's name for the reduction."""
    x, is_mean = scatter.start, scatter.op == "mean"
    if 0 in scatter.values.shape:
        return x
    is_narrow = at_most(volume(_row(scatter)), _WORTH_SORTING - 1)
    if (
        isinstance(site.target, GpuTarget)
        and scatter.meeting
        and (is_narrow or scatter.op == "last")
    ):
        raise Unsupported("on a GPU, sorting its indices would cost more than fusion saves")
    if is_mean and not x.is_float:
        raise Unsupported("it takes a mean of integers")
    op = _REDUCERS.get(scatter.op, scatter.op)
    scatter = replace(scatter, op=reducer_for(op, x.dtype))
    if include_self and not is_mean:
        return scatter
    if not is_mean:
        _require_dense(site, scatter)
    if not include_self:
        identity = lift(REDUCERS[scatter.op].identity[0](x.dtype), x.dtype)
        scatter = replace(scatter, start=identity.expand(x.shape))
    count, total = _counts(site, scatter), site.intermediate(scatter).widened()
    if is_mean:
        total = total / (count + int(include_self)).to(total.dtype)
    return total if include_self else where(count.eq(0), x.widened(), total)


def _counts(site: Site, scatter: Scattered) -> Lazy:
    """How many elements reach each place. A whole row is counted once."""
    sizes = list(zip(scatter.place, scatter.start.shape, strict=True))
    row = [each for each in _row(scatter) if (each, each.extent) in sizes]
    place = tuple(0 if each in row else each for each in scatter.place)
    shape = [1 if each in row else size for each, size in sizes]
    sources = zip(coordinates(scatter.values.shape), scatter.values.shape, strict=True)
    ones = [1 if each in row else size for each, size in sources]
    dtype = torch.int32 if at_most(volume(scatter.meeting), (1 << 31) - 2) else torch.int64
    zero, one = lift(0, dtype), lift(1, dtype)
    return site.intermediate(Scattered("sum", zero.expand(shape), place, one.expand(ones)))


def _with_a_dimension(x: Lazy, *others: Any) -> list[Any]:
    if not x.rank:
        raise Unsupported("it scatters into a single number")
    return [
        each.reshape([1]) if isinstance(each, Lazy) and not each.rank else each for each in others
    ]


def _by_index(op: str, x: Lazy, dim: int, index: Lazy, new: Lazy, wraps: bool = False) -> Scattered:
    [index] = _with_a_dimension(x, index)
    dim %= x.rank
    new = new.to(x.dtype).expand(replaced(x.shape, dim, *index.shape))
    i = coordinates(new.shape)
    position = checked_position(index, [i[dim]], x.shape[dim], wraps)
    return Scattered(op, x, replaced(i, dim, position), new)


@rule("index_add")
def index_add(site: Site, x: Lazy, dim: int, index: Lazy, new: Lazy, alpha: Operand = 1) -> Any:
    new = new.widened() * lift(alpha, x.dtype).widened()
    return _finished(site, _by_index("sum", x, dim, index, new))


@rule("index_reduce")
def index_reduce(
    site: Site, x: Lazy, dim: int, index: Lazy, new: Lazy, reduce: str, include_self: bool = True
) -> Any:
    return _finished(site, _by_index(reduce, x, dim, index, new), include_self)


@rule("index_copy")
def index_copy(
    site: Site, x: Lazy, dim: int, index: Lazy, new: Operand, wraps: bool = False
) -> Any:
    if isinstance(site.traced[3], torch.Tensor) and site.traced[3].dtype != x.dtype:
        raise Unsupported("eager refuses its value if that does not fit the dtype")
    return _finished(site, _by_index("last", x, dim, index, lift(new, x.dtype), wraps))


rule("index_fill")(partial(index_copy, wraps=True))


@rule("scatter scatter_reduce")
def scatter(
    site: Site,
    x: Lazy,
    dim: int,
    index: Lazy,
    new: Operand,
    reduce: str = "last",
    include_self: bool = True,
) -> Any:
    """The index may be smaller than the other two."""
    index, new = _with_a_dimension(x, index, new)
    if 0 in index.shape:
        return x
    dim, i, new = dim % x.rank, coordinates(index.shape), lift(new, x.dtype)
    values = new.view(index.shape, lambda i: i[: new.rank])
    place = replaced(i, dim, checked_position(index, i, x.shape[dim]))
    scattered = Scattered(reduce, x, place, values)
    is_alone = all(is_in_memory(each, site.value) for each in (x, index, new))
    is_single = dim == x.rank - 1 and bool(scattered.meeting) and not _row(scattered)
    is_one_pass = include_self and reduce != "mean"
    if is_alone and is_single and is_one_pass and at_most(_LARGE, product(index.shape)):
        raise Unsupported("there is nothing to inline, and ATen runs the same loop")
    if x.dtype in HALVES and reduce != "last" and _row(scattered) and not site.on_gpu:
        _require_dense(site, scattered)
        # Eager adds whole rows in float32, and single elements in their own dtype.
        wide = Scattered(reduce, x.widened(), place, values.widened())
        result = _finished(site, wide, include_self)
        return site.intermediate(result) if isinstance(result, Scattered) else result
    return _finished(site, scattered, include_self)


rule("scatter_add")(partial(scatter, reduce="sum"))


@rule("index_put _unsafe_index_put")
def index_put(
    site: Site, x: Lazy, indices: Sequence[Lazy | None], new: Lazy, accumulate: bool = False
) -> Any:
    given = [each for each in indices if each is not None]
    if any(each.dtype == torch.bool for each in given):
        return fill_where(site, x, indices, new, accumulate)
    is_index = all(each.dtype in (torch.int32, torch.int64) for each in given)
    if not (given and is_index and len(indices) <= x.rank and new.dtype == x.dtype):
        raise Unsupported("eager may refuse its arguments")
    shape, place = advanced_positions(x, indices)
    if accumulate and new.rank > len(shape):
        raise Unsupported("eager may refuse its arguments")
    new = new.reshape(new.shape[max(0, new.rank - len(shape)) :])  # Its extra sizes are all 1.
    return _finished(
        site, Scattered("sum" if accumulate else "last", x, (*place,), new.expand(shape))
    )


@rule("embedding_dense_backward")
def embedding_backward(
    site: Site, grad: Lazy, index: Lazy, rows: Any, padding: Operand, by_frequency: bool
) -> Any:
    table, i = lift(0, site.dtype).expand(site.shape), coordinates(grad.shape)
    if 0 in grad.shape:
        return table
    place = checked_position(index, i[:-1], site.shape[0]), i[-1]
    scattered, share = Scattered("sum", table, place, grad), grad.widened()
    if by_frequency:
        count = Lazy(grad.shape, _counts(site, scattered).at([place[0], 0]))
        share = share * (1 / count.to(share.dtype))
    is_padding = index.eq(padding).view(grad.shape, lambda i: i[:-1])
    if padding != -1:
        share = where(is_padding, 0, share)
    return _finished(site, replace(scattered, values=share.to(site.dtype)))
