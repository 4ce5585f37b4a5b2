"""How many rows a block of a chain takes, and how they fill the registers."""

from __future__ import annotations

from torchfuse.ir.chain import operand_loads, points
from torchfuse.ir.form import Chain
from torchfuse.ir.index import Axis
from torchfuse.ir.scalar import Apply, Load, Reduction
from torchfuse.kernel.section import Section
from torchfuse.schedule.cpu.chain.block import Shape
from torchfuse.schedule.cpu.estimates import estimate
from torchfuse.schedule.cpu.task import Machine

#: For a tile of that many vectors, roughly its share of the arithmetic peak.
_PACE = {1: 0.75, 2: 0.98, 3: 1.0, 4: 1.0}
_HEIGHTS = (8, 6, 4, 3, 2)
#: The planner takes symbolic rows to be many. With no batch, fewer vectors of them make few tasks.
_LEAST_VECTORS = 24
#: Blocks get no taller once there would be fewer tasks than this, or more scratch.
_ENOUGH_TASKS, _MOST_SCRATCH = 16, 8 << 20


def shape_of(section: Section, form: Chain, row: Axis, machine: Machine) -> Shape | None:
    """None if the rows would not fill a vector, or turn out too few to share between threads."""
    folds, target = section.reductions, machine.target
    itemsize = max(4, max(folds, key=points).dtype.itemsize)
    lanes = target.vector_bytes // itemsize
    least = lanes if form.batch or isinstance(row.extent, int) else _LEAST_VECTORS * lanes
    rows = machine.sizes.floor(row.extent, least, max(least, 6 * lanes), 96 * lanes)
    if rows < least:
        return None

    def time(width: int, panels: int = 1) -> float:
        size = lanes * width * panels
        return -(-rows // size) * size / _PACE[width]

    widest = min(rows // lanes, 3 if target.vector_registers <= 16 else 4)
    width = min(range(widest, 0, -1), key=time)
    spare = 1 if all(map(_is_plain_dot, folds)) else 2
    height = next(h for h in _HEIGHTS if (h + 1) * width + spare <= target.vector_registers)

    def inner_bytes(terms: set[Load] | list[Reduction]) -> int:
        return itemsize * sum(estimate(each.axes & {*form.reduced}, machine) for each in terms)

    loads = {each for fold in folds for each in operand_loads(fold) if isinstance(each, Load)}
    streamed = inner_bytes({each for each in loads if row not in each.axes})
    scratch = max(inner_bytes([fold for fold in folds if row in fold.kept]), 1) * lanes * width
    # Each block reads the shared operands, and adds into the sums down the rows.
    wanted = 4 if streamed > 16 * target.cache_bytes else 1
    wanted = max(wanted, 2 if any(row in fold.over and len(fold.kept) > 1 for fold in folds) else 1)
    tasks = estimate(form.batch, machine) * (rows // (lanes * width))
    most = min(wanted, rows // (lanes * width), tasks // _ENOUGH_TASKS, _MOST_SCRATCH // scratch)
    panels = min(range(max(most, 1), 0, -1), key=lambda n: time(width, n) * (1 + 0.1 / n))
    return Shape(lanes, width, height, panels)


def _is_plain_dot(fold: Reduction) -> bool:
    """Any other element of a product needs one more register."""
    [element] = fold.values
    is_product = len(fold.kept) > 1 and len({each.axes for each in operand_loads(fold)}) > 1
    factors = element.args if isinstance(element, Apply) and fold.op == "dot" else ()
    return not is_product or len(fold.over) == 0 or len({*factors}) == 2
