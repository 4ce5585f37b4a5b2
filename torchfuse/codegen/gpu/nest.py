"""One scheduled GPU loop nest, and the device function that runs a block of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch

from torchfuse.codegen.emitter import Emitter, Functions, value_type
from torchfuse.codegen.loops import Block, ThreadReduce
from torchfuse.ir.dtypes import NAMES
from torchfuse.ir.index import (
    Axis,
    Index,
    by_varying_part,
    ceil_div,
    exact_quotient,
    stride_along,
)
from torchfuse.ir.scalar import Apply, Checked, Load, Reduction, Scalar, Store
from torchfuse.ir.term import Rewriter, Term, axes_of, find, walk
from torchfuse.kernel.build import Parameter
from torchfuse.kernel.section import IN_PLACE, TILE, Section, is_in_place
from torchfuse.kernel.size_class import SizeClass
from torchfuse.kernel.sweeps import Sweep, column_reduction, keep_between, plan_sweeps

_REDUCERS = {"peak": "Max", "argmax": "ArgMax", "argmin": "ArgMin"}


@dataclass(frozen=True)
class Nest:
    """A team of threads for each point of `outer`. They share `element`, a pack of lanes each."""

    section: Section
    outer: Axis
    element: Axis
    lane: Axis
    team: int
    #: Packs that a thread has in registers at once.
    steps: int
    #: Whether that is fewer than its share, so that each sweep loads them again.
    streams: bool = False
    #: Whether neighbouring threads are in different teams: each owns the columns of its lanes.
    by_columns: bool = False
    #: In a mixed nest, the rows that a team adds into its columns.
    walk: Axis | None = None
    #: How many values may stay in registers between sweeps.
    kept: int = 0
    bytes_moved: int = 0

    def blocks(self, threads: int) -> Index:
        return ceil_div(self.outer.extent, threads // self.team)


def reducer(fold: Reduction) -> str:
    return f"{_REDUCERS.get(fold.op, fold.op.title())}<{value_type(fold.dtype)}>"


def state_type(fold: Reduction) -> str:
    types = [value_type(value.dtype) for value in fold.values]
    return [types[0], f"Pair<{', '.join(types)}>", f"Triple<{types[0]}>"][len(types) - 1]


def _before_rounding(store: Store) -> Scalar | None:
    match store.value:
        case Apply("cast", (wide,), torch.bfloat16) if wide.dtype == torch.float32:
            return wide
    return None


class NestEmitter(Emitter):
    def __init__(
        self,
        nest: Nest,
        parameters: Mapping[str, Parameter],
        sizes: SizeClass,
        threads: int,
        index_type: str,
    ) -> None:
        super().__init__(parameters)
        self.nest = nest
        self.section = nest.section
        self.sizes = sizes
        self.threads = threads
        self.index_type = index_type
        self.width = nest.lane.extent
        self.lane = nest.lane.name if self.width != 1 else "0"
        self._first_lane = Rewriter({nest.lane: 0})
        #: Conditions under which this thread's row exists. It still meets every barrier if not.
        self._active: list[str] = []

    def emit(self) -> Block:
        nest = self.nest
        self._place_thread()
        sweeps, last_stores = plan_sweeps(self.section)
        keep_between(sweeps, lambda term: nest.element in term.axes, nest.kept, load_cost=0)
        self._stage(is_store=False)
        columns = [store for sweep in sweeps for store in sweep.columns]
        totals = {fold: self._column_totals(fold) for fold in map(column_reduction, columns)}
        with self._walk():
            if not nest.streams:
                self._preload([term for sweep in sweeps for term in sweep.terms()])
            for sweep in sweeps:
                self._sweep(sweep, totals)
            self._store_once(last_stores)
        if columns:
            self.stand_ins.update(totals)
            with self._elements():
                self._lanes([], columns)
        self._stage(is_store=True)
        return self.function(f"TF_INLINE void {Functions.UNNAMED}", f"{self.index_type} block")

    def is_restricted(self, name: str) -> bool:
        """With `__restrict__`, a load may move past the barrier before another thread's store."""
        return super().is_restricted(name) and not name.startswith(IN_PLACE)

    def _place_thread(self) -> None:
        nest, kind = self.nest, self.index_type
        teams = self.threads // nest.team
        slot, rank = (
            (f"% {teams}", f"/ {teams}")
            if nest.by_columns
            else (f"/ {nest.team}", f"% {nest.team}")
        )
        self.add(f"const {kind} rank = threadIdx.x {rank};")
        place = f"block * {teams} + {kind}(threadIdx.x {slot})" if teams > 1 else "block"
        if exact_quotient(nest.outer.extent, teams) is None:
            self.add(f"const bool exists = {place} < {self.index(nest.outer.extent)};")
            self._active.append("exists")
            place = f"exists ? {place} : 0"
        self.define(nest.outer, place)

    @contextmanager
    def _walk(self) -> Iterator[None]:
        along = self.nest.walk
        if along is None:
            yield
            return
        limit = self.section.limit(along)
        with self.block(f"#pragma unroll 1\nfor (int step = 0; step < {along.extent}; ++step)"):
            inside = [] if limit is None else [f"step < {self.index(limit)}"]
            self.define(along, f"{inside[0]} ? step : 0" if inside else "step")
            outside, self._active = self._active, self._active + inside
            yield
            self._active = outside

    def _when(self, conditions: Sequence[str]) -> AbstractContextManager[None]:
        return self.block(f"if ({' && '.join(conditions)})") if conditions else nullcontext()

    def _unrolled(self, variable: str, count: Index) -> AbstractContextManager[None]:
        kind = self.index_type if variable == self.lane else "int"  # It is multiplied by strides.
        loop = f"for ({kind} {variable} = 0; {variable} < {count}; ++{variable})"
        return self.block(f"#pragma unroll\n{loop}")

    def _each_lane(self) -> AbstractContextManager[None]:
        return self._unrolled(self.lane, self.width) if self.width != 1 else nullcontext()

    @contextmanager
    def _elements(self) -> Iterator[None]:
        """Each pack that this thread has in registers."""
        nest, element = self.nest, self.nest.element
        with self._unrolled("k", nest.steps):
            start = "start + " * nest.streams
            self.add(f"const {self.index_type} {element} = {start}k * {nest.team} + rank;")
            whole = exact_quotient(element.extent, nest.steps * nest.team) is not None
            whole &= nest.streams or isinstance(element.extent, int)
            inside = [] if whole else [f"{element} < {self.index(element.extent)}"]
            for position, limit in self.section.limits:
                if element in axes_of(position):
                    inside.append(f"{self.index(position)} < {self.index(limit)}")
            with self._when(self._active + inside):
                self.bind(element, element.name)
                yield

    def _is_pack(self, access: Load | Store) -> bool:
        contiguous = self.width == 1 or stride_along(access.offset, self.nest.lane) == 1
        return contiguous and not access.buffer.startswith(TILE)

    def _pack_type(self, access: Load | Store) -> str:
        return f"Pack<{NAMES[access.dtype]}, {self.width}>"

    def _pack_address(self, access: Load | Store) -> tuple[str, str]:
        """Whether it is aligned, and where it starts."""
        start = self._first_lane(access.offset)
        self.value(start)
        assert isinstance(self.width, int)
        unit = min(self.width, 16 // access.dtype.itemsize)
        steps = by_varying_part(start).values()
        aligned = unit == 1 or (
            self.sizes.aligned and all(self.sizes.divides(unit, s) for s in steps)
        )
        aligned &= self.sizes.aligned or self.width == 1
        return str(aligned).lower(), self.address(access.buffer, start)

    def _loaded(self, load: Load) -> str:
        aligned, address = self._pack_address(load)
        return f"load<{self.width}, {aligned}>({address})"

    def _preload(self, terms: Sequence[Term]) -> None:
        """Issue every load of the data itself before waiting for the first."""
        nest = self.nest
        own = {nest.element, *(a for a in (nest.outer, nest.walk) if a in self.section.axes)}
        loads = {
            term: self.fresh("held")
            for term in dict.fromkeys(terms)
            if isinstance(term, Load) and self._is_pack(term) and term.axes >= own
            if not find(Reduction, [term])
        }
        for load, name in loads.items():
            self.add(f"{self._pack_type(load)} {name}[{nest.steps}];")
        with self._elements() if loads else nullcontext():
            for load, name in loads.items():
                self.add(f"{name}[k] = {self._loaded(load)};")
                self.stand_ins[load] = f"widen({name}[k], {self.lane})"

    def _lanes(
        self,
        roots: Sequence[Term],
        stores: Sequence[Store],
        body: Callable[[], None] = lambda: None,
    ) -> None:
        """Run `body`, which needs `roots`, and make `stores`, for each lane of one pack."""
        before = dict(self.stand_ins)
        needed = walk([*roots, *stores], lambda t: t in before or isinstance(t, Reduction))
        for load in list(needed):
            if isinstance(load, Load) and self.width != 1 and self._is_pack(load):
                name = self.fresh("pack")
                self.add(f"const auto {name} = {self._loaded(load)};")
                self.stand_ins[load] = f"widen({name}, {self.lane})"
        packs = {s: self.fresh("result") for s in stores if self.width != 1 and self._is_pack(s)}
        wide = {store: source for store in packs if (source := _before_rounding(store))}
        for store, name in packs.items():
            kind = f"Pack<f32, {self.width}>" if store in wide else self._pack_type(store)
            self.add(f"{kind} {name};")
        with self._each_lane():
            if self.width != 1:
                self.bind(self.nest.lane, self.lane)
            body()
            values = [self.value(wide.get(store, store.value)) for store in stores]
            for store, value in zip(stores, values, strict=True):
                narrowed = value if store in wide else f"narrow<{NAMES[store.dtype]}>({value})"
                if store in packs:
                    self.add(f"{packs[store]}[{self.lane}] = {narrowed};")
                elif store.buffer.startswith(TILE):
                    self.add(f"{store.buffer}[{self.index(store.offset)}] = {narrowed};")
                else:
                    self.add(f"write({self.address(store.buffer, store.offset)}, {value});")
        for store, name in packs.items():
            aligned, address = self._pack_address(store)
            pack = f"round_to_bf16({name})" if store in wide else name
            self.add(f"store<{aligned}>({address}, {pack});")
        self.stand_ins = before

    def expression(self, term: Term) -> str:
        if isinstance(term, Load) and term.buffer.startswith(TILE):
            return f"widen({term.buffer}[{self.index(term.offset)}])"
        if isinstance(term, Checked) and self._active:
            # A row that does not exist stands on one that does, which may be overwritten by now.
            active = [c for c in self._active if c == "exists" or self.nest.walk in term.axes]
            index = f"{' && '.join(active or ['true'])} ? {self.text(term.value)} : 0"
            return f"{self.index_type}({self.check(index, term.size)})"
        return super().expression(term)

    def _column_totals(self, fold: Reduction) -> str:
        name = self.fresh(f"column_{fold.op}")
        self.add(f"{state_type(fold)} {name}[{self.nest.steps}][{self.width}];")
        with self._unrolled("k", self.nest.steps), self._each_lane():
            self.add(f"{name}[k][{self.lane}] = {reducer(fold)}::identity();")
        return f"{name}[k][{self.lane}]"

    def _state(self, fold: Reduction) -> str:
        name, identity = self.fresh(fold.op), f"{reducer(fold)}::identity()"
        if not self.nest.by_columns or self.width == 1:
            self.add(f"{state_type(fold)} {name} = {identity};")
            return name
        self.add(f"{state_type(fold)} {name}[{self.width}];")
        with self._each_lane():
            self.add(f"{name}[{self.lane}] = {identity};")
        return f"{name}[{self.lane}]"

    def _sweep(self, sweep: Sweep, totals: Mapping[Reduction, str]) -> None:
        nest = self.nest
        states = {fold: self._state(fold) for fold in sweep.reductions}
        folds = states | {fold: totals[fold] for fold in map(column_reduction, sweep.columns)}
        kept = {term: self._kept_array(term) for term in sweep.kept}

        def body() -> None:
            for fold, state in folds.items():
                element = ", ".join(map(self.value, fold.values))
                element = element if len(fold.values) == 1 else f"{{{element}}}"
                self.add(f"{state} = {reducer(fold)}::combine({state}, {element});")
            for term, cell in kept.items():
                self.add(f"{cell} = {self.value(term)};")

        with self._stream(sweep), self._elements():
            self._lanes(sweep.roots, sweep.stores, body)
        self.stand_ins.update(kept)
        stride = self.threads // nest.team if nest.by_columns else 1
        for fold, state in states.items():
            per_lane = state.endswith("]")
            with self._each_lane() if per_lane and nest.team > 1 else nullcontext():
                self.add(ThreadReduce(state, reducer(fold), state_type(fold), nest.team, stride))
            if per_lane:
                self.stand_ins[fold] = state
            else:
                self.bind(fold, state)

    def _kept_array(self, term: Scalar) -> str:
        name = self.fresh("kept")
        self.add(f"{value_type(term.dtype)} {name}[{self.nest.steps}][{self.width}];")
        return f"{name}[k][{self.lane}]"

    @contextmanager
    def _stream(self, sweep: Sweep) -> Iterator[None]:
        nest = self.nest
        if not nest.streams:
            yield
            return
        before, stop = dict(self.stand_ins), self.index(nest.element.extent)
        loop = (
            f"for ({self.index_type} start = 0; start < {stop}; start += {nest.steps * nest.team})"
        )
        with self.block(f"#pragma unroll 1\n{loop}"):
            self._preload(sweep.terms())
            yield
        self.stand_ins = before

    def _store_once(self, stores: Sequence[Store]) -> None:
        if self.nest.team > 1 and any(map(is_in_place, stores)):
            self.add("__syncthreads();  // The whole team has read what is overwritten next.")
        with self._when([*self._active, "rank == 0"]) if stores else nullcontext():
            if self.nest.by_columns:
                self._lanes([], stores)
                return
            values = [self.value(store.value) for store in stores]
            for store, value in zip(stores, values, strict=True):
                self.add(f"write({self.address(store.buffer, store.offset)}, {value});")

    def _stage(self, is_store: bool) -> None:
        for each in self.section.transposes:
            rows, columns, pitch = each.capacity
            if not is_store:
                self.add(f"__shared__ {NAMES[each.dtype]} {each.tile}[{rows * pitch}];")
            if each.is_store == is_store:
                self.value(each.start)
                shape = f"{self.threads}, {rows}, {columns}, {pitch}"
                memory = f"{self.address(each.buffer, each.start)}, {self.index(each.stride)}"
                edges = f"{self.index(each.rows)}, {self.index(each.columns)}"
                self.add(
                    f"stage_{'out' if is_store else 'in'}<{shape}>({each.tile}, {memory}, {edges});"
                )
