"""Compiles GPU source in this process, with NVRTC or hiprtc. Neither needs a GPU."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchfuse.errors import CompilerError
from torchfuse.runtime.cache import KernelCache, cache_key
from torchfuse.runtime.cpp import compile_error, compile_in_parallel, file_identity
from torchfuse.targets import GpuTarget

_NVRTC_FLAGS = ("--fmad=false", "-std=c++17", "--ptxas-options=-v")
_HIPRTC_FLAGS = ("-O3", "-std=c++17", "-ffp-contract=off", "-Rpass-analysis=kernel-resource-usage")


@dataclass(frozen=True)
class GpuBinary:
    code: bytes
    #: The compiler's report of registers, spills and stack or scratch memory.
    log: str
    #: Empty for HIP.
    ptx: str = ""


def compile_gpu(source: str, target: GpuTarget) -> GpuBinary:
    return compiler_for(target.dialect).compile(source, target.arch)


def compile_cached(sources: Sequence[str], target: GpuTarget, cache: KernelCache) -> list[bytes]:
    compiler = compiler_for(target.dialect)
    shared_key = cache_key(compiler.identity, *compiler.flags(target.arch), str(target))
    keys = {source: cache_key(shared_key, source) for source in sources}
    found = {source: code for source, key in keys.items() if (code := cache.get(key)) is not None}
    misses = [source for source in keys if source not in found]
    compiled = compile_in_parallel(lambda source: compile_gpu(source, target).code, misses)
    for source, code in zip(misses, compiled, strict=True):
        cache.put(keys[source], code)
        found[source] = code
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


class Nvrtc:
    def __init__(self) -> None:
        try:
            from cuda.bindings import nvrtc

            _, major, minor = nvrtc.nvrtcVersion()
        except (ImportError, RuntimeError) as error:
            raise CompilerError(
                "CUDA kernels need NVRTC; install a CUDA build of torch, or run "
                f"`pip install cuda-bindings nvidia-cuda-nvrtc` ({error})"
            ) from error
        self._api = nvrtc
        self._name = f"NVRTC {major}.{minor}"
        # The version leaves out the patch level, which the file tells apart.
        library = loaded_library("libnvrtc.so")
        self.identity = f"{self._name} {library and file_identity(library)}"

    def flags(self, arch: str) -> list[str]:
        return [f"--gpu-architecture={arch}", *_NVRTC_FLAGS]

    def compile(self, source: str, arch: str) -> GpuBinary:
        known = [f"sm_{number}" for number in self._call("nvrtcGetSupportedArchs")[0]]
        _check_architecture(self._name, arch, known)
        flags = [flag.encode() for flag in self.flags(arch)]
        [program] = self._call("nvrtcCreateProgram", source.encode(), b"kernel.cu", 0, [], [])
        try:
            [status] = self._api.nvrtcCompileProgram(program, len(flags), flags)
            log = _text(self._read(program, "ProgramLog"))
            if status != 0:
                raise compile_error(self._name, log or status.name, source, ".cu")
            return GpuBinary(self._read(program, "CUBIN"), log, _text(self._read(program, "PTX")))
        finally:
            self._call("nvrtcDestroyProgram", program)

    def _read(self, program: object, part: str) -> bytes:
        [size] = self._call(f"nvrtcGet{part}Size", program)
        buffer = bytearray(size)
        self._call(f"nvrtcGet{part}", program, buffer)
        return bytes(buffer)

    def _call(self, function: str, *arguments: object) -> list[Any]:
        status, *results = getattr(self._api, function)(*arguments)
        if status != 0:
            raise CompilerError(f"{function} failed with {status.name}")
        return list(results)


class Hiprtc:
    def __init__(self) -> None:
        folders = [Path(torch.__file__).parent, Path(os.environ.get("ROCM_PATH") or "/opt/rocm")]
        copies = [path for folder in folders for path in sorted(folder.glob("lib/libhiprtc.so*"))]
        try:
            self._api = ctypes.CDLL(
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
        self._api.hiprtcGetErrorString.restype = ctypes.c_char_p
        # hiprtcVersion reports the same number in every release.
        self.identity = file_identity(library)

    def flags(self, arch: str) -> list[str]:
        return [f"--offload-arch={arch}", *_HIPRTC_FLAGS]

    def compile(self, source: str, arch: str) -> GpuBinary:
        # hiprtc crashes the process on an architecture that it does not know.
        _check_architecture("hiprtc", arch, self._architectures)
        flags = [flag.encode() for flag in self.flags(arch)]
        program = ctypes.c_void_p()
        handle = ctypes.byref(program)
        self._call("hiprtcCreateProgram", handle, source.encode(), b"kernel.hip", 0, None, None)
        try:
            options = (ctypes.c_char_p * len(flags))(*flags)
            status = self._api.hiprtcCompileProgram(program, len(flags), options)
            log = _text(self._read(program, "ProgramLog"))
            if status != 0:
                raise compile_error("hiprtc", log or self._status_name(status), source, ".hip")
            return GpuBinary(self._read(program, "Code"), log)
        finally:
            self._call("hiprtcDestroyProgram", handle)

    def _read(self, program: ctypes.c_void_p, part: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"hiprtcGet{part}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        if size.value:
            self._call(f"hiprtcGet{part}", program, buffer)
        return buffer.raw

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._api, function)(*arguments):
            raise CompilerError(f"{function} failed with {self._status_name(status)}")

    def _status_name(self, status: int) -> str:
        return _text(self._api.hiprtcGetErrorString(status))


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
