"""A kernel's translation unit: its functions, and the entry points that call them."""

from __future__ import annotations

import hashlib
import re
import textwrap
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from torchfuse.codegen.cross_thread import lower_thread_reductions, method_of
from torchfuse.codegen.expressions import Dialect
from torchfuse.codegen.headers import on_demand, prelude
from torchfuse.codegen.printer import print_function
from torchfuse.codegen.spelling import (
    atom_text,
    braced,
    call,
    index_text,
    noting_headers,
    parameter_type,
)
from torchfuse.ir.dtypes import NAMES
from torchfuse.ir.index import Index, Symbol, at_most
from torchfuse.kernel.build import Kernel
from torchfuse.kernel.memory import Buffer
from torchfuse.schedule.statements import (
    Binding,
    For,
    Function,
    Method,
    Schedule,
    Stage,
    ThreadReduce,
    every,
)
from torchfuse.targets import GpuTarget, Target

#: Stand for the names of the kernel and of a function, which are derived from their text.
_KERNEL, _FUNCTION = "@kernel@", "@function@"

Arguments = Mapping[Buffer | Symbol, str]


@dataclass(frozen=True)
class Launch:
    #: Added to the kernel's name to give the entry point's.
    suffix: str
    blocks: Index
    threads: int
    #: Dynamic shared memory, which only CUDA needs.
    shared_bytes: int = 0


@dataclass(frozen=True)
class Code:
    """A printed schedule. Entry points take the parameters, the workspaces, then the symbols."""

    name: str
    #: The same for all kernels of a target.
    prelude: str
    #: What this kernel needs beyond the prelude.
    headers: str
    text: str
    launches: tuple[Launch, ...]
    workspaces: dict[Buffer, Index]
    #: Python conditions on the symbols, under which this code is the right one.
    guards: list[str]
    #: The CPU runs them all in one call.
    stages: int
    reduce_methods: tuple[str, ...]
    bytes_moved: int

    @property
    def source(self) -> str:
        return f"{self.prelude}\n{self.headers}{self.text}"


def print_kernel(kernel: Kernel, schedule: Schedule, target: Target) -> Code:
    unit = _Unit(kernel, schedule)
    if isinstance(target, GpuTarget):
        suffixes = [f"_stage{k}" * (len(schedule.stages) > 1) for k in range(len(schedule.stages))]
        launches = [
            Launch(
                suffix,
                sum(each.blocks for each in stage.functions),
                stage.threads,
                max(each.kept_bytes for each in stage.functions) * (target.dialect == "cuda"),
            )
            for suffix, stage in zip(suffixes, schedule.stages, strict=True)
        ]
        entries = [
            unit.gpu_entry(stage, suffix, target)
            for suffix, stage in zip(suffixes, schedule.stages, strict=True)
        ]
        statements = every(s for stage in schedule.stages for f in stage.functions for s in f.body)
        methods = [
            method_of(s, target.warp_size) for s in statements if isinstance(s, ThreadReduce)
        ]
    else:
        launches, entries = [Launch("", 1, 1)], [unit.cpu_entry()]
        methods = [Method.NONE] * any(section.reductions for section in kernel.sections)
    functions = [text.replace(_FUNCTION, name) for text, name in unit.functions.items()]
    name, text = _named(kernel, "\n\n".join([*functions, *entries]))
    return Code(
        name=name,
        prelude=prelude(target),
        headers=on_demand(unit.headers, target),
        text=text,
        launches=tuple(launches),
        workspaces=schedule.workspaces,
        guards=schedule.guards,
        stages=len(schedule.stages),
        reduce_methods=tuple(dict.fromkeys(method.value for method in methods)),
        bytes_moved=schedule.bytes_moved,
    )


def _named(kernel: Kernel, body: str) -> tuple[str, str]:
    """A readable name that no other text has, and the text under a comment that lists its ops."""
    *ops, dominant = (
        re.sub(r"[^\w.]", "", op, flags=re.A) for op in (*kernel.ops, kernel.dominant_op)
    )
    words = [*dict.fromkeys(map(_word, ops))][:4]
    if _word(dominant) not in words:
        words[-1] = _word(dominant)
    comment = textwrap.fill(", ".join(ops), 100, initial_indent="// ", subsequent_indent="// ")
    text = f"{comment}\nnamespace tf {{\n\n{body}\n\n}}  // namespace tf\n"
    digest = hashlib.sha256(text.encode()).hexdigest()[:10]
    name = "_".join([*words, digest])
    return name, text.replace(_KERNEL, name)


def _word(op: str) -> str:
    return re.sub(r"^\w+\._*(native_)?|_*\..*$", "", op)


def _size(size: Index, prefix: str = "") -> str:
    """The text of a size in an entry point, where the symbols are 64 bits wide."""
    return index_text(
        size,
        lambda atom: (
            prefix + atom.name
            if isinstance(atom, Symbol)
            else atom_text(atom, "i64", lambda part: _size(part, prefix))
        ),
    )


class _Unit:
    def __init__(self, kernel: Kernel, schedule: Schedule) -> None:
        self.schedule = schedule
        buffers = (*kernel.parameters, *schedule.workspaces)
        self.declared = [f"{parameter_type(each)} {each.name}" for each in buffers]
        self.declared += [f"i64 {symbol.name}" for symbol in kernel.symbols]
        #: The name of each distinct text. In a batch, tensors of one shape share a function.
        self.functions: dict[str, str] = {}
        self.headers: set[str] = set()

    def _add(self, function: Function, dialect: Dialect) -> tuple[str, Arguments]:
        with noting_headers(self.headers):
            text, arguments = print_function(function, _FUNCTION, dialect)
        return self.functions.setdefault(text, f"{_KERNEL}_section{len(self.functions)}"), arguments

    def cpu_entry(self) -> str:
        fields = [f"{each};" for each in (*self.declared, "i64 threads")]
        lines = [braced("struct Arguments", fields) + ";"]
        lines += "const Arguments& a = *(const Arguments*)packed;", "int status = 0;"
        for stage in self.schedule.stages:
            calls = ["int found = 0;"]
            for k, function in enumerate(stage.functions):
                name, arguments = self._add(function, Dialect(on_gpu=False, index_type="i64"))
                worker = f"worker.rotated({k})" if k and not _has_many_tasks(function) else "worker"
                calls.append(
                    f"found |= {call(name, [worker, *(f'a.{a.name}' for a in arguments)])};"
                )
            work = braced("[&](Worker worker)", [*calls, "return found;"])
            lines.append(f"status |= in_parallel({_threads(stage)}, {work});")
        return braced(f'extern "C" int {_KERNEL}(const char* packed)', [*lines, "return status;"])

    def gpu_entry(self, stage: Stage, suffix: str, target: GpuTarget) -> str:
        dialect = Dialect(True, NAMES[self.schedule.index_dtype], stage.threads)
        callers: dict[str, list[tuple[Index, Arguments]]] = defaultdict(list)
        for function in stage.functions:
            name, arguments = self._add(
                lower_thread_reductions(function, target.warp_size), dialect
            )
            callers[name].append((function.blocks, arguments))
        # With a least of 1 block, ptxas takes the registers that keep every load in flight.
        bounds = f"{stage.threads}{' TF_LEAST_BLOCKS' if stage.is_light else ', 1'}"
        head = f'extern "C" __global__ void __launch_bounds__({bounds})\n{_KERNEL}{suffix}'
        return braced(call(head, self.declared), _dispatch(callers))


def _has_many_tasks(function: Function) -> bool:
    """Then a thread takes the same share of each section. The pieces of a cat share cache lines."""
    match function.body:
        case [For(tasks, _, Binding.TASKS)]:
            return not at_most(tasks.extent, 15)
    return False


def _threads(stage: Stage) -> str:
    if any(at_most(each.limit, each.index) for each in stage.worth_threads):
        return "1"
    unknown = [each for each in stage.worth_threads if not at_most(each.index + 1, each.limit)]
    tests = " && ".join(f"{_size(each.limit, 'a.')} > {each.index}" for each in unknown)
    return f"{tests} ? a.threads : 1" if tests else "a.threads"


def _dispatch(callers: Mapping[str, list[tuple[Index, Arguments]]]) -> list[str]:
    """Each section has a range of blocks. Equal ones pick their tensors, then share one call."""
    if [len(each) for each in callers.values()] == [1]:
        [(function, [(_, arguments)])] = callers.items()
        return [f"{call(function, ['blockIdx.x', *(each.name for each in arguments)])};"]
    lines = ["i64 block = blockIdx.x;"]
    for function, ranges in callers.items():
        (blocks, first), *others = ranges
        names, inside = [each.name for each in first], []
        if others:
            chosen = [f"my_{own}" for own in first.values()]
            inside = ["i64 first = 0;", *map("auto {} = {};".format, chosen, names)]
            names = chosen
        for more, arguments in others:
            picks = map("{} = {};".format, names, (each.name for each in arguments))
            inside.append(
                braced(f"if (block >= {_size(blocks)})", [*picks, f"first = {_size(blocks)};"])
            )
            blocks += more
        inside += f"{call(function, ['block - first' if others else 'block', *names])};", "return;"
        lines += braced(f"if (block < {_size(blocks)})", inside), f"block -= {_size(blocks)};"
    return lines[:-1]
