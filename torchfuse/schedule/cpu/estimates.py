"""The sizes that register tiles are tuned by, in products, chains and windows."""

from __future__ import annotations

import math
from collections.abc import Iterable

from torchfuse.ir.index import Axis, Index
from torchfuse.kernel.section import Section
from torchfuse.schedule.cpu.task import Machine

#: For the classes of a symbolic size: the largest in each, and the size that it is tuned for.
_CLASSES = {4: 4, 16: 16, 512: 96, None: 1536}


def estimate(axes: Iterable[Axis], machine: Machine) -> int:
    """How many points the axes span. A symbolic size counts as the typical one of its class."""
    extents = (each.extent for each in axes)
    return math.prod(
        n if isinstance(n, int) else _CLASSES[class_bound(n, machine)] for n in extents
    )


def class_bound(size: Index, machine: Machine) -> int | None:
    """The largest size in its class; None for the last class."""
    return next(most for most in _CLASSES if most is None or machine.sizes.at_most(size, most))


def itemsize_of(section: Section) -> int:
    """Of a lane."""
    return max(4, *(fold.dtype.itemsize for fold in section.reductions))


def lanes_of(section: Section, machine: Machine) -> int:
    return machine.target.vector_bytes // itemsize_of(section)
