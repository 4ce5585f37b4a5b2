"""One scheduled CPU loop nest, and the function that runs a thread's share of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from torchfuse.codegen.cpu.vectors import VectorEmitter
from torchfuse.codegen.emitter import Functions, literal, operation, value_type
from torchfuse.codegen.loops import Block
from torchfuse.ir.dtypes import NAMES, math_dtype
from torchfuse.ir.index import Axis, Index, ceil_div, hint
from torchfuse.ir.layout import flatten, volume
from torchfuse.ir.ops import REDUCERS
from torchfuse.ir.scalar import (
    Apply,
    Const,
    Load,
    Reduction,
    Scalar,
    Store,
    apply,
    cast,
    const,
    cost,
)
from torchfuse.ir.term import Term, walk
from torchfuse.kernel.build import Parameter
from torchfuse.kernel.section import TILE, Section, Transpose, unflattened
from torchfuse.kernel.sweeps import Sweep, column_reduction, frontier, keep_between, plan_sweeps

#: A sum starts afresh after this many elements, which bounds its rounding error.
_SUM_BLOCK = 2048
_MAX_KEPT = 4
#: Instructions in an unrolled loop body: enough to hide the latency of an accumulator.
_UNROLLED_COST = 32


@dataclass(frozen=True)
class Nest:
    """Tasks, then `walk`, then in each sweep `middle` and the vector loop on the last axis."""

    section: Section
    lanes: int
    middle: tuple[Axis, ...]
    #: In a mixed nest, the rows that one task adds into its columns.
    walk: tuple[Axis, ...] = ()
    #: Elements in each array that passes values between sweeps; 0 to compute them again.
    kept_capacity: int = 0
    bytes_moved: int = 0

    @property
    def outer(self) -> list[Axis]:
        return [a for a in self.section.axes[:-1] if a not in (*self.middle, *self.walk)]


def identity(fold: Reduction) -> Const:
    return const(REDUCERS[fold.op].identity(fold.dtype), fold.dtype)


def combined(fold: Reduction, *operands: str) -> str:
    return operation(REDUCERS[fold.op].combine, fold.dtype, operands)


def accumulating(fold: Reduction, buffer: str, offset: Index) -> Store:
    so_far = Load(buffer, offset, fold.dtype)
    return Store(buffer, offset, apply(REDUCERS[fold.op].combine, so_far, *fold.values))


class NestEmitter(VectorEmitter):
    def __init__(self, nest: Nest, parameters: Mapping[str, Parameter]) -> None:
        axes = nest.section.axes
        super().__init__(parameters, axes[-1] if axes else None, nest.lanes)
        self.nest = nest
        self.section = nest.section
        self.pitch = ceil_div(axes[-1].extent, nest.lanes) * nest.lanes if axes else 1

    def emit(self) -> Block:
        tasks = self.index(volume(self.nest.outer))
        self.add(f"const i64 begin = worker.begin({tasks}), end = worker.end({tasks});")
        self.add("if (begin >= end) return 0;")
        self.add("int status = 0;")
        sweeps, last_stores = plan_sweeps(self.section)
        if self.nest.kept_capacity:
            keep_between(sweeps, self._is_swept, _MAX_KEPT, load_cost=2)
        with self.block("for (i64 task = begin; task < end; ++task)"):
            task = Axis("task", volume(self.nest.outer))
            for each, index in unflattened(task, self.nest.outer).items():
                self.define(each, self.index(index))
            self._transpose(is_store=False)
            self._clear_columns(sweeps)
            with self._loops(self.nest.walk):
                for sweep in sweeps:
                    self._sweep(sweep)
                if self.section.kind == "column" and last_stores:
                    self._vector_loop(lambda _: self.store(last_stores))
                else:
                    self.store(last_stores)
            self._transpose(is_store=True)
        self.add("return status;")
        head = f"static __attribute__((noinline)) int {Functions.UNNAMED}"
        return self.function(head, "Worker worker")

    def _is_swept(self, term: Term) -> bool:
        return self.varies(term) and term.axes.issuperset(self.section.reduced)

    def _array(self, stem: str, dtype: torch.dtype, size: Index) -> str:
        name = self.fresh(f"{TILE}_{stem}")
        self.add(f"alignas(64) {value_type(dtype)} {name}[{size}];", outermost=True)
        return name

    def _transpose(self, is_store: bool) -> None:
        for each in self.section.transposes:
            if not is_store:
                rows, _, pitch = each.capacity
                declaration = f"alignas(64) {NAMES[each.dtype]} {each.tile}[{rows * pitch}];"
                self.add(declaration, outermost=True)
            if each.is_store == is_store:
                self.add(f"transpose({', '.join(self._transpose_arguments(each))});")

    def _transpose_arguments(self, move: Transpose) -> list[str]:
        self.value(move.start)
        memory = [self.address(move.buffer, move.start), self.index(move.stride)]
        tile = [move.tile, str(move.capacity[2])]
        shape = [self.index(move.rows), self.index(move.columns)]
        return memory + tile + shape if move.is_store else tile + memory + shape[::-1]

    def _trips(self, along: Axis) -> str:
        limit, extent = self.section.limit(along), self.index(along.extent)
        return extent if limit is None else f"least<i64>({self.index(limit)}, {extent})"

    @contextmanager
    def _loops(self, axes: Sequence[Axis]) -> Iterator[None]:
        with ExitStack() as loops:
            for each in axes:
                header = f"for (i64 {each} = 0; {each} < {self._trips(each)}; ++{each})"
                loops.enter_context(self.block(header))
                self.bind(each, each.name)
            yield

    def _vector_loop(self, body: Callable[[int], None], unroll: int = 1, window: str = "") -> None:
        """Whole vectors, then the rest. `body` takes the number of its copy in an unrolled loop.

        With a `window`, the loop covers one block of a sum, from that position on.
        """
        along, n = self.along, self.lanes
        if along is None:
            return body(0)
        step, stop = n * unroll, self._trips(along)
        known = along.extent if self.section.limit(along) is None else None
        rest = known % step if isinstance(known, int) else None
        with self.block():
            stop = f"least<i64>({window} + {_SUM_BLOCK}, {stop})" if window else stop
            self.add(f"const i64 stop = {stop};")
            self.add(f"i64 at = {window or 0};")
            if rest is None or rest != known:
                with self.block(f"for (; at + {step} <= stop; at += {step})"):
                    for copy in range(unroll):
                        with self.block() if unroll > 1 else ExitStack():
                            self.define(along, f"at + {copy * n}" if copy else "at")
                            body(copy)
            if rest != 0:
                with self.block(f"for (; at < stop; at += {n})" if unroll > 1 else "if (at < stop)"):
                    self.count = "stop - at" if rest is None or rest % n else None
                    self.define(along, "at")
                    body(0)
                    self.count = None
        return None

    def _clear_columns(self, sweeps: list[Sweep]) -> None:
        columns = [store for sweep in sweeps for store in sweep.columns]
        if columns:
            cleared = [Store(s.buffer, s.offset, identity(column_reduction(s))) for s in columns]
            with self._loops(self.nest.middle):
                self._vector_loop(lambda _: self.store(cleared))

    def _sweep(self, sweep: Sweep) -> None:
        stores = [*sweep.stores]
        stores += [accumulating(column_reduction(s), s.buffer, s.offset) for s in sweep.columns]
        cell = flatten(self.nest.middle) * self.pitch + (self.along or 0)
        held = {t: self._hold(t, "kept", self.nest.kept_capacity, cell) for t in sweep.kept}
        stores += held.values()
        if self.section.kind == "column":
            self._sweep_columns(sweep, stores)
        elif sweep.reductions:
            self._sweep_row(sweep, stores)
        else:
            with self._loops(self.nest.middle):
                self._vector_loop(lambda _: self.store(stores))
        self._stand_in(held)

    def _hold(self, term: Scalar, stem: str, size: Index, cell: Index) -> Store:
        return Store(self._array(stem, term.dtype, size), cell, cast(term, math_dtype(term.dtype)))

    def _stand_in(self, held: Mapping[Scalar, Store]) -> None:
        for term, store in held.items():
            self.stand_ins[term] = f"load<{self.lanes}>({self.address(store.buffer, store.offset)})"

    def _sweep_columns(self, sweep: Sweep, stores: list[Store]) -> None:
        """In memory order, into a row of accumulators."""
        assert self.along is not None
        per_column = frontier(sweep.roots, lambda t: t.axes.isdisjoint(self.section.reduced))
        ready = {
            term: self._hold(term, "column", self.pitch, self.along)
            for term in per_column
            if isinstance(term, Apply) and self.varies(term) and term not in self.stand_ins
        }
        totals = {f: self._hold(identity(f), f.op, self.pitch, self.along) for f in sweep.reductions}
        if ready or totals:
            self._vector_loop(lambda _: self.store([*ready.values(), *totals.values()]))
        self._stand_in(ready)
        stores += [accumulating(fold, each.buffer, each.offset) for fold, each in totals.items()]
        with self._loops(self.nest.middle):
            self._vector_loop(lambda _: self.store(stores))
        self._stand_in(totals)  # type: ignore[arg-type]

    def _sweep_row(self, sweep: Sweep, stores: list[Store]) -> None:
        assert self.along is not None
        length = self.along.extent
        body = walk(sweep.roots, lambda term: term in self.stand_ins or not self.varies(term))
        work = sum(cost(term) + isinstance(term, (Load, Store)) for term in body)
        work += len(sweep.reductions)
        unroll = next(
            copies
            for copies in (4, 2, 1)
            if copies == 1
            or (copies * work <= _UNROLLED_COST and copies * len(sweep.reductions) <= 8)
            and 2 * copies * self.lanes <= hint(length)
        )
        sums = [f for f in sweep.reductions if f.op == "sum" and f.dtype.is_floating_point]
        is_long = not isinstance(length, int) or length > _SUM_BLOCK
        blocked = sums if is_long or self.nest.middle else []
        # Many short blocks are added up in float64, or their sum would drift in turn.
        count = volume(self.nest.middle)
        wide = blocked if not isinstance(count, int) or count > _SUM_BLOCK // 32 else []
        totals = {
            fold: self._accumulators(fold, 1 if fold in blocked else unroll, fold in wide)
            for fold in sweep.reductions
        }
        with self._loops(self.nest.middle), ExitStack() as blocks:
            window = "block" if blocked and is_long else ""
            if window:
                header = f"for (i64 block = 0; block < {self._trips(self.along)}; block += {_SUM_BLOCK})"
                blocks.enter_context(self.block(header))
            partials = totals | {fold: self._accumulators(fold, unroll) for fold in blocked}
            self._vector_loop(partial(self._accumulate, partials, stores), unroll, window)
            for fold in blocked:
                [total], block = totals[fold], _pairwise(fold, partials[fold])
                self.add(f"{total} = {total} + {f'cast<f64>({block})' if fold in wide else block};")
        for fold, names in totals.items():
            result, join = self.fresh(fold.op), combined(fold, "a", "b")
            lanes = _pairwise(fold, names)
            lanes = f"cast<{NAMES[fold.dtype]}>({lanes})" if fold in wide else lanes
            self.add(f"const auto {result} = fold({lanes}, [](auto a, auto b) {{ return {join}; }});")
            self.bind(fold, result)

    def _accumulators(self, fold: Reduction, copies: int, wide: bool = False) -> list[str]:
        names = [self.fresh(f"{fold.op}_lanes") for _ in range(copies)]
        for name in names:
            self.add(f"auto {name} = splat<{self.lanes}>({'0.0' if wide else literal(identity(fold))});")
        return names

    def _accumulate(
        self, accumulators: Mapping[Reduction, list[str]], stores: list[Store], copy: int
    ) -> None:
        for fold, names in accumulators.items():
            element = self.vector(fold.values[0])
            if self.count:
                nothing = f"splat<{self.lanes}>({literal(identity(fold))})"
                element = f"where(first_lanes<{self.lanes}>({self.count}), {element}, {nothing})"
            self.add(f"{names[copy]} = {combined(fold, names[copy], element)};")
        self.store(stores)


def _pairwise(fold: Reduction, names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    half = len(names) // 2
    return f"({combined(fold, _pairwise(fold, names[:half]), _pairwise(fold, names[half:]))})"
