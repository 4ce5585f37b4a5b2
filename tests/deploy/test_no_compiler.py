"""Torch's cache artifacts, a warm cache and a pickled `fuse` module, where there is no compiler."""

import copy
import io
import os
import random
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from any_size import only_general_variants
from corpus import CORPUS
from deployed import ahead, dumped, loaded, move_to_a_server, start_afresh
from harness import assert_same, check, compiled, fresh, long, randn

import torchfuse
from benchmarks.measure import peak_bytes
from torchfuse import reuse
from torchfuse.errors import CompilerError

ROOT = Path(__file__).parents[2]


def norm(x):
    return F.rms_norm(x, x.shape[1:])


@pytest.fixture(autouse=True)
def builder(monkeypatch, tmp_path):
    start_afresh(monkeypatch, tmp_path / "builder")


@pytest.mark.parametrize("is_large", [False, long(True)], ids=["small", "large, in training"])
def test_artifacts_serve_any_size(monkeypatch, tmp_path, is_large):
    traces, translate = [], reuse.program_of
    monkeypatch.setattr(reuse, "program_of", lambda *a: traces.append(a) or translate(*a))
    monkeypatch.setattr(reuse, "_LEAST_NODES", 0 if is_large else 10_000)
    check(norm, randn(6, 20, grad=is_large), dynamic=True)
    data, _ = torch.compiler.save_cache_artifacts()
    move_to_a_server(monkeypatch, tmp_path / "server")
    with pytest.raises(Exception, match=r"needs a C\+\+ compiler"):
        check(lambda x: x.cos(), randn(3))
    traces.clear()
    torch.compiler.load_cache_artifacts(data)
    run = check(norm, randn(6, 20, grad=is_large), dynamic=True)
    for sizes in [(2, 3), (300, 64), (3, 40_001)]:
        check(norm, randn(*sizes, grad=is_large), run=run, scale=10)
    assert not traces


def test_a_second_save_has_everything_and_damage_is_reported(monkeypatch, tmp_path):
    functions = (lambda x: x.sin()), (lambda x: x + 1)
    for function in functions:
        check(function, randn(9))
        data, _ = torch.compiler.save_cache_artifacts()
    move_to_a_server(monkeypatch, tmp_path / "server")
    torch.compiler.load_cache_artifacts(data)
    for function in functions:
        check(function, randn(9))
    move_to_a_server(monkeypatch, tmp_path / "another")
    torch.compiler.load_cache_artifacts(data)
    [file] = (tmp_path / "another").rglob("torchfuse-kernels/*")
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.warns(UserWarning, match="is damaged"), pytest.raises(Exception, match="compiler"):
        check(functions[0], randn(9))


def test_a_warm_cache_serves_the_backend_and_a_pickled_module(monkeypatch, tmp_path):
    module, x, file = torch.nn.Softsign(), randn(4, 9), io.BytesIO()
    check(norm, x, dynamic=True)
    torch.save(torchfuse.fuse(module, (x,)), file)
    move_to_a_server(monkeypatch, tmp_path / "builder")
    run = check(norm, x, dynamic=True)
    check(module, x, run=torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    with pytest.raises(CompilerError, match=r"needs a C\+\+ compiler"):
        run(randn(3, 40_001))


def test_a_portable_target_has_the_same_kernels_on_another_cpu(monkeypatch, tmp_path):
    x, weight = randn(40, 300), randn(70, 300)
    check(F.linear, x, weight, target="cpu", scale=10, run=portable(F.linear))
    move_to_a_server(monkeypatch, tmp_path / "builder")
    other = {"cpu_name": "Intel", "l2_cache_size": 2 << 20, "avx512_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: other)
    check(F.linear, x, weight, scale=10, run=portable(F.linear))


def portable(function):
    torch.compiler.reset()
    return torch.compile(function, backend="torchfuse", options={"target": "cpu:default"})


#: Its schedule needs a lower bound.
_QUICK = ("interior and borders", "gpu")


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(
            name,
            target,
            marks=[pytest.mark.gpu] * (target == "gpu")
            + [pytest.mark.long] * ((name, target) != _QUICK),
        )
        for name in CORPUS
        for target in ("cpu", "gpu")
    ],
)
def test_the_variant_for_any_size_is_right_for_tiny_sizes(name, target):
    """It is scheduled as for huge ones. The emulator also checks each access."""
    entry, choose = CORPUS[name], random.Random(0).choice
    inputs = entry.inputs()
    with only_general_variants():
        run, compared = compiled(entry.function, target, dynamic=True), 0
        for _ in range(30):
            if compared == 6:  # A few may need a graph of their own, and torch allows eight.
                break
            sizes = {n: min(n, choose([2, 3, 4, 5, 9, 17, 33])) for x in inputs for n in x.shape}
            cut = [x[tuple(slice(sizes[n]) for n in x.shape)].contiguous() for x in inputs]
            try:
                entry.function(*copy.deepcopy(cut))
            except (RuntimeError, IndexError, ValueError):
                continue  # These sizes do not fit together.
            ours, theirs = fresh(cut, target), fresh(cut, target)
            assert_same((run(*ours), ours), (entry.function(*theirs), theirs), scale=8)
            compared += 1
    if not compared:
        pytest.skip("its sizes depend on each other")


@pytest.mark.long
def test_a_chain_serves_too_few_rows_and_stays_a_chain_for_many(monkeypatch, tmp_path):
    def attend(q, k):
        return (q @ k.mT).tanh().softmax(-1) @ k

    def inputs(tokens):
        tensors = randn(4, tokens, 16), randn(4, tokens, 16)
        for x in tensors:
            torch._dynamo.mark_dynamic(x, 1)
        return tensors

    saved = dumped(ahead(attend, *inputs(200), dynamic=None))
    compiled(attend, dynamic=None)(*inputs(200))
    data, _ = torch.compiler.save_cache_artifacts()
    move_to_a_server(monkeypatch, tmp_path / "server")
    torch.compiler.load_cache_artifacts(data)
    again = compiled(attend, dynamic=None)
    again(*inputs(200))
    for run in (loaded(saved), again):
        for tokens in (2, 3, 17, 2000):
            q, k = (x.clone() for x in inputs(tokens))
            check(attend, q, k, run=run, scale=4)
        assert peak_bytes(partial(run, q, k), "cpu") < 4 * 2000**2


@pytest.mark.long
@pytest.mark.parametrize("route", ["function", "artifacts"])
def test_a_saved_distilgpt2_matches_eager_in_a_process_with_no_compiler(route, tmp_path):
    command = [sys.executable, str(ROOT / "examples" / "deploy.py"), "--route", route]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    subprocess.run([*command, "build", tmp_path / "saved"], env=environment, check=True)
    environment.pop("CXX", None)
    environment |= {"PATH": "", "TORCHFUSE_CACHE_DIR": str(tmp_path / "kernels")}
    environment["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / "torch")
    subprocess.run([*command, "run", tmp_path / "saved"], env=environment, check=True)
    assert not (tmp_path / "kernels").exists()
