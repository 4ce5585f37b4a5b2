"""What a schedule makes of a kernel: typed statements over terms, with no text.

A statement holds whole formulas. The printer computes each part of them once, and as far out as
its axes and the writes before it allow.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple, TypeAlias

import torch

from torchfuse.ir.index import Axis, Index
from torchfuse.ir.reducers import State
from torchfuse.ir.scalar import Load, Scalar
from torchfuse.kernel.memory import Buffer, RunCopy, Store, Transpose


@dataclass(eq=False, repr=False)
class Variable(Scalar):
    """Registers: one for each point of the axes `at`. On the CPU, that is one vector's lanes."""

    name: str
    dtype: torch.dtype
    at: tuple[Index, ...]

    @property
    def children(self) -> Sequence[Index]:
        return self.at

    def rebuild(self, children: Sequence[Index]) -> Variable:
        return type(self)(self.name, self.dtype, tuple(children))

    def __str__(self) -> str:
        return self.name + "".join(f"[{each}]" for each in self.at)


class Pack(Variable):
    """A GPU variable whose last axis holds neighbouring elements, just as memory does."""


@dataclass(eq=False, repr=False)
class Below(Scalar):
    """`index < limit`. It is never simplified: a thread's index may run past its axis's extent."""

    index: Index
    limit: Index
    dtype = torch.bool

    @property
    def children(self) -> Sequence[Index]:
        return self.index, self.limit

    def rebuild(self, children: Sequence[Index]) -> Below:
        return Below(*children)

    def __str__(self) -> str:
        return f"{self.index} < {self.limit}"


class Binding(Enum):
    """Who runs the iterations of a loop."""

    #: One thread, in order. The compiler may unroll it, must not, or must.
    SERIAL = "serial"
    ROLLED = "rolled"
    UNROLLED = "unrolled"
    #: The CPU's threads each take a run of them.
    TASKS = "tasks"
    #: The same, but a thread that has finished its run takes from its neighbours'.
    SHARED_TASKS = "shared tasks"
    #: One for each block of a GPU's grid, and one for each thread of a block or of the CPU.
    BLOCKS = "blocks"
    THREADS = "threads"


@dataclass(frozen=True)
class For:
    axis: Axis
    body: Body
    binding: Binding = Binding.SERIAL
    start: Index = 0
    #: Where the loop ends. None stands for the axis's extent.
    stop: Index | None = None
    step: int = 1


@dataclass(frozen=True)
class Let:
    """In the body, `axis` is `index`; or 0, where `when` is given and does not hold."""

    axis: Axis
    index: Index
    body: Body
    when: Scalar | None = None


@dataclass(frozen=True)
class Vector:
    """Runs the body for the points of `axis` from `start` on, one in each lane of a CPU vector."""

    axis: Axis
    start: Index
    body: Body
    #: How many points are left, where they may not fill the vector.
    count: Index | None = None


@dataclass(frozen=True)
class If:
    conditions: tuple[Scalar, ...]
    body: Body
    #: Axes that may be out of range outside it, so that what varies with them must stay inside.
    guarded: tuple[Axis, ...] = ()


@dataclass(frozen=True)
class Declare:
    variable: Variable
    initial: Scalar | None = None


@dataclass(frozen=True)
class Assign:
    """Like `Write`, it computes all the values before it changes anything."""

    variables: tuple[Variable, ...]
    values: State


@dataclass(frozen=True)
class Write:
    stores: tuple[Store, ...]


@dataclass(frozen=True)
class Prefetch:
    load: Load[Buffer]


class Lines(NamedTuple):
    """Runs of neighbouring elements, each `pitch` after the last."""

    first: Load[Buffer]
    pitch: Index


@dataclass(frozen=True)
class Turn:
    """On the CPU: element k of each of `count` lines of `source` goes to line k of `target`."""

    target: Lines
    source: Lines
    count: Index
    length: Index


@dataclass(frozen=True)
class MovePack:
    """One wide access on a GPU. A float32 pack that goes to a bfloat16 buffer is rounded."""

    pack: Pack
    buffer: Buffer
    offset: Index
    aligned: bool
    is_store: bool
    #: The first lane to move and the first to leave, if not all. A load may take others too.
    lanes: tuple[Index, Index] | None = None
    #: How many elements from `offset` on are sure to exist, if the buffer may end within the pack.
    room: Index | None = None
    #: With `lanes`, how many of them one access takes.
    unit: int = 1


@dataclass(frozen=True)
class Shift:
    """`pack` takes the lanes of `source` from lane `by` on."""

    pack: Pack
    source: Pack
    by: Index


@dataclass(frozen=True)
class Relay:
    """A store of up to `count` lanes that is out of line. The whole warp must reach it, since
    neighbouring threads make whole packs between them. A thread stores if `conditions` hold.
    """

    pack: Pack
    buffer: Buffer
    offset: Index
    count: Index
    #: How many lanes one access takes.
    unit: int
    conditions: tuple[Scalar, ...] = ()


@dataclass(frozen=True)
class Barrier:
    """A block's threads wait for each other. On the CPU, no load is kept in a register past it."""


@dataclass(frozen=True)
class Break:
    """Leaves the innermost loop."""

    when: Scalar


@dataclass(frozen=True)
class LaneReduce:
    """Declares `result` as the fold of the lanes of a CPU vector."""

    reducer: str
    result: Variable
    vector: Scalar


@dataclass(frozen=True)
class ThreadReduce:
    """Each of `threads` threads, `stride` apart, holds part of `state` and must get the whole."""

    reducer: str
    state: tuple[Variable, ...]
    threads: int
    stride: int


@dataclass(frozen=True)
class ThreadScan(ThreadReduce):
    """Each thread also gets the fold of the threads before it. `before` starts as the identity."""

    before: tuple[Variable, ...]


class Method(str, Enum):
    NONE = "none"
    WARP = "warp"
    BLOCK = "block"
    DISCRETE = "discrete"


@dataclass(frozen=True)
class SharedSlots:
    """Declares shared memory for `count` states, whose fields have these dtypes."""

    dtypes: tuple[torch.dtype, ...]
    count: int


@dataclass(frozen=True)
class HelperCall:
    """What the cross-thread pass makes of a `ThreadReduce`."""

    method: Method
    reduce: ThreadReduce
    shared: SharedSlots | None


Compound = For | Let | Vector | If
Statement: TypeAlias = (
    Compound | Declare | Assign | Write | Prefetch | MovePack | Shift | Relay | Transpose | RunCopy
    | Turn | Barrier | Break | LaneReduce | ThreadReduce | SharedSlots | HelperCall
)  # fmt: skip
Body: TypeAlias = Sequence[Statement]


def every(body: Iterable[Statement]) -> Iterator[Statement]:
    """The statements at all depths, each before those inside it."""
    for statement in body:
        yield statement
        if isinstance(statement, Compound):
            yield from every(statement.body)


def changed_by(statement: Statement) -> Sequence[Buffer | str]:
    """The buffers, and the names of the variables, that it writes to itself."""
    match statement:
        case Declare(variable) | LaneReduce(_, variable) | Shift(variable):
            return [variable.name]
        case HelperCall(_, ThreadScan(state=state, before=before)):
            return [each.name for each in (*state, *before)]
        case Assign(state) | ThreadReduce(_, state) | HelperCall(_, ThreadReduce(_, state)):
            return [each.name for each in state]
        case Write(stores):
            return [store.buffer for store in stores]
        case MovePack():
            return [statement.buffer if statement.is_store else statement.pack.name]
        case Relay(_, buffer):
            return [buffer]
        case Turn(target):
            return [target.first.buffer]
        case Transpose() | RunCopy():
            return [statement.buffer if statement.is_store else statement.tile]
    return []


@dataclass(frozen=True)
class Function:
    """One loop nest."""

    body: Body
    #: The lanes of its vectors, on the CPU.
    lanes: Axis | None = None
    #: How many blocks run it, on a GPU.
    blocks: Index = 1
    #: The bytes of `Kept` buffers in each.
    kept_bytes: int = 0


@dataclass(frozen=True)
class Stage:
    """Independent functions. The next stage starts when all of them have ended."""

    functions: Sequence[Function]
    #: The threads in a block, on a GPU.
    threads: int = 1
    #: On the CPU, other threads are woken only if each of these holds.
    worth_threads: tuple[Below, ...] = ()
    #: On a GPU, whether each thread holds so little that it is many threads that hide latency.
    is_light: bool = False


@dataclass(frozen=True)
class Schedule:
    stages: Sequence[Stage]
    #: The number of elements in each workspace.
    workspaces: dict[Buffer, Index]
    index_dtype: torch.dtype
    #: Python conditions on the symbols, under which this schedule is the right one.
    guards: list[str]
    bytes_moved: int
