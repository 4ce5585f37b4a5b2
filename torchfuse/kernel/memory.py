"""The memory that a kernel works on, and the ways that it writes to it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeAlias

import torch

from torchfuse.ir.index import Index
from torchfuse.ir.scalar import Load, Scalar
from torchfuse.ir.term import Term


class Role(Enum):
    INPUT = "input"
    OUTPUT = "output"
    #: Read, and then overwritten.
    IN_PLACE = "in place"
    #: Passes partial results from one stage to the next.
    WORKSPACE = "workspace"
    #: An array of the kernel's own: on the stack, or in a GPU's shared memory.
    TILE = "tile"
    #: A Python number, and a 0-d CPU tensor that a GPU reads. Both are passed by value.
    NUMBER = "number"
    HOST_TENSOR = "host tensor"


@dataclass(eq=False, repr=False)
class Buffer(Term):
    name: str
    role: Role
    dtype: torch.dtype
    #: The elements in a tile. Other buffers are the caller's, and have 0.
    extent: int

    @property
    def by_value(self) -> bool:
        return self.role in (Role.NUMBER, Role.HOST_TENSOR)

    @property
    def is_tile(self) -> bool:
        return self.role is Role.TILE

    @property
    def in_global_memory(self) -> bool:
        return not (self.by_value or self.is_tile)

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False, repr=False)
class SharedTile(Buffer):
    """A tile in the one array of shared memory that all the sweeps of a GPU's launch use."""

    #: In bytes.
    start: int


@dataclass(eq=False, repr=False)
class Kept(Buffer):
    """What a GPU's threads have no registers for. Each touches only its own packs of it."""

    #: In bytes: where it starts in the block's dynamic shared memory, and the size of all that.
    start: int
    whole: int


class Pairs(Buffer):
    """A bfloat16 buffer, seen as 32-bit words that hold two neighbours each."""

    @classmethod
    def of(cls, whole: Buffer) -> Pairs:
        return cls(whole.name, whole.role, torch.int32, whole.extent)

    @property
    def whole(self) -> Buffer:
        return Buffer(self.name, self.role, torch.bfloat16, self.extent)


@dataclass(eq=False, repr=False)
class Store(Term):
    buffer: Buffer
    offset: Index
    value: Scalar

    @property
    def children(self) -> Sequence[Any]:
        return self.offset, self.value

    def rebuild(self, children: Sequence[Any]) -> Store:
        return Store(self.buffer, *children)

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    @property
    def in_place(self) -> bool:
        return self.buffer.role is Role.IN_PLACE

    def read_back(self) -> Load[Buffer]:
        return Load(self.buffer, self.offset, self.dtype)

    def __repr__(self) -> str:
        return f"{self.buffer}[{self.offset}] = {self.value}"


@dataclass(eq=False, repr=False)
class Update(Store):
    """A scatter's store: the reducer `op` joins the value to what is there, as `order` rises."""

    op: str
    order: Index

    @property
    def children(self) -> Sequence[Any]:
        return self.offset, self.value, self.order

    def rebuild(self, children: Sequence[Any]) -> Update:
        offset, value, order = children
        return Update(self.buffer, offset, value, self.op, order)

    def __repr__(self) -> str:
        return f"{self.buffer}[{self.offset}] {self.op}= {self.value}"


Access: TypeAlias = "Load[Buffer] | Store"


@dataclass(eq=False, repr=False)
class Transpose(Term):
    """Copies between `buffer[start + row + column * stride]` and `tile[row * pitch + column]`."""

    buffer: Buffer
    tile: Buffer
    is_store: bool
    #: Of the tile: its rows, columns and pitch.
    capacity: tuple[int, int, int]
    start: Index
    stride: Index
    rows: Index
    columns: Index

    @property
    def children(self) -> Sequence[Index]:
        return self.start, self.stride, self.rows, self.columns

    def rebuild(self, children: Sequence[Index]) -> Transpose:
        return Transpose(self.buffer, self.tile, self.is_store, self.capacity, *children)


@dataclass(eq=False, repr=False)
class SharedTranspose(Transpose):
    """A GPU's block makes the copy together."""

    #: The cells that are left free after every 32 rows, and after every 32 columns.
    gaps: tuple[int, int]
    #: The neighbouring elements that one access takes, and whether all those packs are in line.
    unit: int
    is_whole: bool
    #: How many elements the buffer is sure to have.
    room: Index

    @property
    def children(self) -> Sequence[Index]:
        return *super().children, self.room

    def rebuild(self, children: Sequence[Index]) -> SharedTranspose:
        start, stride, rows, columns, room = children
        sides = self.buffer, self.tile, self.is_store, self.capacity
        packs = self.gaps, self.unit, self.is_whole
        return SharedTranspose(*sides, start, stride, rows, columns, *packs, room)


@dataclass(eq=False, repr=False)
class RunCopy(Term):
    """A GPU's block copies between `buffer[start + k]` and `tile[skew + k]`, for each k < `length`.

    The skew is how far `start` lies past a multiple of 16 bytes, so both sides move whole packs.
    """

    buffer: Buffer
    tile: Buffer
    is_store: bool
    aligned: bool
    start: Index
    length: Index
    #: How many elements from `start` on are sure to exist.
    room: Index

    @property
    def children(self) -> Sequence[Index]:
        return self.start, self.length, self.room

    def rebuild(self, children: Sequence[Index]) -> RunCopy:
        return RunCopy(self.buffer, self.tile, self.is_store, self.aligned, *children)
