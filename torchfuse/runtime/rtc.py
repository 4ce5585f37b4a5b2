"""Compiles GPU source in this process, with NVRTC or hiprtc. Neither needs a GPU."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchfuse.errors import CompilerError
from torchfuse.runtime import artifacts
from torchfuse.runtime.cache import KernelCache, cache_key
from torchfuse.runtime.compiling import compile_error, compile_in_parallel, file_identity
from torchfuse.targets import GpuTarget

# Without -default-device, NVRTC 13.0 takes a generic lambda in a kernel for a host function.
_NVRTC_FLAGS = ("--fmad=false", "-default-device", "-std=c++17", "--ptxas-options=-v")
_HIPRTC_FLAGS = (
    "-O3", "-std=c++17", "-ffp-contract=off", "-fno-strict-aliasing",
    "-Rpass-analysis=kernel-resource-usage",
)  # fmt: skip


@dataclass(frozen=True)
class GpuBinary:
    #: What the driver loads. For a GPU that is newer than NVRTC it is PTX, and the log is empty.
    code: bytes
    #: The compiler's report of registers, spills and stack or scratch memory.
    log: str
    #: Empty for HIP.
    ptx: str = ""


def compile_gpu(source: str, target: GpuTarget) -> GpuBinary:
    return compiler_for(target.dialect).compile(source, target.arch)


def compile_cached(sources: Sequence[str], target: GpuTarget, cache: KernelCache) -> list[bytes]:
    compiler = compiler_for(target.dialect)
    shared_key = cache_key(*compiler.flags(target.arch), str(target))
    # Saved artifacts serve another installation of the compiler too.
    portable = {source: cache_key(shared_key, source) for source in sources}
    keys = {source: cache_key(compiler.identity, key) for source, key in portable.items()}
    found = {
        source: code
        for source, key in keys.items()
        if (code := cache.get(key) or artifacts.loaded(portable[source]))
    }
    misses = [source for source in keys if source not in found]
    compiled = compile_in_parallel(lambda source: compile_gpu(source, target).code, misses)
    for source, code in zip(misses, compiled, strict=True):
        cache.put(keys[source], code)
        found[source] = code
    for source, key in portable.items():
        artifacts.note(key, found[source])
    return [found[source] for source in sources]


@functools.cache
def compiler_for(dialect: str) -> Nvrtc | Hiprtc:
    """Raises CompilerError if the dialect's compiler is not installed."""
    return Nvrtc() if dialect == "cuda" else Hiprtc()


def loaded_library(name: str) -> str | None:
    """The file of the shared library `name`, at any version, if this process has loaded it."""
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        path = line.split(maxsplit=5)[-1]
        if os.path.basename(path).startswith(name):
            return path
    return None


class _Rtc:
    """What NVRTC and hiprtc share: the same functions, under each one's prefix."""

    def __init__(self, library: ctypes.CDLL, prefix: str, name: str, suffix: str) -> None:
        self._library = library
        self._prefix = prefix
        self._name = name
        self._suffix = suffix
        getattr(library, f"{prefix}GetErrorString").restype = ctypes.c_char_p

    def _build(self, source: str, flags: Sequence[str], *parts: str) -> list[bytes]:
        """The named parts of the result, such as "PTX"."""
        program, file_name = ctypes.c_void_p(), f"kernel{self._suffix}".encode()
        handle = ctypes.byref(program)
        self._call("CreateProgram", handle, source.encode(), file_name, 0, None, None)
        try:
            options = (ctypes.c_char_p * len(flags))(*(flag.encode() for flag in flags))
            if status := self._function("CompileProgram")(program, len(flags), options):
                log = _text(self._read(program, "ProgramLog")) or self._status_name(status)
                raise compile_error(self._name, log, source, self._suffix)
            return [self._read(program, part) for part in parts]
        finally:
            self._call("DestroyProgram", handle)

    def _read(self, program: ctypes.c_void_p, part: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{part}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        if size.value:
            self._call(f"Get{part}", program, buffer)
        return buffer.raw

    def _function(self, name: str) -> Callable[..., Any]:
        return getattr(self._library, self._prefix + name)

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._function(name)(*arguments):
            raise CompilerError(f"{self._prefix}{name} failed with {self._status_name(status)}")

    def _status_name(self, status: int) -> str:
        return _text(self._function("GetErrorString")(status))


class Nvrtc(_Rtc):
    def __init__(self) -> None:
        library, path = _load_nvrtc()
        super().__init__(library, "nvrtc", "NVRTC", ".cu")
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._call("Version", ctypes.byref(major), ctypes.byref(minor))
        self._name = f"NVRTC {major.value}.{minor.value}"
        # The version leaves out the patch level, which the file tells apart.
        self.identity = f"{self._name} {file_identity(path)}"
        self._call("GetNumSupportedArchs", ctypes.byref(count))
        numbers = (ctypes.c_int * count.value)()
        self._call("GetSupportedArchs", numbers)
        self._numbers = list(numbers)

    def flags(self, arch: str) -> list[str]:
        return [f"--gpu-architecture={self._virtual_arch(arch) or arch}", *_NVRTC_FLAGS]

    def compile(self, source: str, arch: str) -> GpuBinary:
        if not self._virtual_arch(arch):
            _check_architecture(self._name, arch, [f"sm_{number}" for number in self._numbers])
        flags, parts = self.flags(arch), ("CUBIN", "ProgramLog", "PTX")
        cubin, log, ptx = self._build(source, flags, *parts)
        if re.search(rb"[1-9]\d* bytes spill stores", log):
            cubin, log, ptx = self._build(source, [*flags, "-DTF_LEAST_BLOCKS=,1"], *parts)
        return GpuBinary(ptx if self._virtual_arch(arch) else cubin, _text(log), _text(ptx))

    def _virtual_arch(self, arch: str) -> str | None:
        """For a GPU that is newer than NVRTC: the latest PTX that its driver can compile."""
        wanted = re.fullmatch(r"sm_(\d+)", arch)
        if wanted is None or int(wanted[1]) in self._numbers:
            return None
        older = [number for number in self._numbers if number < int(wanted[1])]
        return f"compute_{max(older)}" if older else None


def _load_nvrtc() -> tuple[ctypes.CDLL, str]:
    """A CUDA build of torch decides the major version: the driver may be too old for another."""
    majors = [torch.version.cuda.split(".")[0]] if torch.version.cuda else ["13", "12"]
    names = [f"libnvrtc.so.{major}" for major in majors]
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")
    candidates = [
        *filter(None, map(loaded_library, names)),
        *(str(p) for each in sys.path for n in names for p in Path(each).glob(f"nvidia/*/lib/{n}")),
        *names,
        *(str(toolkit / "lib64" / name) for name in names),
    ]
    problems = []
    for candidate in candidates:
        try:
            library = ctypes.CDLL(candidate)
            path = candidate if os.sep in candidate else loaded_library(candidate) or candidate
            # NVRTC opens this by name alone, and the loader may not search its folder.
            for builtins in Path(path).parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))
        except OSError as error:
            problems.append(str(error))
        else:
            return library, path
    package = "nvidia-cuda-nvrtc-cu12" if majors == ["12"] else "nvidia-cuda-nvrtc"
    raise CompilerError(
        f"CUDA kernels need NVRTC {' or '.join(majors)}, which comes with torch's CUDA builds; "
        f"run `pip install {package}`, or set CUDA_HOME to a CUDA toolkit ({problems[0]})"
    )


class Hiprtc(_Rtc):
    def __init__(self) -> None:
        folders = [Path(torch.__file__).parent, Path(os.environ.get("ROCM_PATH") or "/opt/rocm")]
        copies = [path for folder in folders for path in sorted(folder.glob("lib/libhiprtc.so*"))]
        try:
            api = ctypes.CDLL(
                loaded_library("libhiprtc.so") or str(copies[0] if copies else "libhiprtc.so")
            )
            library = loaded_library("libhiprtc.so")
            assert library is not None
            # hiprtc compiles with the code object manager that is installed beside it.
            comgr = str(
                min(Path(library).parent.glob("libamd_comgr.so*"), default="libamd_comgr.so")
            )
            self._architectures = _comgr_architectures(ctypes.CDLL(comgr))
        except OSError as error:
            raise CompilerError(
                "HIP kernels need hiprtc; install a ROCm build of torch, or set ROCM_PATH to a "
                f"ROCm installation, such as conda-forge's hip-runtime-amd ({error})"
            ) from error
        super().__init__(api, "hiprtc", "hiprtc", ".hip")
        # hiprtcVersion reports the same number in every release.
        self.identity = file_identity(library)

    def flags(self, arch: str) -> list[str]:
        return [f"--offload-arch={arch}", *_HIPRTC_FLAGS]

    def compile(self, source: str, arch: str) -> GpuBinary:
        # hiprtc crashes the process on an architecture that it does not know.
        _check_architecture("hiprtc", arch, self._architectures)
        code, log = self._build(source, self.flags(arch), "Code", "ProgramLog")
        return GpuBinary(code, _text(log))


def _comgr_architectures(comgr: ctypes.CDLL) -> list[str]:
    count, name = ctypes.c_size_t(), ctypes.c_char_p()
    comgr.amd_comgr_get_isa_count(ctypes.byref(count))
    return [
        _text(name.value or b"").removeprefix("amdgcn-amd-amdhsa--")
        for index in range(count.value)
        if comgr.amd_comgr_get_isa_name(ctypes.c_size_t(index), ctypes.byref(name)) == 0
    ]


def _check_architecture(compiler: str, arch: str, known: Sequence[str]) -> None:
    if arch not in known:
        raise CompilerError(
            f"the installed {compiler} cannot compile for {arch}; install a release that can. "
            f"This one knows {', '.join(known)}"
        )


def _text(raw: bytes) -> str:
    # NVRTC's log holds NUL bytes in mid-text.
    return raw.replace(b"\0", b"").decode(errors="replace")
