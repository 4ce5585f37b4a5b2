"""The backend as a user meets it: options, errors, logs, threads and processes."""

import ctypes
import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import (
    FOR_THREADS,
    assert_same,
    check,
    compiled,
    each_path,  # noqa: F401
    fresh,
    on_each_target,
    on_one_path,
    randn,
)
from torch.multiprocessing.reductions import StorageWeakRef

import torchfuse
from torchfuse.backend import MODES
from torchfuse.errors import CompilerError, VerificationError
from torchfuse.frontend.rules.table import RULES

SCRIPT = """
import torch, torchfuse
f = lambda x: (x * 3).softmax(1) @ x.t().sin()
x = torch.randn(9, 50)
torch.testing.assert_close(torch.compile(f, backend="torchfuse")(x), f(x))
"""


def start(**variables):
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1]), **variables}
    command = [sys.executable, "-c", SCRIPT]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def finish(process):
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    return errors


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fuse": True}, "unknown torchfuse option 'fuse'; the options are target, "),
        ({"target": "cuda:sm_1"}, "unknown torchfuse target 'cuda:sm_1'; use one of cpu, "),
        ({"target": "hip:gfx942"}, "the tensors are on the CPU; .* set emulate=True"),
        ({"verify": "yes"}, "must be True or False"),
    ],
)
def test_a_bad_option_says_what_to_do(options, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(lambda x: x + 1, backend="torchfuse", options=options)(randn(3))


def test_a_missing_compiler_says_what_to_do(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"needs a C\+\+ compiler.*set CXX"):
        compiled(torch.sin)(randn(3))


def test_a_compiler_that_fails_raises_from_each_call_unless_dynamo_is_told_to_go_on(monkeypatch):
    monkeypatch.setenv("CXX", "false")
    run, x = compiled(lambda x: x + 1), randn(3)
    for _ in range(2):
        with pytest.raises(CompilerError, match="exit status 1"):
            run(x)
    with torch._dynamo.config.patch(suppress_errors=True):
        assert_same(torch.compile(lambda x: x + 2, backend="torchfuse")(x), x + 2)


@on_one_path
def test_an_argument_wins_over_the_environment(monkeypatch):
    monkeypatch.setenv("TORCHFUSE_TARGET", "hip:gfx942")
    for options, is_gpu in (({}, True), ({"target": "cpu"}, False)):
        [kernel] = torchfuse.explain(torch.sin, **options)(randn(3)).kernels
        assert ("__global__" in kernel.body) == is_gpu


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_is_accepted(mode):
    torch.compiler.reset()
    function = lambda x: x.softmax(0)
    check(function, randn(9), run=torch.compile(function, backend="torchfuse", mode=mode))


@on_one_path
def test_the_modes_are_torchs():
    assert set(MODES) >= set(torch._inductor.list_mode_options())


@on_each_target
def test_symbolic_sizes_and_numbers_add_no_guard(target):
    def function(x, scale, shift):
        joined = torch.cat([x, x[:, :1] * scale], 1) + shift
        return joined.softmax(1).view(-1) / x.shape[0], x.shape[1] * 2

    run = check(function, randn(5, 7), 0.5, 3, target=target, dynamic=True, aten=None)
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape, scale, shift in [((2, 2), 1.5, 4), ((64, 64), -2.0, 9), ((3, 5000), 0.25, 2)]:
            [x] = fresh([randn(*shape)], target)
            assert_same(run(x, scale, shift), function(x, scale, shift))


@on_one_path
@on_each_target
def test_verify_passes_correct_kernels(target):
    def function(x, w, running):
        running.lerp_(x.detach().mean(0), 0.1)
        hidden = F.layer_norm(x @ w, (64,)).softmax(0)
        return (hidden - hidden.mean()).sum(), hidden.argmax(1), (hidden * 99).floor()

    inputs = randn(50, 64, grad=True), randn(64, 64, grad=True), randn(64)
    for dynamic in (False, True):
        check(function, *inputs, target=target, verify=True, dynamic=dynamic, aten=None, scale=99)


@on_one_path
def test_verify_names_the_first_wrong_kernel_and_the_users_line(monkeypatch):
    monkeypatch.setitem(RULES, "gelu", partial(RULES["gelu"], approximate="tanh"))

    def function(x):
        y = x.sin() @ x
        return F.gelu(y + 1)  # the line

    with pytest.raises(VerificationError) as raised:
        compiled(function, verify=True, fuse_products=False)(randn(20, 20))
    for text in (
        "kernel add_gelu_",
        "aten.add.Tensor, aten.gelu",
        "test_backend.py:",
        "# the line",
    ):
        assert text in str(raised.value)


@on_each_target
def test_threads_share_one_compiled_function(target):
    function = lambda x: (x.softmax(1), x.sum(0))
    run = compiled(function, target, dynamic=True, **FOR_THREADS)
    inputs = fresh([randn(130 + 40 * k, 20 + 30 * k) for k in range(4)], target)
    run(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: [run(x) for _ in range(10)], inputs))
    for x, repeats in zip(inputs, results, strict=True):
        assert_same(repeats, [function(x)] * 10, scale=4)


class HeapStatistics(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _NAMES.split())


def memory_in_use():
    """Malloc's bytes and Python's blocks. Resident pages would count the holes between them."""
    statistics = ctypes.CDLL(None).mallinfo2
    statistics.restype = HeapStatistics
    gc.collect()
    heap = statistics()
    return heap.uordblks + heap.hblkhd, sys.getallocatedblocks()


@on_one_path
@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
def test_calls_leak_nothing():
    calls, x = 5000, randn(200, 2)
    run = check(lambda x: x.sum(0), x)
    seen = []
    for _ in range(2):  # The first round fills free lists and caches.
        for _ in range(calls):
            run(x)
        seen.append(memory_in_use())
    (heap, blocks), (heap_after, blocks_after) = seen
    # The least that a call can leak is a pointer in a list, or one small object.
    assert heap_after - heap < 4 * calls
    assert blocks_after - blocks < calls / 10


#: The storage of each result of `watched`, and at each call how many earlier ones still lived.
STORAGES, LIVING = [], []


@torch.library.custom_op("torchfuse_tests::watched", mutates_args=())
def watched(x: torch.Tensor) -> torch.Tensor:
    LIVING.append(sum(not each.expired() for each in STORAGES))
    result = x.clone()
    STORAGES.append(StorageWeakRef(result.untyped_storage()))
    return result


watched.register_fake(torch.empty_like)


def test_a_value_is_freed_after_its_last_use():
    def function(x):
        for _ in range(3):
            x = watched(x).repeat(2)
        return x

    run = check(function, randn(9), aten=None)
    LIVING.clear()
    run(randn(9))
    assert LIVING == [0, 0, 0]


@on_one_path
@pytest.mark.long
def test_eight_processes_fill_one_cache_and_a_ninth_needs_no_compiler(tmp_path):
    folder = tmp_path / "a cache, größer"
    counted = tmp_path / "c++ counted"
    counted.write_text(f'#!/bin/sh\necho >> "{tmp_path}/runs"\nexec c++ "$@"\n')
    counted.chmod(0o700)
    variables = {"TORCHFUSE_CACHE_DIR": str(folder), "CXX": str(counted)}
    for process in [start(**variables) for _ in range(8)]:
        finish(process)
    (tmp_path / "runs").unlink()
    log = finish(start(**variables, TORCH_LOGS="+torchfuse"))
    assert not (tmp_path / "runs").exists()
    for stage in ("IR:", "plan:", "sections:", "source:", "program:"):
        assert stage in log
    for entry in folder.glob("*.torchfuse"):
        entry.write_bytes(entry.read_bytes()[:1000])
    finish(start(**variables))
    assert (tmp_path / "runs").exists()


@on_one_path
@pytest.mark.parametrize("dynamic", [False, True])
def test_verify_allows_for_rounding_and_for_operands_that_give_only_a_shape(dynamic):
    def function(counts, x):
        y = x.sin() @ x
        angles = counts[:, None] * torch.exp(torch.arange(0, 64, 2) * -0.14)
        tail = F.gelu(x.sigmoid() * -5 - 4, approximate="tanh")
        return y, torch.ones_like(y), angles.sin(), F.layer_norm(counts / 255, (300,)), tail

    settings = {"verify": True, "dynamic": dynamic, "fuse_products": False}
    check(function, torch.arange(300), randn(9, 9), aten=None, scale=9, **settings)
