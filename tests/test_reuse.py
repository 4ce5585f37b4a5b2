"""Large programs come back from AOTAutograd's cache, and only where they still apply."""

import pytest
import torch
from harness import check, randn

from torchfuse import reuse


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
