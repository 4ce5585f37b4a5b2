"""The folds within a chain's rows. Neither kind needs a fold across lanes, or a packed operand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torchfuse.ir.index import Axis, Index, at_most, clamp, exact_quotient, stride_along
from torchfuse.ir.layout import stride_hint
from torchfuse.ir.reducers import combined, identity_of
from torchfuse.ir.scalar import Load, Reduction, Scalar
from torchfuse.ir.term import Rewriter, find
from torchfuse.kernel.memory import Store
from torchfuse.kernel.products import main_load
from torchfuse.schedule.cpu.chain import prefetching
from torchfuse.schedule.cpu.chain.block import Block, storing
from torchfuse.schedule.cpu.chain.runs import RUN, Runs
from torchfuse.schedule.statements import Assign, Body, Declare, Variable, Write

#: Of the first-level cache, for one run of a panel.
_PANEL_BYTES = 24 * 1024


def adding(fold: Reduction, total: Variable, element: Scalar) -> Assign:
    return Assign((total,), (combined(fold, total, element),))


def sweep(
    block: Block,
    runs: Runs,
    axes: Sequence[Axis],
    folds: Mapping[Reduction, Load],
    stores: Sequence[Store],
) -> Body:
    """One pass along `axes` that makes the stores, and leaves each fold in its place."""

    def sums(stem: str) -> dict[tuple[Reduction, int], Variable]:
        vectors = range(block.shape.width)
        return {(f, k): block.variable(stem, f.dtype) for f in folds for k in vectors}

    def cleared(variables: Mapping[tuple[Reduction, int], Variable]) -> Body:
        return [Declare(each, *identity_of(fold)) for (fold, _), each in variables.items()]

    if not axes:
        return block.each_panel(block.write(stores))
    totals, partials, run = sums("total"), sums("partial"), runs.along(axes[-1])
    step = [adding(f, each, block.vectors(*f.values)[k]) for (f, k), each in partials.items()]
    added = [adding(key[0], totals[key], each) for key, each in partials.items()]
    one_run = [*cleared(partials), *run.points([*step, *block.write(stores)]), *added]
    results = [storing(block.vectors(folds[f])[k], total) for (f, k), total in totals.items()]
    body = [*cleared(totals), *runs.loops(axes[:-1], run.each(one_run))]
    return block.each_panel([*body, *[Write(tuple(results))] * bool(results)])


def tile_axis(block: Block, fold: Reduction) -> Axis:
    """The axis whose positions share each vector of the row's operand."""
    data = shared_load(block, fold)
    return max(reversed(block.inner(fold)), key=lambda each: bool(data and each in data.axes))


def shared_load(block: Block, fold: Reduction) -> Load | None:
    """The largest that all rows use."""
    element = block.shared.resolve(*fold.values)
    inside = {*find(Load, (each for f in find(Reduction, [element]) for each in f.values))}
    loads = (each for each in find(Load, [element]) if each not in inside)
    return main_load([each for each in loads if block.row not in each.axes], fold.over)


def positions(along: Axis, height: int) -> list[Index]:
    """Of a tile that starts at `along`. A ragged one repeats the last."""
    is_even = exact_quotient(along.extent, height) is not None
    return [along + k if is_even else clamp(along + k, along.extent - 1) for k in range(height)]


def in_tiles(
    block: Block, runs: Runs, fold: Reduction, place: Load, ahead: Sequence[tuple[Load, Axis]]
) -> Body:
    """A product: vectors of rows, times single elements that are read where they lie.

    One run of a panel stays in the first-level cache while a run of tiles passes it.
    """
    along, data, height = tile_axis(block, fold), shared_load(block, fold), block.shape.height
    if at_most(along.extent, RUN) and isinstance(along.extent, int) and not runs.is_masked(along):
        height = -(-along.extent // -(-along.extent // height))
    *slower, depth = sorted(fold.over, key=lambda a: -stride_hint(data.offset, a) if data else 0)
    lies_along = data is not None and stride_along(data.offset, depth) == 1
    deep = _PANEL_BYTES // (block.shape.width * block.machine.target.vector_bytes)
    run, group = runs.along(depth, deep if lies_along else RUN), runs.along(along)
    accumulates = bool(slower) or run.number.extent != 1 or run.may_be_empty
    moves = [Rewriter({along: each}) for each in positions(along, height)]
    elements = [move(each) for move in moves for each in block.vectors(*fold.values)]
    cells = [move(each) for move in moves for each in block.vectors(place)]
    sums = [block.variable("sum", fold.dtype) for _ in cells]
    step: Body = [adding(fold, *each) for each in zip(sums, elements, strict=True)]
    results = [
        storing(cell, combined(fold, cell, total) if accumulates else total)
        for cell, total in zip(cells, sums, strict=True)
    ]
    tile: Body = [
        *prefetching.before_tile(block, ahead, run, along, height),
        *(Declare(total, *identity_of(fold)) for total in sums),
        *prefetching.along_depth(block, step, data, run, along, height),
        Write(tuple(results)),
    ]
    others = [each for each in block.inner(fold) if each is not along]
    tiles = group.each(block.each_panel(group.points(tile, height)))
    body = runs.loops([*others, *slower], run.each(tiles))
    if not accumulates:
        return body
    clear = block.write([storing(place, *identity_of(fold))])
    return [*block.each_panel(runs.loops(block.inner(fold), clear)), *body]
