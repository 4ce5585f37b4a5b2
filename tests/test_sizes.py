"""With dynamic shapes, a call's kernels follow from its own sizes, whatever came before it."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, check, compiled, fresh, on_each_target, randn

import torchfuse


def kernel_names(run, x):
    with torch.profiler.profile(acc_events=True) as trace:
        run(x)
    return [event.name for event in trace.events() if event.name.startswith("torchfuse::")]


@on_each_target
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum(-1),
        lambda x: (x.sum(0), x.mean(1)),
        lambda x: (x * x[0].lgamma()).t().contiguous(),
        lambda x: F.log_softmax(x, 1)[:, 0] + 1,
    ],
    ids=["rows", "mixed", "broadcast", "sampled"],
)
def test_kernels_and_bits_do_not_depend_on_the_first_shape(function, target):
    small, common, large = fresh([randn(50, 3), randn(37, 64), randn(300, 1000)], target)
    seen = []
    for first in (small, large):
        run = compiled(function, target, dynamic=True)
        run(first)
        seen.append([(kernel_names(run, x), run(x)) for x in (small, common, large)])
    for x, (names, result), (other_names, other) in zip((small, common, large), *seen, strict=True):
        assert names == other_names != []
        torch.testing.assert_close(result, other, rtol=0, atol=0)
        assert_same(result, function(x), scale=10)


@on_each_target
@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x / (n * n),
        lambda x, n: x.double() - (n * n) // 7,
        lambda x, n: x * (torch.arange(n, device=x.device) < n * n - 5),
        lambda x, n: x + torch.arange(n, device=x.device) * -n * n,
    ],
    ids=["product", "quotient", "comparison", "range"],
)
def test_products_of_sizes_do_not_overflow(function, target):
    check(lambda x: function(x, x.shape[0]) * 1e9, randn(70_000), target=target, dynamic=True)


def test_memory_that_threads_share_is_not_restricted():
    function = lambda x, total: x * total.add_(x.sum(1))[:, None]
    [kernel] = torchfuse.explain(function, target="cuda:sm_90")(randn(5, 600), randn(5)).kernels
    assert "__restrict__ in0" in kernel.body
    assert "f32* inout0" in kernel.body
    assert "__restrict__ inout0" not in kernel.body
