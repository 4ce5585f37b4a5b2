"""What the CPU's compiler and the GPUs' have in common."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from torchfuse.errors import CompilerError

_Job = TypeVar("_Job")
_QUIET_SECONDS = 2.0


def compile_in_parallel(compile_one: Callable[[_Job], bytes], jobs: Sequence[_Job]) -> list[bytes]:
    """Run the jobs over the usable cores, and tell a terminal if that takes long."""
    pool = ThreadPoolExecutor(usable_cores())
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


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))
