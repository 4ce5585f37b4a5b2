"""Norms that reach the backend by another road than a rule of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch._inductor.decomposition
import torch.nn.functional as F
from harness import assert_same, check, compiled, on_each_target, randn, with_gradients

from benchmarks.measure import kernels_and_fallbacks


@on_each_target
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("shape", "dim"), [((6, 5, 9), 0), ((6, 40), 1), ((7,), 0)])
def test_weight_norm_fuses_both_ways(shape, dim, dtype, target):
    function = lambda v, gain: torch._weight_norm(v, gain, dim)
    per_slice = [size if k == dim else 1 for k, size in enumerate(shape)]
    v, gain = randn(*shape, dtype=dtype, grad=True), randn(*per_slice, dtype=dtype, grad=True)
    run = check(function, v, gain, target=target, scale=4)
    y = run(v, gain)
    grad = torch.ones_like(y)
    launched, fallbacks = kernels_and_fallbacks(lambda: torch.autograd.grad(y, (v, gain), grad))
    assert launched
    assert not fallbacks


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: F.layer_norm(x, (9,), eps=0.5),
        lambda x: F.group_norm(x, 2, eps=0.5),
        lambda x: F.batch_norm(x, None, None, training=True, eps=0.5),
        lambda x: F.batch_norm(x, torch.zeros(6), torch.ones(6), eps=0.5),
    ],
    ids=["layer", "group", "batch", "frozen batch"],
)
def test_a_norm_uses_its_own_eps(norm):
    check(norm, randn(4, 6, 9, grad=True))


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("op", [torch.miopen_batch_norm, torch.cudnn_batch_norm])
def test_a_vendors_batch_norm_fuses_and_updates_its_statistics(op, training, learns):
    """On a GPU `F.batch_norm` calls these. No CPU kernel could run one that we left to ATen."""

    def results(function):
        torch.manual_seed(0)
        x, weight, bias = randn(4, 6, 9, grad=learns), randn(6, grad=learns), randn(6, grad=learns)
        statistics = randn(6), torch.rand(6)
        return with_gradients(function)(x, weight, bias, *statistics), statistics

    run = compiled(lambda *args: op(*args, training, 0.1, 1e-5)[0])
    want = results(lambda x, w, b, *stats: F.batch_norm(x, *stats, w, b, training))
    assert_same(results(run), want)


def test_miopens_batch_norm_fuses_in_the_first_graph_of_a_process():
    """As on a ROCm build. No CPU kernel could run it if we left it to ATen."""
    code = """
import torch, torch._dynamo
real, torch.version.hip = torch.version.hip, "6.3"
import torchfuse.backend
torch.version.hip = real
run = torch.compile(torch.miopen_batch_norm, backend="torchfuse", fullgraph=True)
run(torch.randn(4, 6, 9), *torch.rand(4, 6), False, 0.1, 1e-5)
"""
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
