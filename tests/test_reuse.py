"""Large programs come back from AOTAutograd's cache, and only where they still apply."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, compiled, randn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from torchfuse import reuse
from torchfuse.options import Options
from torchfuse.torch_private import caches


def long(x, w):
    for k in range(70):
        x = (x * 0.9 + k % 3).sin()
    return (x @ w).softmax(1) + torch.tensor([1.0, 2.0]).sum()


@pytest.fixture
def traces(tmp_path, monkeypatch):
    """The graphs that were translated, and so did not come from the cache."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    translated, translate = [], reuse.program_of
    monkeypatch.setattr(reuse, "program_of", lambda *a: translated.append(a) or translate(*a))
    return translated


def run(rows=6, **settings):
    return check(long, randn(rows, 20, grad=True), randn(20, 20), aten=None, scale=10, **settings)


def test_a_second_compile_traces_nothing_and_still_gets_new_variants(traces):
    run(dynamic=True)
    assert len(traces) == 2
    again = run(rows=9, dynamic=True)
    check(long, randn(4, 300, grad=True), randn(300, 300), run=again, aten=None, scale=100)
    assert len(traces) == 2


def test_other_options_miss_and_a_damaged_entry_is_not_used(traces, tmp_path):
    run()
    run(fuse_reductions=False)
    assert len(traces) == 4
    for entry in (path for path in (tmp_path / "aotautograd").rglob("*") if path.is_file()):
        stored = bytearray(entry.read_bytes())
        stored[stored.index(b"x\x01") + 500] ^= 0xFF  # Inside the first compressed program.
        entry.write_bytes(stored)
    run()
    assert len(traces) == 6


def test_a_float_that_is_built_in_never_goes_stale_and_one_that_is_not_is_reused(
    traces, monkeypatch
):
    monkeypatch.setattr(reuse, "_LEAST_NODES", 0)
    built_in, passed = (lambda x, s: (x * s).clamp(max=s * 2)), (lambda x, s: x * s)
    for function in (built_in, passed):
        traces.clear()
        for first in (0.5, 0.25):
            again = check(function, randn(9, 9) * 9, first, dynamic=True, aten=None)
            for later in (2.0, 0.125):
                check(function, randn(9, 9) * 9, later, run=again, aten=None)
    assert len(traces) == 1


def test_the_default_dtype_is_part_of_the_key(traces, monkeypatch):
    monkeypatch.setattr(reuse, "_LEAST_NODES", 0)
    function = lambda counts: counts / 3
    check(function, torch.arange(9))
    torch.set_default_dtype(torch.float64)
    try:
        check(function, torch.arange(9))
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(("version", "translated"), [("2.13.0", 1), ("2.13.0a0+git1234567", 2)])
def test_only_a_torch_built_from_source_is_known_by_its_source(
    version, translated, traces, monkeypatch
):
    monkeypatch.setattr(reuse, "_LEAST_NODES", 0)
    monkeypatch.setattr(torch, "__version__", version)
    for source in (b"first", b"edited"):
        monkeypatch.setattr(caches, "torch_key", lambda source=source: source)
        check(lambda x: x * 3, randn(9))
    assert len(traces) == translated


@pytest.mark.parametrize("name", ["torch.__version__", "torch.version.git_version"])
def test_another_release_of_torch_misses(name, traces, monkeypatch):
    monkeypatch.setattr(reuse, "_LEAST_NODES", 0)
    monkeypatch.setattr(torch, "__version__", "2.13.0")
    for release in ("2.13.1", "2.13.2"):
        monkeypatch.setattr(name, release)
        check(lambda x: x * 3, randn(9))
    assert len(traces) == 2


@pytest.mark.parametrize("by_overload", [False, True])
def test_an_edited_custom_op_is_traced_again(by_overload, traces, monkeypatch):
    monkeypatch.setattr(reuse, "_LEAST_NODES", 0)
    for factor in (2, 3):
        library = torch.library.Library("reuse_tests", "FRAGMENT")
        library.define("scaled(Tensor x) -> Tensor")
        library.impl("scaled", lambda x, factor=factor: x * factor, "CompositeImplicitAutograd")
        op = torch.ops.reuse_tests.scaled.default if by_overload else torch.ops.reuse_tests.scaled
        check(lambda x, op=op: op(x).sin(), randn(9, grad=True))
        library._destroy()


class Own(torch.Tensor):
    pass


def test_a_tensor_class_of_the_users_is_traced_each_time(monkeypatch):
    monkeypatch.setattr(reuse, "_LEAST_NODES", 0)
    x, module = randn(9), torch.fx.symbolic_trace(lambda x: x.sin())
    assert reuse.is_worthwhile(module, [torch.nn.Parameter(x)], Options())
    assert not reuse.is_worthwhile(module, [x.as_subclass(Own)], Options())


def test_the_choice_of_attention_is_part_of_the_key(traces, monkeypatch):
    monkeypatch.setattr(reuse, "_LEAST_NODES", 0)
    attend = lambda q: F.scaled_dot_product_attention(q, q, q)
    for choice in [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH] * 2:
        with sdpa_kernel(choice):  # The two lay their results out differently.
            check(attend, randn(2, 8, 2, 8).transpose(1, 2), aten=None)
    assert len(traces) == 2


def test_a_checkpoint_that_draws_random_numbers_is_stored(traces, monkeypatch):
    monkeypatch.setattr(reuse, "_LEAST_NODES", 0)
    function = lambda x: checkpoint(lambda x: F.dropout(x.sin()).cos(), x, use_reentrant=False)
    for _ in range(2):
        check(function, randn(8, 8, grad=True), aten=None)
    assert len(traces) == 2


def test_a_graph_on_the_cpu_does_not_start_cuda(traces, monkeypatch):
    monkeypatch.setattr(reuse, "_LEAST_NODES", 0)
    asked = []
    torch._inductor.codecache.CacheBase.get_system.cache_clear()
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: asked.append(1))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: asked.append(1))
    check(lambda x: x * 3, randn(9))
    assert len(traces) == 1 and not asked


def test_the_number_of_threads_is_not_part_of_the_key(traces, monkeypatch, each_thread_count):
    monkeypatch.setattr(reuse, "_LEAST_NODES", 0)
    for _ in each_thread_count:
        check(lambda x: x * 3, randn(9))
    assert len(traces) == 1


def test_a_program_from_the_cache_knows_which_inputs_may_overlap(traces, monkeypatch):
    monkeypatch.setattr(reuse, "_LEAST_NODES", 0)
    function = lambda a, b: a.add_(1) * b
    check(function, randn(30), randn(30))
    from_cache = check(function, randn(30), randn(30))
    assert len(traces) == 1
    ours = randn(40)
    theirs = ours.clone()
    assert torch.equal(from_cache(ours[1:31], ours[:30]), function(theirs[1:31], theirs[:30]))
    for start in (1, 2):
        got = compiled(function)(ours[start : start + 30], ours[:30])
        assert torch.equal(got, function(theirs[start : start + 30], theirs[:30]))
