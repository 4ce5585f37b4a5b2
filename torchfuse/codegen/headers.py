"""The text that comes before a kernel: a target's prelude, and the headers of rarer operations."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache
from importlib.resources import files

from torchfuse.codegen.cross_thread import PACK_SLOTS
from torchfuse.targets import GpuTarget, Target

_FOLDER = files(__package__) / "include"
_SHARED = ("scalar.h", "float8.h")
_CPU_HEADERS = [
    *_SHARED,
    "cpu/vector.h",
    "cpu/memory.h",
    "cpu/transpose.h",
    "cpu/math.h",
    "cpu/threads.h",
]
_GPU_HEADERS = ["gpu/dialect.h", *_SHARED, "gpu/math.h", "gpu/memory.h", "gpu/reduce.h"]
_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


@cache
def prelude(target: Target) -> str:
    if isinstance(target, GpuTarget):
        first = f"#define TF_WARP {target.warp_size}\n#define TF_PACK_SLOTS {PACK_SLOTS}\n"
        headers = _GPU_HEADERS
    else:
        first, headers = "#define TF_INLINE inline __attribute__((always_inline))\n", _CPU_HEADERS
    return first + "".join(_FOLDER.joinpath(each).read_text("utf-8") for each in headers)


def on_demand(names: Iterable[str], target: Target) -> str:
    """For each name, `include/<name>` and then the target's own file, whichever of them exist.

    One may ask for another by `#include "<name>"`. Each is guarded, so kernels can share a batch.
    """
    folder = "gpu" if isinstance(target, GpuTarget) else "cpu"
    return "".join(dict.fromkeys(text for name in sorted(names) for text in _texts(name, folder)))


@cache
def _texts(name: str, folder: str) -> tuple[str, ...]:
    """The header, after those that it includes."""
    paths = _FOLDER / name, _FOLDER / folder / name
    text = "".join(path.read_text("utf-8") for path in paths if path.is_file())
    if not text:
        return ()
    guard = "TF_" + re.sub(r"\W", "_", name).upper()
    needed = (each for other in _INCLUDE.findall(text) for each in _texts(other, folder))
    return *needed, f"#ifndef {guard}\n#define {guard}\n{_INCLUDE.sub('', text)}#endif\n"
