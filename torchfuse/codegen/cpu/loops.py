"""The loops of a CPU nest: plain ones, and the vector loop with its tail."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

from torchfuse.codegen.cpu.vectors import VectorEmitter
from torchfuse.ir.index import Axis, Index, at_most, stride_along
from torchfuse.ir.layout import volume
from torchfuse.ir.scalar import Load
from torchfuse.kernel.build import Parameter
from torchfuse.kernel.section import TILE, Section

#: A sum starts afresh after this many elements, which bounds its rounding error.
SUM_BLOCK = 2048
_WORTH_PREFETCHING = 1 << 17
_CACHE_LINE = 64


@dataclass(frozen=True)
class Nest:
    """Tasks, then `walk`, then in each sweep `middle` and the vector loop on the last axis."""

    section: Section
    lanes: int
    middle: tuple[Axis, ...]
    #: Of the vector loop: a lower bound if it changes between calls.
    length: int
    points: Index
    #: In a mixed nest, the rows that one task adds into its columns.
    walk: tuple[Axis, ...] = ()
    #: Elements in each array that passes values between sweeps; 0 to compute them again.
    kept_capacity: int = 0
    bytes_moved: int = 0

    @property
    def outer(self) -> list[Axis]:
        return [a for a in self.section.axes[:-1] if a not in (*self.middle, *self.walk)]

    def next_data(self) -> list[Load]:
        """The elements of the next row or tile that match those of this one."""
        section, nexts = self.section, [*self.outer, *self.walk]
        if not nexts or at_most(volume(section.axes), _WORTH_PREFETCHING - 1):
            return []
        along = section.axes[-1]
        data = [
            Load(each.buffer, each.offset, each.dtype)
            for each in section.accesses
            if each.axes >= set(section.axes) and not each.buffer.startswith(TILE)
        ]
        if section.kind == "loop":  # Its tiles are square, so the same loops can cover them.
            for each in section.transposes:
                offset = each.start + self.middle[0] * each.stride + along
                data.append(Load(each.buffer, offset, each.dtype))
        return [
            Load(each.buffer, each.offset + step, each.dtype)
            for each in data
            if stride_along(each.offset, along) == 1
            and (step := stride_along(each.offset, nexts[-1]))
        ]


class LoopEmitter(VectorEmitter):
    def __init__(self, nest: Nest, parameters: Mapping[str, Parameter]) -> None:
        axes = nest.section.axes
        super().__init__(parameters, axes[-1] if axes else None, nest.lanes)
        self.nest = nest
        self.section = nest.section

    def trips(self, along: Axis) -> str:
        limit, extent = self.section.limit(along), self.index(along.extent)
        return extent if limit is None else f"least<i64>({self.index(limit)}, {extent})"

    @contextmanager
    def loops(self, axes: Sequence[Axis], start: str = "0") -> Iterator[None]:
        with ExitStack() as stack:
            for each in axes:
                header = f"for (i64 {each} = {start}; {each} < {self.trips(each)}; ++{each})"
                stack.enter_context(self.block(header))
                self.bind(each, each.name)
            yield

    def vector_loop(
        self,
        body: Callable[[int], None],
        unroll: int = 1,
        ahead: Sequence[Load] = (),
        window: str = "",
    ) -> None:
        """Whole vectors, then the rest. `body` takes the number of its copy in an unrolled loop.

        It prefetches `ahead`. With a `window`, it covers one block of a sum from that position.
        """
        along, n = self.along, self.lanes
        if along is None:
            body(0)
            return
        step, stop = n * unroll, self.trips(along)
        known: Index | None = along.extent if self.section.limit(along) is None else None
        rest = known % step if isinstance(known, int) else None
        with self.block():
            stop = f"least<i64>({window} + {SUM_BLOCK}, {stop})" if window else stop
            self.add(f"const i64 stop = {stop};")
            self.add(f"i64 at = {window or 0};")
            if rest is None or rest != known:
                with self.block(f"for (; at + {step} <= stop; at += {step})"):
                    for copy in range(unroll):
                        with self.block() if unroll > 1 else nullcontext():
                            self.define(along, f"at + {copy * n}" if copy else "at")
                            self._prefetch(ahead, copy * n)
                            body(copy)
            if rest != 0:
                with self.block(
                    f"for (; at < stop; at += {n})" if unroll > 1 else "if (at < stop)"
                ):
                    self.count = "stop - at" if rest is None or rest % n else None
                    self.define(along, "at")
                    body(0)
                    self.count = None

    def _prefetch(self, loads: Sequence[Load], position: int) -> None:
        for load in loads:
            if position * load.dtype.itemsize % _CACHE_LINE == 0:
                self.add(f"prefetch({self.name_of(load.buffer)}, {self.value(load.offset)});")
