"""What stays with ATen still runs, in order, and is reported."""

import pytest
import torch
from harness import check, compiled, kernels_in, randn

import torchfuse

calls = []


@torch.library.custom_op("torchfuse_test::record", mutates_args=["x"])
def record(x: torch.Tensor, label: str) -> None:
    calls.append((label, x.sum().item()))
    x.add_(1)


@torch.library.custom_op("torchfuse_test::transposed_result", mutates_args=[])
def transposed_result(x: torch.Tensor) -> torch.Tensor:
    return x.t().contiguous().t()


transposed_result.register_fake(torch.empty_like)

CASES = {
    "complex": (lambda x: torch.fft.fft(x + 1).abs() * 2, "complex64"),
    "no rule": (lambda x: (x + 1).msort() * 2, "no rule"),
    "random": (lambda x: x + torch.rand_like(x), "random numbers"),
    "cond": (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) + 1, "higher-order"),
    "data-dependent": (lambda x: (x[x > 0] * 2).sum() + 1, "depends on data"),
    "item": (lambda x: x * (x > 0).sum().item() + 1, "depends on data"),
    "other device": (lambda x: (x + 1, (torch.ones(3, device="meta") * 2).shape), ""),
    "reinterpreted": (lambda x: (x + 1).view(torch.int32) >> 23, ""),
}


@pytest.mark.parametrize(("function", "reason"), CASES.values(), ids=CASES)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_runs_through_aten_with_a_reason(function, reason):
    check(function, randn(6, 8), aten=None)
    reasons = [each.reason for each in torchfuse.explain(function)(randn(6, 8)).fallbacks]
    assert any(reason in each for each in reasons) if reason else not reasons


def test_a_sparse_operand_runs():
    sparse, dense = torch.eye(5).to_sparse(), randn(5, 5)
    function = lambda s, x: torch.sparse.mm(s, x + 1).relu()
    assert torch.equal(compiled(function, fullgraph=False)(sparse, dense), function(sparse, dense))


def test_ops_with_effects_keep_their_order_and_their_text():
    def function(x):
        y = x * 2
        record(y, 'first "\n)')
        z = y * 3
        record(y, "second")
        return y + z

    x = torch.ones(4)
    run = check(function, x, aten=None)
    calls.clear()
    run(x)
    assert calls == [('first "\n)', 8), ("second", 12)]


@pytest.mark.parametrize("route", ["static", "dynamic", "fuse"])
@pytest.mark.parametrize(
    ("given", "written"),
    [
        (lambda x: x.view(-1)[4:14], lambda x: x[2:5]),
        (lambda x: x[2:], lambda x: x[1:3]),
        (lambda x: x[1:, 1:], lambda x: x[:, 1:3]),
        (lambda x: x[1:, 1:], lambda x: x[2:4]),
    ],
    ids=["vector", "rows", "columns", "rows of a part"],
)
def test_a_custom_op_writes_its_slice_of_an_input_that_starts_late(given, written, route):
    function = lambda x: (record(written(x), ""), x * 2)[1]
    ours = randn(7, 6)
    theirs, example = ours.clone(), given(ours.clone())
    if route == "fuse":
        run = torchfuse.fuse(function, (example,))
    else:
        run = compiled(function, dynamic=route == "dynamic")
    assert torch.equal(run(given(ours)), function(given(theirs)))
    assert torch.equal(ours, theirs)
    assert kernels_in(lambda: run(example))


def test_a_result_with_other_strides_than_were_traced_is_read_correctly():
    x = randn(5, 7)
    assert torch.equal(compiled(lambda x: transposed_result(x) + 1)(x), x + 1)
