"""Compiles C++ with the system's compiler, and loads the result."""

from __future__ import annotations

import ctypes
import hashlib
import math
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from torchfuse.errors import CompilerError
from torchfuse.runtime.cache import KernelCache, cache_key
from torchfuse.targets import CpuTarget

Kernel = Callable[[bytes], int]
_Job = TypeVar("_Job")

_LIBRARY_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe")
_KERNEL_FLAGS = (
    "-O2", "-ffp-contract=off", "-fwrapv", "-fno-math-errno", "-fno-trapping-math",
    "-fno-strict-aliasing", "-fopenmp", "-fno-exceptions", "-fno-rtti",
)  # fmt: skip
_MAX_BATCH = 12
_QUIET_SECONDS = 2.0

# No lock guards these: a race only repeats work, and a forked child could inherit a lock held.
_libraries: dict[bytes, ctypes.CDLL] = {}
_kernels: dict[str, Kernel] = {}


def load_library(source: str, flags: Sequence[str], cache: KernelCache) -> ctypes.CDLL:
    command = [*_compiler(), *_LIBRARY_FLAGS, *flags]
    key = cache_key(_command_key(command), source)
    binary = cache.get(key)
    if binary is None:
        [binary] = compile_in_parallel(lambda text: _compile(command, text), [source])
        cache.put(key, binary)
    return _load(binary)


def load_kernels(
    prelude: str, kernels: Mapping[str, str], target: CpuTarget, cache: KernelCache
) -> dict[str, Kernel]:
    """Each `extern "C" int name(const char* packed)` in `kernels`, ready to call."""
    command = [*_compiler(), *_LIBRARY_FLAGS, *_KERNEL_FLAGS, *target.flags]
    shared_key = cache_key(_command_key(command), target.instruction_set, prelude)
    keys = {name: cache_key(shared_key, name, text) for name, text in kernels.items()}

    def remember(name: str, binary: bytes) -> None:
        # Without argtypes, ctypes passes bytes as a pointer by its shortest path.
        _kernels[keys[name]] = _load(binary)[name]

    def compile_batch(names: list[str]) -> bytes:
        return _compile(command, "\n".join([prelude, *(kernels[name] for name in names)]))

    for name, key in keys.items():
        if key not in _kernels and (binary := cache.get(key)) is not None:
            remember(name, binary)
    batches = _batches({name: kernels[name] for name in keys if keys[name] not in _kernels})
    for batch, binary in zip(batches, compile_in_parallel(compile_batch, batches), strict=True):
        for name in batch:
            cache.put(keys[name], binary)
            remember(name, binary)
    return {name: _kernels[key] for name, key in keys.items()}


def compile_in_parallel(compile_one: Callable[[_Job], bytes], jobs: Sequence[_Job]) -> list[bytes]:
    """Run the jobs over the usable cores, and tell a terminal if that takes long."""
    pool = ThreadPoolExecutor(_usable_cores())
    try:
        futures = [pool.submit(compile_one, job) for job in jobs]
        if wait(futures, _QUIET_SECONDS).not_done and sys.stderr and sys.stderr.isatty():
            print("torchfuse: compiling kernels; later runs will reuse them", file=sys.stderr)
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)


def compile_error(compiler: str, log: str, source: str, suffix: str) -> CompilerError:
    """The error for a rejected source, which is saved for the user to read."""
    try:
        descriptor, path = tempfile.mkstemp(suffix, "torchfuse-")
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(source)
        whereabouts = f"the source is kept in {path}"
    except OSError as error:
        whereabouts = f"the source could not be kept in TMPDIR ({error})"
    return CompilerError(f"{compiler} failed; {whereabouts}\n{log.strip()}")


def file_identity(path: str) -> str:
    """Changes when the program or library is upgraded, and takes no process to find out."""
    status = os.stat(path)
    return f"{os.path.realpath(path)} {status.st_size} {status.st_mtime_ns}"


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def _batches(kernels: Mapping[str, str]) -> list[list[str]]:
    """Deal the kernels out, longest first, into a like number of batches for each core."""
    names = sorted(kernels, key=lambda name: len(kernels[name]), reverse=True)
    cores = _usable_cores()
    count = min(len(names), cores * math.ceil(len(names) / (cores * _MAX_BATCH)))
    return [names[first::count] for first in range(count)]


def _compiler() -> list[str]:
    setting = os.environ.get("CXX", "").strip() or "c++"
    # CXX is either a path, which may hold spaces, or a command such as "ccache g++".
    words = [setting]
    if not shutil.which(setting):
        with suppress(ValueError):
            words = shlex.split(setting)
    if not shutil.which(words[0]):
        raise CompilerError(
            f"torchfuse needs a C++ compiler, and {setting!r} was not found; install g++ "
            "(as with `apt install g++`), or set CXX to a compiler's path"
        )
    return words


def _command_key(command: Sequence[str]) -> str:
    programs = filter(None, (shutil.which(word) for word in command if not word.startswith("-")))
    return cache_key(
        platform.machine(), *platform.libc_ver(), *command, *map(file_identity, programs)
    )


def _compile(command: Sequence[str], source: str) -> bytes:
    with _temporary_library() as library:
        result = subprocess.run(
            [*command, "-x", "c++", "-", "-o", str(library)],
            input=source.encode(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=False,
        )
        if result.returncode != 0:
            log = result.stdout.decode(errors="replace") or f"exit status {result.returncode}"
            raise compile_error(f"`{shlex.join(command)}`", log, source, ".cpp")
        return library.read_bytes()


def _load(binary: bytes) -> ctypes.CDLL:
    digest = hashlib.sha256(binary).digest()
    if digest not in _libraries:
        # A private copy, so that nothing can change the bytes once they have been verified.
        with _temporary_library() as library:
            library.write_bytes(binary)
            _libraries.setdefault(digest, ctypes.CDLL(str(library)))
    return _libraries[digest]


@contextmanager
def _temporary_library() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="torchfuse-") as folder:
            yield Path(folder, "kernels.so")
    except OSError as error:
        raise CompilerError(
            f"cannot build or load kernels: {error}. If the temporary folder is full or mounted "
            "noexec, set TMPDIR to another"
        ) from error
