import io
import multiprocessing
import os
import re
import resource
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from torchfuse.errors import CompilerError
from torchfuse.runtime import compiling, cpp
from torchfuse.runtime.cache import KernelCache
from torchfuse.targets import parse_target

TARGET = parse_target("cpu")
PRELUDE = "constexpr int base = 100;"
FORK = multiprocessing.get_context("fork")


def kernels(*numbers):
    return {
        f"add{n}": f'extern "C" int add{n}(const char* packed) {{ return base + {n} + packed[1]; }}'
        for n in numbers
    }


def load_kernels(*arguments):
    return cpp.start_kernels(*arguments)()


def load_and_check(cache, *numbers):
    loaded = load_kernels(PRELUDE, kernels(*numbers), TARGET, cache)
    results = {name: kernel(b"\0\7") for name, kernel in loaded.items()}
    assert results == {f"add{n}": 107 + n for n in numbers}


def forget_loaded():
    cpp._binaries.clear()
    cpp._libraries.clear()


def exit_codes(*functions):
    children = [FORK.Process(target=function) for function in functions]
    for child in children:
        child.start()
    for child in children:
        child.join()
    return [child.exitcode for child in children]


def write_compiler_wrapper(path):
    path.write_text(f'#!/bin/sh\nexec {shlex.join(cpp._compiler())} "$@"\n')
    path.chmod(0o700)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "tëmp files"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    forget_loaded()
    return KernelCache(tmp_path / "my caché")


@pytest.fixture
def compiled(monkeypatch):
    """The source given to each process that is started."""
    sources = []
    popen = subprocess.Popen

    def recording(command, **options):
        sources.append(Path(options["stdin"].name).read_text("utf-8"))
        return popen(command, **options)

    monkeypatch.setattr(subprocess, "Popen", recording)
    return sources


def test_a_library_is_compiled_once_for_its_flags(cache, compiled):
    source = 'extern "C" int answer() { return ANSWER; }'
    for answer in (1, 2, 1):
        assert cpp.load_library(source, [f"-DANSWER={answer}"], cache).answer() == answer
    assert len(compiled) == 2
    assert not os.listdir(tempfile.gettempdir())


def test_a_warm_cache_starts_no_process(cache, monkeypatch):
    load_and_check(cache, 1, 2, 3)
    forget_loaded()
    monkeypatch.delattr(subprocess, "Popen")
    load_and_check(cache, 3, 1)


def test_another_graph_compiles_only_its_new_kernels(cache, compiled):
    load_and_check(cache, 1, 2)
    shutil.rmtree(cache.path)
    compiled.clear()
    load_and_check(cache, 2, 3)
    assert [re.findall(r"add\d", source) for source in compiled] == [["add3"]]


@pytest.mark.parametrize(
    ("count", "cores", "sizes"),
    [(0, 2, []), (3, 8, [1, 1, 1]), (12, 1, [12]), (13, 1, [6, 7]), (26, 2, [6, 6, 7, 7])],
)
def test_misses_are_batched_and_each_library_is_loaded_once(
    cache, compiled, monkeypatch, count, cores, sizes
):
    monkeypatch.setattr(cpp, "usable_cores", lambda: cores)
    load_and_check(cache, *range(count))
    assert sorted(source.count("extern") for source in compiled) == sizes
    forget_loaded()
    load_and_check(cache, *range(count))
    assert len(cpp._libraries) == len(compiled) == len(sizes)


def test_batches_hold_like_amounts_of_text(monkeypatch):
    monkeypatch.setattr(cpp, "usable_cores", lambda: 2)
    texts = {name: "x" * size for name, size in zip("abcde", (2, 9, 3, 2, 2), strict=True)}
    assert cpp._batches(texts) == [("b",), ("c", "a", "d", "e")]


def test_compilers_start_at_once_and_a_forked_child_starts_its_own(cache, compiled):
    def check():
        assert finish()["add1"](b"\0\7") == 108

    finish = cpp.start_kernels(PRELUDE, kernels(1), TARGET, cache)
    assert len(compiled) == 1
    assert exit_codes(check) == [0]
    check()
    assert len(compiled) == 1
    assert not os.listdir(tempfile.gettempdir())


def test_a_compiler_that_is_never_waited_for_leaves_no_files(cache):
    finish = cpp.start_kernels(PRELUDE, kernels(1), TARGET, cache)
    assert os.listdir(tempfile.gettempdir())
    del finish
    assert not os.listdir(tempfile.gettempdir())


def test_the_key_covers_everything_that_shapes_the_code(cache, compiled, monkeypatch, tmp_path):
    def compiles(prelude=PRELUDE, suffix="", target=TARGET):
        compiled.clear()
        load_kernels(prelude, {"add1": kernels(1)["add1"] + suffix}, target, cache)
        return bool(compiled)

    assert compiles()
    assert not compiles()
    assert compiles(prelude="constexpr int base = 5;")
    assert compiles(suffix=" // changed")
    assert compiles(target=replace(TARGET, flags=("-DCHANGED",)))
    assert compiles(target=replace(TARGET, instruction_set="OTHER"))

    wrapper = tmp_path / "my cömpiler"
    write_compiler_wrapper(wrapper)
    monkeypatch.setenv("CXX", str(wrapper))
    assert compiles()
    assert not compiles()
    wrapper.write_text(wrapper.read_text() + "# upgraded\n")
    assert compiles()
    monkeypatch.setenv("CXX", shlex.join([str(wrapper), "-DCHANGED"]))
    assert compiles()


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: os.urandom(len(b))])
def test_a_damaged_entry_is_compiled_again(cache, compiled, damage):
    load_and_check(cache, 1)
    forget_loaded()
    [entry] = cache.path.glob("*.torchfuse")
    entry.write_bytes(damage(entry.read_bytes()))
    load_and_check(cache, 1)
    assert len(compiled) == 2


def test_compilation_goes_on_without_a_writable_cache(cache):
    cache.path.touch(0o600)
    with pytest.warns(UserWarning, match="cannot write"):
        load_and_check(cache, 1, 2)


def test_a_full_temporary_folder_is_a_clear_error(cache):
    def load_when_full():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
        for number in (1, 2):  # One is cached, and one needs the compiler.
            with pytest.raises(CompilerError, match="TMPDIR"):
                load_and_check(cache, number)

    load_and_check(cache, 1)
    forget_loaded()
    assert exit_codes(load_when_full) == [0]


def test_eight_processes_fill_one_empty_cache(cache, compiled):
    start = FORK.Barrier(8)

    def compile_together():
        start.wait()
        load_and_check(cache, 1, 2)

    assert exit_codes(*[compile_together] * 8) == [0] * 8
    load_and_check(cache, 1, 2)
    assert not compiled


def test_threads_load_overlapping_kernels(cache):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: load_and_check(cache, n, n + 1), range(4)))


def test_a_forked_child_uses_its_parents_kernels_and_compiles_more(cache):
    load_and_check(cache, 1)
    assert exit_codes(lambda: load_and_check(cache, 1, 2)) == [0]


def test_a_kernel_runs_without_the_gil_and_with_openmp_and_libm(cache):
    text = """
    extern "C" int PyGILState_Check();
    extern "C" int sines(const char* packed) {
      float* x = *(float* const*)packed;
      #pragma omp parallel for num_threads(2)
      for (int i = 0; i < 64; ++i) x[i] = __builtin_sinf(x[i]);
      return PyGILState_Check();
    }"""
    x = torch.arange(64.0)
    sines = load_kernels("", {"sines": text}, TARGET, cache)["sines"]
    assert sines(struct.pack("P", x.data_ptr())) == 0
    torch.testing.assert_close(x, torch.arange(64.0).sin())


def test_a_rejected_kernel_shows_the_message_and_the_kept_source(cache):
    text = 'extern "C" int bad(const char*) { return undeclared_name; } // é'
    with pytest.raises(CompilerError, match="undeclared_name") as caught:
        load_kernels(PRELUDE, {"bad": text}, TARGET, cache)
    kept = Path(re.search("kept in (.*)", str(caught.value))[1])
    assert kept.read_text(encoding="utf-8") == f"{PRELUDE}\n{text}"


@pytest.mark.parametrize("setting", ["/no/such/compiler", "/Bob's tools/c++"])
def test_a_missing_compiler_says_what_to_do(cache, monkeypatch, setting):
    monkeypatch.setenv("CXX", setting)
    with pytest.raises(CompilerError, match=r"install g\+\+.*CXX"):
        load_and_check(cache, 1)


def test_a_compiler_that_cannot_start_is_a_compiler_error(cache, monkeypatch, tmp_path):
    broken = tmp_path / "c++"
    broken.touch(0o700)
    monkeypatch.setenv("CXX", str(broken))
    with pytest.raises(CompilerError, match="Exec format error"):
        load_and_check(cache, 1)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compile_is_announced_once_and_only_to_a_terminal(monkeypatch, is_terminal):
    overdue = threading.Event()

    class Stderr(io.StringIO):
        def isatty(self):
            overdue.set()
            return is_terminal

    monkeypatch.setattr(sys, "stderr", Stderr())
    assert compiling.compile_in_parallel(str.encode, ["a", "b"]) == [b"a", b"b"]
    assert sys.stderr.getvalue() == ""
    monkeypatch.setattr(compiling, "_QUIET_SECONDS", 0)
    compiling.compile_in_parallel(overdue.wait, [60, 60, 60])
    assert sys.stderr.getvalue().count("compiling") == int(is_terminal)
