"""Runs GPU kernel text on the CPU, and reports the faults that a GPU would hide or die of."""

from __future__ import annotations

import ctypes
import functools
import mmap
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.resources import files

from torchfuse.errors import TorchfuseError
from torchfuse.runtime.cache import KernelCache
from torchfuse.runtime.cpp import load_library

#: Memory that may be touched: its address, its byte length and, optionally, its element size.
Span = tuple[int, ...]
#: (grid, block, packed arguments, spans) -> status bits
Launch = Callable[[int, int, bytes, Sequence[Span]], int]

# Hidden visibility keeps the loader from merging the statics of different libraries.
_FLAGS = ("-O1", "-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing", "-fvisibility=hidden")
_MAX_GRID = 2**31 - 1
_MAX_BLOCK = 1024
# Not a power of two, or the tops of all stacks would share one set of the cache.
_STACK_BYTES = 64 * 1024 + 320

# Launches share the stacks, and those of one library its shared memory too.
_one_launch = threading.Lock()
_reversed = ContextVar("reversed_threads", default=False)


class EmulatorError(TorchfuseError):
    """An emulated kernel did something that is illegal or undefined on a GPU."""


class _Request(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint64),
        ("block", ctypes.c_uint64),
        ("reversed", ctypes.c_uint64),
        ("arguments", ctypes.c_char_p),
        ("argument_bytes", ctypes.c_uint64),
        ("ranges", ctypes.POINTER(ctypes.c_uint64)),
        ("range_count", ctypes.c_uint64),
        ("stacks", ctypes.c_void_p),
        ("stack_bytes", ctypes.c_uint64),
        ("status", ctypes.c_uint64),
        ("fault", ctypes.c_char * 256),
    )


@contextmanager
def reversed_threads() -> Iterator[None]:
    """Run blocks, warps and lanes from last to first, which exposes the other half of the races."""
    token = _reversed.set(True)
    try:
        yield
    finally:
        _reversed.reset(token)


def load(source: str, names: Sequence[str], cache: KernelCache) -> dict[str, Launch]:
    """Compile a GPU translation unit for the host, and return a launcher for each named kernel."""
    header = files(__package__).joinpath("emulator.h").read_text()
    entries = "".join(f"TF_EMULATE({name})\n" for name in names)
    library = load_library(f"{header}#line 1\n{source}\n{entries}", _FLAGS, cache)
    bounds = {
        name: min(int(threads), _MAX_BLOCK)
        for threads, name in re.findall(r"__launch_bounds__\((\d+)[^)]*\)\s*(\w+)", source)
    }
    return {
        name: functools.partial(_launch, library, name, bounds.get(name, _MAX_BLOCK))
        for name in names
    }


def _launch(
    library: ctypes.CDLL,
    name: str,
    max_block: int,
    grid: int,
    block: int,
    arguments: bytes,
    ranges: Sequence[Span],
) -> int:
    if not 1 <= grid <= _MAX_GRID:
        raise EmulatorError(f"kernel {name}: illegal grid of {grid} blocks")
    if not 1 <= block <= max_block:
        raise EmulatorError(f"kernel {name}: illegal block of {block} threads (1 to {max_block})")
    table = _range_table(ranges)
    request = _Request(
        grid=grid,
        block=block,
        reversed=_reversed.get(),
        arguments=arguments,
        argument_bytes=len(arguments),
        ranges=(ctypes.c_uint64 * len(table))(*table),
        range_count=len(table) // 3,
        stack_bytes=_STACK_BYTES,
    )
    with _one_launch:
        request.stacks = ctypes.addressof(_stacks())
        getattr(library, f"emulate_{name}")(ctypes.byref(request))
    if request.fault:
        raise EmulatorError(f"kernel {name}: {request.fault.decode()}")
    return int(request.status)


def _range_table(ranges: Sequence[Span]) -> list[int]:
    """Flat (begin, furthest end so far, skew) triples, so that a binary search handles overlaps."""
    table = [0, 0, 0]  # every address finds an entry at or below it
    for address, length, *itemsize in sorted(ranges):
        table += address, max(table[-2], address + length), address % itemsize[0] if itemsize else 0
    return table


@functools.cache
def _stacks() -> ctypes.c_char:
    pages = mmap.mmap(-1, _MAX_BLOCK * _STACK_BYTES, flags=mmap.MAP_PRIVATE)
    return ctypes.c_char.from_buffer(pages)
