"""Modules that release 0.1.0 pickled, each with an input and its result. Never write them again."""

from pathlib import Path

import pytest
import torch
from harness import assert_same, kernels_in


@pytest.mark.parametrize("name", ["builtin", "exported", "function", "module", "traced"])
def test_a_released_pickle_opens_runs_and_trains(name):
    path = Path(__file__).parent / "released" / f"{name}.pt"
    fused, x, want = torch.load(path, weights_only=False)
    with torch.no_grad():
        assert_same(fused(x), want)
        assert kernels_in(lambda: fused(x))
    assert 'extern "C"' in fused.fused_0.source
    fused(x.requires_grad_()).sum().backward()
    assert x.grad.shape == x.shape
