"""Products on the CPU. The larger operand is read from where it lies, and the smaller copied."""

from __future__ import annotations

from torchfuse.ir.form import Product
from torchfuse.ir.index import Axis
from torchfuse.kernel.memory import Pairs
from torchfuse.kernel.products import elements_of, following, main_load
from torchfuse.kernel.section import Section
from torchfuse.schedule.cpu.estimates import estimate, lanes_of
from torchfuse.schedule.cpu.product import dots, pairs, shifted, tiles, tiny
from torchfuse.schedule.cpu.product.blocks import stored_side
from torchfuse.schedule.cpu.product.copies import lies_along
from torchfuse.schedule.cpu.task import Machine, Pieces

#: Rows that would fill no more vectors than this are not worth packing. The large operand then
#: gives the vectors, which run along its own side or along the depth, as it lies.
_STREAMED_VECTORS, _DOTTED_VECTORS = 1.5, 0.75
#: Against up to so many positions, a copy has so little use that more vectors are not worth it.
_DOTTED_AGAINST = {32: 2, 256: 1.5}


def schedule(section: Section, form: Product, machine: Machine) -> Pieces:
    if pieces := shifted.schedule(section, form, machine):
        return pieces
    if nest := tiny.across_lanes(section, form, machine):
        return [nest]
    small, large = sorted((form.rows, form.columns), key=lambda side: estimate(side, machine))
    section = following(section, large)
    lanes, few = lanes_of(section, machine), estimate(small, machine)
    if machine.target.has_bfloat16_dot and (paired := pairs.in_pairs(section, machine.sizes)):
        # Making a word of two weights pays only if many rows then use it.
        data = main_load(elements_of(paired), large)
        if few > _DOTTED_VECTORS * lanes or (data and isinstance(data.buffer, Pairs)):
            section = paired
    data, depth = main_load(elements_of(section), large), section.form.reduced
    if lies_along(data, large[-1]) and estimate(large, machine) >= lanes:
        if few <= _STREAMED_VECTORS * lanes:
            return tiles.schedule(section, machine, small, large, streams=True)
    elif not small or (
        few <= _dotted_vectors(section, machine, small, large) * lanes
        and lies_along(data, depth[-1])
        and estimate(depth, machine) >= 4 * lanes
    ):
        return dots.schedule(section, machine, large, small)
    vectors, singles = min(
        (small, large), (large, small), key=lambda sides: _overhead(section, machine, *sides)
    )
    return tiles.schedule(section, machine, singles, vectors, streams=False)


def _dotted_vectors(
    section: Section, machine: Machine, small: tuple[Axis, ...], large: tuple[Axis, ...]
) -> float:
    if not lies_along(main_load(elements_of(section), small), section.form.reduced[-1]):
        return _DOTTED_VECTORS
    fitting = (most for n, most in _DOTTED_AGAINST.items() if estimate(large, machine) <= n)
    return next(fitting, _DOTTED_VECTORS)


def _overhead(
    section: Section, machine: Machine, vectors: tuple[Axis, ...], singles: tuple[Axis, ...]
) -> float:
    """What tiles do beyond the arithmetic, in the time of one vector's multiply-add."""
    form, lanes, elements = section.form, lanes_of(section, machine), elements_of(section)
    width, height, depth = (estimate(each, machine) for each in (vectors, singles, form.reduced))
    is_across = lies_along(main_load(elements, vectors), vectors[-1])
    # A small operand is cheaper to pack if the copy stays in its task's cache.
    is_small = width * depth * machine.target.vector_bytes <= lanes * machine.target.cache_bytes
    stays = is_small and tiles.packs_in_task(section, machine, singles, vectors)
    idle_lanes = -width % lanes * height * depth / lanes
    packing = width * depth * ((2 if is_across else 3) - stays)
    copying = tiles.is_scattered(section, singles) * height * depth * -(-width // 96)
    turning = (vectors != stored_side(section, vectors, singles, machine)) * width * height
    return idle_lanes + packing + copying + turning
