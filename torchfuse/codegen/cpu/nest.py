"""The function that runs a thread's share of one CPU nest, sweep by sweep."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch

from torchfuse.codegen.cpu.loops import SUM_BLOCK, LoopEmitter
from torchfuse.codegen.emitter import Functions, literal, operation, value_type
from torchfuse.codegen.loops import Block
from torchfuse.ir.dtypes import NAMES, math_dtype
from torchfuse.ir.index import Axis, Index, at_most, ceil_div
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
from torchfuse.ir.term import Term
from torchfuse.kernel.section import TILE, unflattened
from torchfuse.kernel.sweeps import Sweep, column_reduction, frontier, keep_between, plan_sweeps

_MAX_KEPT = 4
#: Instructions in an unrolled loop body, and the accumulators that registers have room for.
_UNROLLED_COST, _MAX_ACCUMULATORS = 64, 8
_WORTH_UNROLLING = 1 << 14
#: Past this many blocks in a sum, their own sum would drift in float32.
_FEW_BLOCKS = 64


def _identity(fold: Reduction) -> Const:
    return const(REDUCERS[fold.op].identity(fold.dtype), fold.dtype)


def _combined(fold: Reduction, *operands: str) -> str:
    return operation(REDUCERS[fold.op].combine, fold.dtype, operands)


def _pairwise(fold: Reduction, names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    half = len(names) // 2
    return f"({_combined(fold, _pairwise(fold, names[:half]), _pairwise(fold, names[half:]))})"


def _is_float_sum(fold: Reduction) -> bool:
    return fold.op == "sum" and fold.dtype.is_floating_point


class NestEmitter(LoopEmitter):
    def emit(self) -> Block:
        task = Axis("task", volume(self.nest.outer))
        tasks = self.index(task.extent)
        self.add(f"const i64 begin = worker.begin({tasks}), end = worker.end({tasks});")
        self.add("if (begin >= end) return 0;")
        self.add("int status = 0;")
        sweeps, last_stores = plan_sweeps(self.section)
        if self.nest.kept_capacity:
            keep_between(sweeps, self._is_swept, _MAX_KEPT, load_cost=2)
        # Memory would stand idle while a row is swept again, and no prefetcher follows tiles.
        ahead = self.nest.next_data() if len(sweeps) > 1 or self.section.transposes else []
        with self.block("for (i64 task = begin; task < end; ++task)"):
            for each, index in unflattened(task, self.nest.outer).items():
                self.define(each, self.index(index))
            self._transpose(is_store=False)
            self._clear_columns([store for sweep in sweeps for store in sweep.columns])
            with self.loops(self.nest.walk):
                for sweep in sweeps:
                    self._sweep(sweep, ahead if sweep is sweeps[-1] else [])
                if self.section.kind == "column" and last_stores:
                    self.vector_loop(lambda _: self.store(last_stores))
                else:
                    self.store(last_stores)
            self._transpose(is_store=True)
        self.add("return status;")
        head = f"static __attribute__((noinline)) int {Functions.UNNAMED}"
        return self.function(head, "Worker worker")

    @cached_property
    def _pitch(self) -> Index:
        """Of a row in an array of our own, which is padded to whole vectors."""
        return ceil_div(self.along.extent, self.lanes) * self.lanes if self.along else 1

    def _is_swept(self, term: Term) -> bool:
        return self.varies(term) and term.axes.issuperset(self.section.reduced)

    def _transpose(self, is_store: bool) -> None:
        for each in self.section.transposes:
            rows, _, pitch = each.capacity
            if not is_store:
                self._declare_array(NAMES[each.dtype], each.tile, rows * pitch)
            if each.is_store == is_store:
                self.value(each.start)
                memory = [self.address(each.buffer, each.start), self.index(each.stride)]
                tile, shape = [each.tile, str(pitch)], [*map(self.index, (each.rows, each.columns))]
                arguments = memory + tile + shape if is_store else tile + memory + shape[::-1]
                self.add(f"transpose({', '.join(arguments)});")

    def _declare_array(self, kind: str, name: str, size: Index) -> None:
        self.add(f"alignas(64) {kind} {name}[{size}];", outermost=True)

    def _hold(self, term: Scalar, stem: str, size: Index, cell: Index) -> Store:
        """A store of `term` into a new array."""
        name = self.fresh(f"{TILE}_{stem}")
        self._declare_array(value_type(term.dtype), name, size)
        return Store(name, cell, cast(term, math_dtype(term.dtype)))

    def _stand_in(self, held: Mapping[Any, Store]) -> None:
        for term, store in held.items():
            self.stand_ins[term] = f"load<{self.lanes}>({self.address(store.buffer, store.offset)})"

    def _accumulating(self, fold: Reduction, place: Store) -> Store:
        so_far = Load(place.buffer, place.offset, fold.dtype)
        self.changing.add(so_far)
        return Store(
            place.buffer, place.offset, apply(REDUCERS[fold.op].combine, so_far, *fold.values)
        )

    def _clear_columns(self, columns: list[Store]) -> None:
        if columns:
            cleared = [Store(s.buffer, s.offset, _identity(column_reduction(s))) for s in columns]
            with self.loops(self.nest.middle):
                self.vector_loop(lambda _: self.store(cleared))

    def _sweep(self, sweep: Sweep, ahead: Sequence[Load]) -> None:
        cell = flatten(self.nest.middle) * self._pitch + (self.along or 0)
        held = {t: self._hold(t, "kept", self.nest.kept_capacity, cell) for t in sweep.kept}
        stores = [*sweep.stores, *held.values()]
        stores += [self._accumulating(column_reduction(store), store) for store in sweep.columns]
        if self.section.kind == "column":
            self._sweep_columns(sweep, stores, ahead)
        elif sweep.reductions:
            self._sweep_row(sweep, stores, ahead)
        else:
            with self.loops(self.nest.middle):
                self.vector_loop(lambda _: self.store(stores), self._copies(sweep, 2), ahead)
        self._stand_in(held)

    def _copies(self, sweep: Sweep, most: int) -> int:
        """Unrolling hides latency and the loop's own cost, but takes time to compile."""
        if self.along is None or at_most(volume(self.section.axes), _WORTH_UNROLLING - 1):
            return 1
        body = sweep.terms(lambda term: term in self.stand_ins or not self.varies(term))
        folds = len(sweep.reductions)
        work = folds + sum(cost(term) + isinstance(term, (Load, Store)) for term in body)
        room = _UNROLLED_COST // max(work, 1), _MAX_ACCUMULATORS // max(folds, 1)
        fitting = min(most, *room, self.nest.length // self.lanes)
        return next(copies for copies in (4, 2, 1) if copies <= max(fitting, 1))

    def _sweep_columns(self, sweep: Sweep, stores: list[Store], ahead: Sequence[Load]) -> None:
        """In memory order, into a row of accumulators."""
        assert self.along is not None
        per_column = frontier(sweep.roots, lambda term: term.axes.isdisjoint(self.section.reduced))
        ready = {
            term: self._hold(term, "column", self._pitch, self.along)
            for term in per_column
            if isinstance(term, Apply) and self.varies(term) and term not in self.stand_ins
        }
        totals = {
            f: self._hold(_identity(f), f.op, self._pitch, self.along) for f in sweep.reductions
        }
        if ready or totals:
            self.vector_loop(lambda _: self.store([*ready.values(), *totals.values()]))
        self._stand_in(ready)
        stores += [self._accumulating(fold, place) for fold, place in totals.items()]
        *slower, rows = self.nest.middle
        # Several rows at once keep an accumulator in a register between them.
        together = bool(totals) and self._copies(sweep, 4) == 4

        def four_rows(_: int) -> None:
            for copy in range(4):
                with self.block():
                    self.define(rows, f"row + {copy}")
                    self.store(stores)

        with self.loops(slower), self.block() if together else nullcontext():
            if together:
                self.add("i64 row = 0;")
                with self.block(f"for (; row + 4 <= {self.trips(rows)}; row += 4)"):
                    self.vector_loop(four_rows)
            with self.loops([rows], "row" if together else "0"):
                unroll = 1 if together else self._copies(sweep, 2)
                self.vector_loop(lambda _: self.store(stores), unroll, ahead)
        self._stand_in(totals)

    def _sweep_row(self, sweep: Sweep, stores: list[Store], ahead: Sequence[Load]) -> None:
        """Into vector accumulators. A long sum has two levels: in each block, and of the blocks."""
        assert self.along is not None
        length, count = self.along.extent, volume(self.nest.middle)
        is_long = self.nest.length > (SUM_BLOCK if isinstance(length, int) else 0)
        blocked = list(filter(_is_float_sum, sweep.reductions)) if is_long or count != 1 else []
        wide = blocked if not isinstance(count, int) or count > _FEW_BLOCKS else []
        unroll, window = self._copies(sweep, 4), "block" if blocked and is_long else ""
        totals = {
            fold: self._accumulators(fold, 1 if fold in blocked else unroll, fold in wide)
            for fold in sweep.reductions
        }
        blocks = f"for (i64 block = 0; block < {self.trips(self.along)}; block += {SUM_BLOCK})"
        with self.loops(self.nest.middle), self.block(blocks) if window else nullcontext():
            partials = totals | {fold: self._accumulators(fold, unroll) for fold in blocked}
            self.vector_loop(partial(self._accumulate, partials, stores), unroll, ahead, window)
            for fold in blocked:
                [total], block = totals[fold], _pairwise(fold, partials[fold])
                self.add(f"{total} = {total} + {f'cast<f64>({block})' if fold in wide else block};")
        for fold, names in totals.items():
            result, lanes = self.fresh(fold.op), _pairwise(fold, names)
            lanes = f"cast<{NAMES[fold.dtype]}>({lanes})" if fold in wide else lanes
            join = f"[](auto a, auto b) {{ return {_combined(fold, 'a', 'b')}; }}"
            self.add(f"const auto {result} = fold({lanes}, {join});")
            self.bind(fold, result)

    def _nothing(self, fold: Reduction, wide: bool = False) -> str:
        start = cast(_identity(fold), torch.float64 if wide else fold.dtype)
        assert isinstance(start, Const)
        return f"splat<{self.lanes}>({literal(start)})"

    def _accumulators(self, fold: Reduction, copies: int, wide: bool = False) -> list[str]:
        names = [self.fresh(f"{fold.op}_lanes") for _ in range(copies)]
        for name in names:
            self.add(f"auto {name} = {self._nothing(fold, wide)};")
        return names

    def _accumulate(
        self, accumulators: Mapping[Reduction, list[str]], stores: list[Store], copy: int
    ) -> None:
        for fold, names in accumulators.items():
            [value], name = fold.values, names[copy]
            # Squares cannot cancel, so their sum loses nothing by a fused multiply-add.
            is_square = isinstance(value, Apply) and value.op == "mul" and len({*value.args}) == 1
            fuses = is_square and _is_float_sum(fold)
            element = self.vector(value.children[0] if fuses else value)
            if self.count:
                inside = f"first_lanes<{self.lanes}>({self.count})"
                element = f"where({inside}, {element}, {self._nothing(fold)})"
            added = f"add_square({name}, {element})" if fuses else _combined(fold, name, element)
            self.add(f"{name} = {added};")
        self.store(stores)
