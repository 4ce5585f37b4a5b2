"""The operands of a sweep: a tile of the columns in shared memory, and the rows in registers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import torch

from torchfuse.ir.dtypes import NAMES
from torchfuse.ir.index import Axis, Index, by_varying_part, fixed, round_up
from torchfuse.ir.scalar import Load, Scalar, const
from torchfuse.ir.term import Term, find
from torchfuse.kernel.memory import Role, SharedTile, Store
from torchfuse.kernel.size_class import SizeClass, power_of_two_above
from torchfuse.kernel.sweeps import frontier
from torchfuse.schedule.common import Names, Places
from torchfuse.schedule.gpu.teams import BLOCK, PACK_BYTES, SHARED_TILE_BYTES
from torchfuse.schedule.statements import Body, MovePack, Pack

#: A tile has a multiple of so many columns, so that each starts on a sector.
_IN_STEP = 16


def operands_along(roots: Iterable[Term], own: Axis, other: Axis) -> list[Scalar]:
    """The largest parts of `roots` that one side can compute from memory without the other."""
    parts = frontier(roots, lambda term: other not in term.axes)
    return [each for each in parts if own in each.axes and find(Load, [each])]


class Tile:
    """The operands of a column lie side by side, so a thread reads 16 bytes of them at once."""

    def __init__(self, operands: Sequence[Scalar], most_columns: int) -> None:
        dtypes = sorted({each.dtype for each in operands}, key=lambda d: (-d.itemsize, str(d)))
        self._groups = {
            dtype: [each for each in operands if each.dtype == dtype] for dtype in dtypes
        }
        size = sum(self._pitch(dtype) * dtype.itemsize for dtype in dtypes)
        fitting = power_of_two_above(SHARED_TILE_BYTES // max(size, 1) + 1) // 2
        self.columns = min(fitting, BLOCK, fixed(round_up(max(most_columns, 1), _IN_STEP)))
        self.bytes = self.columns * size

    def _pitch(self, dtype: torch.dtype) -> int:
        """An odd number of packs, so that neighbouring columns lie in different banks."""
        count, pack = len(self._groups[dtype]), PACK_BYTES // dtype.itemsize
        return power_of_two_above(count) if count <= pack else (-(-count // pack) | 1) * pack

    def stores(self, column: Index) -> list[Store]:
        """Zeros fill up a column's last pack, so that it is written whole."""
        stores, start = [], 0
        for dtype, operands in self._groups.items():
            pitch = self._pitch(dtype)
            buffer = SharedTile(
                f"tile_{NAMES[dtype]}", Role.TILE, dtype, self.columns * pitch, start
            )
            zeros = [const(0, dtype)] * (-len(operands) % min(pitch, PACK_BYTES // dtype.itemsize))
            values = enumerate([*operands, *zeros])
            stores += [Store(buffer, column * pitch + k, each) for k, each in values]
            start += buffer.extent * dtype.itemsize
        return stores


def in_packs(
    operands: Iterable[Term],
    sizes: SizeClass,
    names: Names,
    staged: Mapping[Load, Scalar] | None = None,
) -> tuple[Body, Places]:
    """Wide loads for coordinates that are not `staged`, wherever they are aligned neighbours."""
    loads = dict.fromkeys(each for each in find(Load, operands) if each.buffer.in_global_memory)
    moves: list[MovePack] = []
    places = dict(staged or {})
    for size in (PACK_BYTES, PACK_BYTES // 2):
        for first in loads:
            width, steps = size // first.dtype.itemsize, by_varying_part(first.offset).values()
            run = [first.rebuild([first.offset + k]) for k in range(width)]
            is_run = width > 1 and all(each in loads and each not in places for each in run)
            if is_run and sizes.aligned and all(sizes.divides(width, step) for step in steps):
                pack = Pack(names.fresh("pack"), first.dtype, (Axis("lane", width),))
                moves.append(MovePack(pack, first.buffer, first.offset, True, False))
                places |= {load: pack.rebuild([k]) for k, load in enumerate(run)}
    return moves, Places(places)
