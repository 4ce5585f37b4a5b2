"""Prints the statements of one function, for any target."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torchfuse.codegen.expressions import Dialect, Expressions
from torchfuse.codegen.scopes import Scopes
from torchfuse.codegen.spelling import (
    braced,
    call,
    need_header,
    parameter_type,
    state_type,
    value_type,
)
from torchfuse.ir.dtypes import NAMES
from torchfuse.ir.index import Axis, Symbol, fixed
from torchfuse.ir.reducers import FIELDS, REDUCERS
from torchfuse.ir.term import axes_of
from torchfuse.kernel.memory import (
    Buffer,
    Kept,
    Role,
    RunCopy,
    SharedTile,
    SharedTranspose,
    Store,
    Transpose,
)
from torchfuse.schedule.statements import (
    Assign,
    Barrier,
    Binding,
    Body,
    Break,
    Compound,
    Declare,
    For,
    Function,
    HelperCall,
    If,
    LaneReduce,
    Let,
    Method,
    MovePack,
    Pack,
    Prefetch,
    Relay,
    SharedSlots,
    Shift,
    Statement,
    ThreadScan,
    Turn,
    Variable,
    Vector,
    Write,
    changed_by,
    every,
)

_PRAGMAS = {Binding.ROLLED: "#pragma unroll 1\n", Binding.UNROLLED: "#pragma unroll\n"}


def print_function(
    function: Function, name: str, dialect: Dialect
) -> tuple[str, dict[Buffer | Symbol, str]]:
    """The function's text, and its name for each buffer and symbol that it takes."""
    printer = _Printer(dialect, function.lanes, Scopes(_changed_in(function.body)))
    printer.body(function.body)
    lines = [_tile_declaration(tile, dialect) for tile in printer.tiles]
    lines += printer.scopes.close()
    declared = [f"{_argument_type(each, dialect)} {own}" for each, own in printer.arguments.items()]
    if dialect.on_gpu:
        head = call(f"TF_INLINE void {name}", [f"{dialect.index_type} block", *declared])
    else:
        head = call(f"static __attribute__((noinline)) int {name}", ["Worker worker", *declared])
        lines = ["int status = 0;", *lines, "return status;"]
    return braced(head, lines), printer.arguments


def _tile_declaration(tile: Buffer, dialect: Dialect) -> str:
    if isinstance(tile, SharedTile):
        return f"auto* {tile.name} = shared_tile<{NAMES[tile.dtype]}>({tile.start});"
    if isinstance(tile, Kept):
        need_header("kept.h")
        return f"auto* {tile.name} = kept<{NAMES[tile.dtype]}, {tile.whole}>({tile.start});"
    storage = "alignas(16) __shared__" if dialect.on_gpu else "alignas(64)"
    return f"{storage} {NAMES[tile.dtype]} {tile.name}[{tile.extent}];"


def _argument_type(argument: Buffer | Symbol, dialect: Dialect) -> str:
    if isinstance(argument, Symbol):
        return dialect.index_type
    # With __restrict__, a load may sink past the barrier that comes before another thread's store.
    shared = dialect.on_gpu and argument.role is Role.IN_PLACE
    return parameter_type(argument) + " __restrict__" * (not argument.by_value and not shared)


def _changed_in(body: Body) -> list[Buffer | str]:
    return [place for statement in every(body) for place in changed_by(statement)]


def _width(pack: Pack) -> int:
    [lane] = axes_of(pack.at[-1])
    return fixed(lane.extent)


def _slots_name(slots: SharedSlots) -> str:
    return "_".join(["shared", *map(value_type, slots.dtypes), str(slots.count)])


class _Printer(Expressions):
    def body(self, body: Body) -> None:
        for statement in body:
            if isinstance(statement, Compound):
                # Braces keep apart the names that neighbouring blocks declare.
                alike = sum(type(each) is type(statement) for each in body)
                self._block(statement, needs_braces=alike > 1 or statement is not body[-1])
            else:
                for line in self._lines(statement):
                    self.scopes.add(line)
                self.scopes.change(changed_by(statement))

    def _block(self, block: Compound, needs_braces: bool) -> None:
        scopes, outside = self.scopes, (self.along, self.count)
        header, start = self._opening(block)
        scopes.open()
        if isinstance(block, If):
            for each in block.guarded:
                scopes.bind(each, scopes.text(each))
        elif start is None:
            scopes.bind(block.axis, block.axis.name)
        elif start.isdigit() and not isinstance(block, Vector):
            scopes.bind(block.axis, start)
        else:
            scopes.add(f"const {self.dialect.index_type} {block.axis} = {start};")
            scopes.bind(block.axis, block.axis.name)
        if isinstance(block, For) and header:  # An iteration sees what the one before changed.
            scopes.change(_changed_in(block.body))
        if isinstance(block, Vector):
            self.along, self.count = block.axis, block.count
        self.body(block.body)
        self.along, self.count = outside
        lines = scopes.close()
        for line in [braced(header, lines)] if header or needs_braces else lines:
            scopes.add(line)

    def _opening(self, block: Compound) -> tuple[str, str | None]:
        """A block's header, and the value of its axis unless the header gives it one."""
        ctype, value = self.dialect.index_type, self.value
        match block:
            case If(conditions):
                return f"if ({' && '.join(map(value, conditions))})", None
            case Vector(_, start) | Let(_, start, _, None):
                return "", self.inline(start)
            case Let(_, index, _, when):
                assert when is not None
                return "", f"{value(when)} ? {value(index)} : 0"
            case For(_, _, Binding.BLOCKS):
                return "", None
            case For(_, _, Binding.THREADS) if not self.dialect.on_gpu:
                return "", "worker.index"
            case For(axis, _, Binding.THREADS):  # The remainder tells the compiler its range.
                return "", f"threadIdx.x % {axis.extent}"
            case For(Axis(extent=1), _, Binding.UNROLLED):
                return "", "0"
            case For(axis, _, Binding.TASKS):
                tasks = value(axis.extent)
                self.scopes.add(
                    f"const i64 begin = worker.begin({tasks}), end = worker.end({tasks});"
                )
                self.scopes.add("if (begin >= end) return 0;")
                return f"for (i64 {axis} = begin; {axis} < end; ++{axis})", None
            case For(axis, _, Binding.SHARED_TASKS):
                tasks = value(axis.extent)
                self.scopes.add(f"Helping helping{{worker, {tasks}}};")
                return f"for (i64 {axis}; ({axis} = helping.next()) < {tasks};)", None
        assert isinstance(block, For)
        axis, stop = block.axis, block.axis.extent if block.stop is None else block.stop
        advance = f"++{axis}" if block.step == 1 else f"{axis} += {block.step}"
        loop = f"for ({ctype} {axis} = {value(block.start)}; {axis} < {value(stop)}; {advance})"
        return _PRAGMAS.get(block.binding, "") + loop, None

    def _lines(self, statement: Statement) -> Sequence[str]:
        match statement:
            case Declare():
                return [self._declaration(statement)]
            case Assign((variable,), (value,)):
                return [self._assignment(variable, self.inline(value))]
            case Assign(variables, values):
                return [*map(self._assignment, variables, [*map(self.value, values)])]
            case Write(stores):
                for store in stores:
                    self.value(store.value)
                return [*map(self._store, stores)]
            case Prefetch(load):
                return [f"prefetch({self.name_of(load.buffer)}, {self.value(load.offset)});"]
            case MovePack():
                return [self._move(statement)]
            case Shift(pack, source, by):
                shifted = f"shifted<{_width(pack)}>({self.element(source)}, {self.value(by)})"
                return [self._filling(pack, shifted)]
            case Relay():
                return [self._relay(statement)]
            case SharedTranspose():
                return [self._shared_transpose(statement)]
            case Transpose():
                return [self._transpose(statement)]
            case RunCopy():
                return [self._run_copy(statement)]
            case Turn(target, source, count, length):
                sides = (
                    f"{self.address(first.buffer, first.offset)}, {self.value(pitch)}"
                    for first, pitch in (target, source)
                )
                return [f"{call('transpose', [*sides, self.value(count), self.value(length)])};"]
            case Barrier():
                return ["__syncthreads();" if self.dialect.on_gpu else "load_afresh();"]
            case Break(when):
                return [f"if ({self.value(when)}) break;"]
            case LaneReduce(reducer, result, vector):
                combine = self._combiner(reducer, [result.dtype])
                return [f"const auto {result.name} = fold({self.inline(vector)}, {combine});"]
            case SharedSlots(dtypes, count):
                buffer = f"shared_buffer<{state_type(dtypes)}, {count}>()"
                return [f"auto* {_slots_name(statement)} = {buffer};"]
            case HelperCall():
                return self._helper_call(statement)
        raise AssertionError(f"the cross-thread pass has left {statement}")

    def _declaration(self, declare: Declare) -> str:
        variable, initial = declare.variable, declare.initial
        if self.lanes and initial:
            return f"auto {variable.name} = {self.vector(initial)};"
        extents = [each.extent for each in variable.at if isinstance(each, Axis)]
        ctype = value_type(variable.dtype)
        if isinstance(variable, Pack):
            ctype = f"Pack<{NAMES[variable.dtype]}, {extents.pop()}>"
        head = f"{ctype} {variable.name}{''.join(f'[{extent}]' for extent in extents)}"
        if initial is None:
            return f"{head};"
        text = self.value(initial)
        return f"{head};\nfill({variable.name}, {text});" if extents else f"{head} = {text};"

    def _assignment(self, variable: Variable, text: str) -> str:
        if not isinstance(variable, Pack):
            return f"{self.element(variable)} = {text};"
        lane = self.value(variable.at[-1])
        return f"{self.element(variable)}[{lane}] = narrow<{NAMES[variable.dtype]}>({text});"

    def _store(self, store: Store) -> str:
        buffer, offset = store.buffer, store.offset
        if buffer.is_tile and self.dialect.on_gpu:
            narrowed = f"narrow<{NAMES[buffer.dtype]}>({self.value(store.value)})"
            return f"{self.name_of(buffer)}[{self.value(offset)}] = {narrowed};"
        if not self.varies(offset):
            return f"write({self.address(buffer, offset)}, {self.value(store.value)});"
        vector = self.vector(store.value)
        if self.is_contiguous(offset):
            return f"store({self.address(buffer, offset)}, {vector}{self.counted(buffer)});"
        return (
            f"scatter({self.name_of(buffer)}, {vector}, {self.in_use()}, {self.by_lane(offset)});"
        )

    def _move(self, move: MovePack) -> str:
        address = self.address(move.buffer, move.offset)
        edges = [self.value(each) for each in (*(move.lanes or ()), move.room) if each is not None]
        if isinstance(move.buffer, Kept):
            helper, how = "_kept", []
            address = f"{self.name_of(move.buffer)}, {self.value(move.offset)}"
        elif move.lanes:
            need_header("edges.h")
            helper, how = "_some", [str(move.unit)]
        else:
            helper, how = "", [str(move.aligned).lower()]
        if not move.is_store:
            shape = ", ".join([str(_width(move.pack)), *how])
            return self._filling(move.pack, call(f"load{helper}<{shape}>", [address, *edges]))
        pack = self._stored(move.pack, move.buffer)
        return f"store{helper}<{', '.join(how)}>({', '.join([address, pack, *edges])});"

    def _relay(self, relay: Relay) -> str:
        need_header("edges.h")
        count, exists = self.value(relay.count), " && ".join(map(self.value, relay.conditions))
        place = self.name_of(relay.buffer), self.value(relay.offset)
        lanes = (
            self._stored(relay.pack, relay.buffer),
            f"{exists} ? {count} : 0" if exists else count,
        )
        return f"{call(f'store_relayed<{relay.unit}>', [*place, *lanes])};"

    def _stored(self, pack: Pack, buffer: Buffer) -> str:
        text = self.element(pack)
        return text if pack.dtype == buffer.dtype else f"round_to_bf16({text})"

    def _filling(self, pack: Pack, text: str) -> str:
        declared = "const auto " * (len(pack.at) == 1)  # An array of packs has a Declare.
        return f"{declared}{self.element(pack)} = {text};"

    def _transpose(self, copy: Transpose) -> str:
        memory = f"{self.address(copy.buffer, copy.start)}, {self.value(copy.stride)}"
        tile, rows, columns = self.name_of(copy.tile), *map(self.value, (copy.rows, copy.columns))
        if copy.is_store:
            return f"transpose({memory}, {tile}, {copy.capacity[2]}, {rows}, {columns});"
        return f"transpose({tile}, {copy.capacity[2]}, {memory}, {columns}, {rows});"

    def _shared_transpose(self, copy: SharedTranspose) -> str:
        need_header("tiles.h")
        shape = ", ".join(map(str, (*copy.capacity, *copy.gaps)))
        packs = f"{self.dialect.threads}, {copy.unit}, {str(copy.is_whole).lower()}"
        helper = f"tile_{'out' if copy.is_store else 'in'}<Tile<{shape}>, {packs}>"
        start, stride, *sizes = map(self.value, copy.children[: 4 if copy.is_store else 5])
        # The helper multiplies in the stride's type, and a literal would be 32 bits wide.
        place = self.name_of(copy.buffer), start, f"{self.dialect.index_type}({stride})"
        return f"{call(helper, [self.name_of(copy.tile), *place, *sizes])};"

    def _run_copy(self, run: RunCopy) -> str:
        need_header("edges.h")
        shape = f"{self.dialect.threads}, {run.tile.extent}, {str(run.aligned).lower()}"
        sizes = [run.start, run.length, *([] if run.is_store else [run.room])]
        arguments = [self.name_of(run.tile), self.name_of(run.buffer), *map(self.value, sizes)]
        return f"{call(f'run_out<{shape}>' if run.is_store else f'run_in<{shape}>', arguments)};"

    def _helper_call(self, helper: HelperCall) -> list[str]:
        reduce = helper.reduce
        dtypes = [each.dtype for each in reduce.state]
        shape = f"{reduce.stride}, " * (helper.method is Method.DISCRETE) + str(reduce.threads)
        is_scan = isinstance(reduce, ThreadScan)
        states = [reduce.state, *([reduce.before] if isinstance(reduce, ThreadScan) else [])]
        fields = [[*map(self.element, state)] for state in states]
        arguments = [
            each[0] if len(each) == 1 else f"{state_type(dtypes)}{{{', '.join(each)}}}"
            for each in fields
        ]
        arguments += [_slots_name(helper.shared)] if helper.shared else []
        arguments.append(self._combiner(reduce.reducer, dtypes))
        function = f"{helper.method.value}_{'scan' if is_scan else 'reduce'}<{shape}>"
        whole = f"{function}({', '.join(arguments)})"
        if len(dtypes) == 1 and not is_scan:
            return [f"{arguments[0]} = {whole};"]
        name = self.fresh("whole")
        lines = [f"const auto {name} = {whole};"]
        for own, side in zip(fields, (".total", ".before") if is_scan else ("",), strict=True):
            parts = [f".{each}" for each in FIELDS] if len(own) > 1 else [""]
            lines += map(f"{{}} = {name}{side}{{}};".format, own, parts)
        return lines

    def _combiner(self, reducer: str, dtypes: Sequence[torch.dtype]) -> str:
        return combiner(reducer, dtypes, self.dialect, self.lanes)


def combiner(
    reducer: str, dtypes: Sequence[torch.dtype], dialect: Dialect, lanes: Axis | None = None
) -> str:
    """A reducer's `combine` as a lambda, of two states or of two CPU vectors."""
    inner, several = Expressions(dialect, lanes, Scopes(())), len(dtypes) > 1
    a, b = (
        tuple(
            Variable(side + f".{field}" * several, dtype, (lanes,) if lanes else ())
            for field, dtype in zip(FIELDS, dtypes, strict=False)
        )
        for side in "ab"
    )
    fields = ", ".join(
        map(inner.value if several else inner.inline, REDUCERS[reducer].combine(a, b))
    )
    result = f"return {state_type(dtypes)}{{{fields}}};" if several else f"return {fields};"
    lines = inner.scopes.close()
    head = "[](auto a, auto b)"
    return braced(head, [*lines, result]) if lines else f"{head} {{ {result} }}"
