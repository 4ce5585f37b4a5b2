import os
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from torchfuse.errors import CompilerError
from torchfuse.runtime import rtc
from torchfuse.runtime.cache import KernelCache
from torchfuse.targets import parse_target

CUDA, HIP = parse_target("cuda:sm_90"), parse_target("hip:gfx942")


def kernel(name="multiply_add"):
    return f'extern "C" __global__ void {name}(float* x) {{ x[0] = x[1] * x[2] + x[3]; }} // é'


@pytest.fixture(params=[("nvrtc", CUDA), ("hiprtc", HIP)], ids=["cuda", "hip"])
def target(request):
    compiler, target = request.param
    request.getfixturevalue(compiler)
    return target


def test_cuda_gives_a_cubin_its_resources_and_ptx_without_fma(nvrtc):
    binary = rtc.compile_gpu(kernel(), CUDA)
    assert binary.code.startswith(b"\x7fELF")
    assert re.search(r"0 bytes stack frame, 0 bytes spill stores.*\d+ registers", binary.log, re.S)
    assert "\0" not in binary.log + binary.ptx
    assert ".target sm_90" in binary.ptx
    assert "mul.rn.f32" in binary.ptx
    assert "fma" not in binary.ptx


def test_hip_gives_a_code_object_and_its_resources(hiprtc):
    binary = rtc.compile_gpu(kernel(), HIP)
    assert binary.code.startswith(b"\x7fELF")
    assert b"amdgcn-amd-amdhsa--gfx942" in binary.code
    assert re.search(r"VGPRs: \d+.*ScratchSize \[bytes/lane\]: 0.*Spill: 0", binary.log, re.S)
    assert binary.ptx == ""


def test_an_unknown_architecture_is_an_error_that_lists_the_known_ones(target):
    unknown = {"cuda": "sm_999", "hip": "gfx999"}[target.dialect]
    with pytest.raises(CompilerError, match=f"cannot compile for {unknown}.*{target.arch}"):
        rtc.compile_gpu(kernel(), replace(target, arch=unknown))


def test_a_rejected_kernel_shows_the_message_and_the_kept_source(target):
    source = kernel().replace("x[3]", "undeclared_name")
    with pytest.raises(CompilerError, match="undeclared_name") as caught:
        rtc.compile_gpu(source, target)
    kept = Path(re.search("kept in (.*)", str(caught.value))[1])
    assert kept.read_text(encoding="utf-8") == source
    kept.unlink()


def test_cached_binaries_come_back_in_order_without_compiling(target, tmp_path, monkeypatch):
    names = ["first_kernel", "second_kernel", "first_kernel", "third_kernel"]
    sources, cache = [kernel(name) for name in names], KernelCache(tmp_path)
    rtc.compile_cached(sources[1:2], target, cache)
    codes = rtc.compile_cached(sources, target, cache)
    assert all(name.encode() in code for name, code in zip(names, codes, strict=True))
    monkeypatch.delattr(rtc, "compile_gpu")
    assert rtc.compile_cached(sources, target, cache) == codes


def test_the_key_covers_source_target_compiler_and_flags(target, tmp_path, monkeypatch):
    def compiles(source="a", target=target):
        marker = os.urandom(8)
        monkeypatch.setattr(rtc, "compile_gpu", lambda *_: rtc.GpuBinary(marker, ""))
        return rtc.compile_cached([source], target, KernelCache(tmp_path)) == [marker]

    assert compiles()
    assert not compiles()
    assert compiles(source="b")
    assert compiles(target=replace(target, arch="other"))
    monkeypatch.setattr(rtc.compiler_for(target.dialect), "identity", "upgraded")
    assert compiles()
    monkeypatch.setattr(rtc, "_NVRTC_FLAGS", ())
    monkeypatch.setattr(rtc, "_HIPRTC_FLAGS", ())
    assert compiles()


def test_missing_nvrtc_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(CompilerError, match="pip install cuda-bindings"):
        rtc.Nvrtc()


def test_missing_hiprtc_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setattr(rtc, "loaded_library", lambda name: str(tmp_path / name))
    with pytest.raises(CompilerError, match="ROCM_PATH"):
        rtc.Hiprtc()
