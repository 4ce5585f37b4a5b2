"""A product over shifted loads, as a convolution is.

The shifted operand is copied once, with its padding, and tiles then read it where it lies. The
other operand is packed in its own order, and gives the vectors.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torchfuse.ir.form import Product
from torchfuse.ir.index import Axis, product, typical
from torchfuse.ir.layout import contiguous_strides, offset_at
from torchfuse.ir.scalar import Load, Scalar
from torchfuse.ir.term import Rewriter
from torchfuse.ir.window import positions_in
from torchfuse.kernel.grouping import group
from torchfuse.kernel.memory import Store
from torchfuse.kernel.patches import Tie, patch_of, ties_in
from torchfuse.kernel.products import elements_of, following, operands_of
from torchfuse.kernel.section import Section
from torchfuse.schedule.cpu.estimates import estimate, lanes_of
from torchfuse.schedule.cpu.product import tiles
from torchfuse.schedule.cpu.product.copies import lies_along
from torchfuse.schedule.cpu.task import Machine, Pieces
from torchfuse.schedule.cpu.vectors import CACHE_LINE

_ALIASING_BYTES = 512


def schedule(section: Section, form: Product, machine: Machine) -> Pieces | None:
    ties = ties_in(section)
    moving = {each.result for each in ties}
    filters, places = sorted((form.rows, form.columns), key=lambda side: len(moving & {*side}))
    if not (ties and moving <= {*places}):
        return None
    if 2 * estimate(filters, machine) < lanes_of(section, machine):
        return None
    loops, copies = [], {}
    for operand in operands_of(elements_of(section), places, filters, form.reduced):
        held = [each for each in ties if each.holds_in(operand)]
        patch = patch_of(operand, _in_order(form, held), held, section.trips)
        axes = tuple(patch.places)
        if held and not _is_ready(patch.value, axes[-1]):
            store = _placed(patch.value, axes, machine)
            loops += group(Section(axes, (store,)), None)
            copies[operand] = Rewriter(patch.places)(store.read_back())
    section = replace(section, stores=tuple(map(Rewriter(copies), section.stores)))
    section = following(section, filters)
    return [loops, *tiles.schedule(section, machine, places, filters, streams=False)]


def _in_order(form: Product, ties: Sequence[Tie]) -> list[Axis]:
    """A copy lies along the depth's long axis: the channels, or for a weight's gradient a row."""
    axes = [*form.parallel, *form.reduced]
    if all(typical(each.tap.extent) > typical(each.result.extent) for each in ties):
        axes.sort(key=[each.result for each in ties].__contains__)
    return axes


def _is_ready(value: Scalar, last: Axis) -> bool:
    return (
        isinstance(value, Load) and lies_along(value, last) and not positions_in(value.offset)[1:]
    )


def _placed(value: Scalar, axes: Sequence[Axis], machine: Machine) -> Store:
    """A tile reads one place of many rows, which must not fall into a few sets of the cache."""
    *slower, pitch = (each.extent for each in axes)
    if isinstance(pitch, int) and pitch * value.dtype.itemsize % _ALIASING_BYTES == 0:
        pitch += CACHE_LINE // value.dtype.itemsize
    buffer, start = machine.workspace.reserve(value.dtype, product(slower) * pitch)
    return Store(buffer, start + offset_at(axes, contiguous_strides([*slower, pitch])), value)
