"""Compiles C++ with the system's compiler, and loads the result."""

from __future__ import annotations

import ctypes
import math
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from torchfuse.errors import CompilerError
from torchfuse.runtime import artifacts
from torchfuse.runtime.cache import KernelCache, cache_key
from torchfuse.runtime.compiling import (
    compile_error,
    compile_in_parallel,
    file_identity,
    usable_cores,
)
from torchfuse.targets import CpuTarget

Kernel = Callable[[bytes], int]
_Batch = tuple[str, ...]

_LIBRARY_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe")
_KERNEL_FLAGS = (
    "-O2", "-ffp-contract=off", "-fwrapv", "-fno-math-errno", "-fno-trapping-math",
    "-fno-strict-aliasing", "-fopenmp", "-fno-exceptions", "-fno-rtti",
)  # fmt: skip
_KERNELS_IN_BATCH = 12

# No lock guards these: a race only repeats work, and a forked child could inherit a lock held.
_libraries: dict[bytes, ctypes.CDLL] = {}
_binaries: dict[tuple[str | None, str], bytes] = {}
#: Each kernel of a batch has its own entry on disk, and they share one copy here.
_distinct: dict[bytes, bytes] = {}


class MissingCompilerError(CompilerError):
    """Something must be compiled, and there is no compiler."""


class _Store:
    """Binaries by a key that leaves out the compiler, so that they are found where there is none.

    Each entry starts with its compiler's identity. Where there is another, that is a miss.
    """

    def __init__(self, cache: KernelCache) -> None:
        self._cache, self._builder = cache, None
        with suppress(MissingCompilerError):
            self._builder = _command_key(_compiler())

    def get(self, key: str) -> bytes | None:
        if (binary := _binaries.get((self._builder, key))) is None:
            builder, _, binary = (self._cache.get(key) or b"").partition(b" ")
            if not binary or self._builder not in (None, builder.decode()):
                binary = artifacts.loaded(key)
            if binary is not None:
                _binaries[self._builder, key] = binary = _distinct.setdefault(binary, binary)
        return binary

    def put(self, key: str, binary: bytes) -> None:
        self._cache.put(key, f"{self._builder} ".encode() + binary)
        _binaries[self._builder, key] = binary


def load_library(source: str, flags: Sequence[str], cache: KernelCache) -> ctypes.CDLL:
    store, flags = _Store(cache), [*_LIBRARY_FLAGS, *flags]
    key = cache_key(platform.machine(), *flags, source)
    binary = store.get(key)
    if binary is None:
        command = [*_compiler(), *flags]
        [binary] = compile_in_parallel(lambda text: _Compiling(command, text).result(), [source])
        store.put(key, binary)
    return load(binary)


def start_kernels(
    prelude: str, kernels: Mapping[str, str], target: CpuTarget, cache: KernelCache
) -> Callable[[], dict[str, Kernel]]:
    """Starts a compiler on each core. The result waits for them, and gives the loaded kernels.

    Each text in `kernels` defines `extern "C" int name(const char* packed)`.
    """
    finish = start_binaries(prelude, kernels, target, cache)
    # Without argtypes, ctypes passes bytes as a pointer by its shortest path.
    return lambda: {name: load(binary)[name] for name, binary in finish().items()}


def start_binaries(
    prelude: str, kernels: Mapping[str, str], target: CpuTarget, cache: KernelCache
) -> Callable[[], dict[str, bytes]]:
    """The result gives the library that each kernel is in."""
    store, flags = _Store(cache), [*_LIBRARY_FLAGS, *_KERNEL_FLAGS, *target.flags]
    shared_key = cache_key(platform.machine(), *flags, target.instruction_set, prelude)
    keys = {name: cache_key(shared_key, name, text) for name, text in kernels.items()}
    found = {name: binary for name, key in keys.items() if (binary := store.get(key))}
    batches = _batches({name: text for name, text in kernels.items() if name not in found})
    command = [*_compiler(), *flags] if batches else []

    def start(batch: _Batch) -> _Compiling:
        return _Compiling(command, "\n".join([prelude, *(kernels[name] for name in batch)]))

    # Started on this thread: another would wait for the GIL while the caller goes on.
    started = {(os.getpid(), batch): start(batch) for batch in batches[: usable_cores()]}

    def binary_of(batch: _Batch) -> bytes:
        # A forked child cannot wait for its parent's compiler, and so starts its own.
        return (started.pop((os.getpid(), batch), None) or start(batch)).result()

    def finish() -> dict[str, bytes]:
        missing = [each for each in batches if any(name not in found for name in each)]
        for batch, binary in zip(missing, compile_in_parallel(binary_of, missing), strict=True):
            for name in batch:
                store.put(keys[name], binary)
                found[name] = binary
        for name, key in keys.items():
            artifacts.note(key, found[name])
        return {name: found[name] for name in keys}

    return finish


def _batches(kernels: Mapping[str, str]) -> list[_Batch]:
    """A like number of batches for each core. The longest kernel left joins the shortest batch."""
    cores = usable_cores()
    count = min(len(kernels), cores * math.ceil(len(kernels) / (cores * _KERNELS_IN_BATCH)))
    batches: list[list[str]] = [[] for _ in range(count)]
    for name in sorted(kernels, key=lambda name: len(kernels[name]), reverse=True):
        min(batches, key=lambda batch: sum(len(kernels[each]) for each in batch)).append(name)
    return [*map(tuple, batches)]


def _compiler() -> list[str]:
    setting = os.environ.get("CXX", "").strip() or "c++"
    # CXX is either a path, which may hold spaces, or a command such as "ccache g++".
    words = [setting]
    if not shutil.which(setting):
        with suppress(ValueError):
            words = shlex.split(setting)
    if not shutil.which(words[0]):
        raise MissingCompilerError(
            f"torchfuse needs a C++ compiler, and {setting!r} was not found; install g++ "
            "(as with `apt install g++`), or set CXX to a compiler's path. Kernels that were "
            "built elsewhere serve only the same graphs and the same kind of CPU; to span "
            'several kinds, set the same `target` on each, such as "cpu:avx2"'
        )
    return words


def _command_key(command: Sequence[str]) -> str:
    programs = filter(None, (shutil.which(word) for word in command if not word.startswith("-")))
    return cache_key(*platform.libc_ver(), *command, *map(file_identity, programs))


class _Compiling:
    """A compiler at work. It reads and writes files, so nothing need attend to it meanwhile."""

    def __init__(self, command: Sequence[str], source: str) -> None:
        self._command, self._source = command, source
        with _explaining_failures():
            self._folder = Path(tempfile.mkdtemp(prefix="torchfuse-"))
            text, log, library = (self._folder / each for each in ("text", "log", "kernels.so"))
            try:
                text.write_text(source, "utf-8")
                with text.open("rb") as stdin, log.open("wb") as stdout:
                    self._process = subprocess.Popen(
                        [*command, "-x", "c++", "-", "-o", str(library)],
                        stdin=stdin,
                        stdout=stdout,
                        stderr=subprocess.STDOUT,
                    )
            except BaseException:
                shutil.rmtree(self._folder, ignore_errors=True)
                raise
        # It also runs if the result is never asked for.
        self._clean_up = weakref.finalize(self, _clean_up, os.getpid(), self._process, self._folder)

    def result(self) -> bytes:
        try:
            with _explaining_failures():
                if (status := self._process.wait()) == 0:
                    return (self._folder / "kernels.so").read_bytes()
                log = (self._folder / "log").read_text("utf-8", "replace")
        finally:
            self._clean_up()
        name = f"`{shlex.join(self._command)}`"
        raise compile_error(name, log or f"exit status {status}", self._source, ".cpp")


def _clean_up(owner: int, process: subprocess.Popen[bytes], folder: Path) -> None:
    if os.getpid() == owner:
        process.wait()
        shutil.rmtree(folder, ignore_errors=True)


def load(binary: bytes) -> ctypes.CDLL:
    if binary not in _libraries:
        # A private copy, so that nothing can change the bytes once they have been verified.
        with _explaining_failures(), tempfile.TemporaryDirectory(prefix="torchfuse-") as folder:
            library = Path(folder, "kernels.so")
            library.write_bytes(binary)
            _libraries.setdefault(binary, ctypes.CDLL(str(library)))
    return _libraries[binary]


@contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CompilerError(
            f"cannot build or load kernels: {error}. If the temporary folder is full or mounted "
            "noexec, set TMPDIR to another"
        ) from error
