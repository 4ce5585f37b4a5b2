"""The merge rules, the tracker and the limits, seen through plans and reports."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, on_each_target, randn
from middle import CPU, plan_of
from random_programs import program

import torchfuse
from torchfuse.fusion import rules
from torchfuse.fusion.pattern import Kind, Pattern
from torchfuse.fusion.plan import Partition
from torchfuse.fusion.rules import MAX_OPS, MAX_TENSORS


def replay(graph, log):
    """Builds a partition from its log alone, which shows that the log leaves nothing out."""
    stack = []
    for entry in log[:-1]:
        if entry.action == "init":
            stack.append(Pattern.of(graph.computed(*entry.subjects)))
        elif entry.action == "drop":
            stack.append(stack.pop().without(*entry.subjects))
        elif entry.action == "sink":
            stack[-2:] = [rules.sink(*stack[-2:], graph.values, CPU.costs)]
        else:
            stack[-2:] = [rules.join(Kind(entry.action), *stack[-2:], graph.values)]
    assert log[-1].action == "return"
    return Partition(tuple(stack), log[-1].subjects)


def kernels(function, *inputs, **options):
    return torchfuse.explain(function, **options)(*inputs).kernels


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_the_trackers_log_replays_to_the_same_partition(first):
    replayed = 0
    for seed in range(first, first + 20):
        source, inputs = program(seed)
        namespace = {"torch": torch, "F": F}
        exec(source, namespace)
        fused = plan_of(namespace["f"], *inputs)
        for partition in fused.partitions:
            if partition.kind is Kind.CHAIN:  # Its links are not in the merge table.
                continue
            again = replay(fused.graph, partition.log)
            assert (again.kind, again.results) == (partition.kind, partition.results)
            for ours, theirs in zip(again.patterns, partition.patterns, strict=True):
                assert (ours.axes, ours.homes, ours.reads) == (
                    theirs.axes,
                    theirs.homes,
                    theirs.reads,
                )
            replayed += 1
    assert replayed >= 20


def test_a_partition_knows_its_operands_results_and_roots():
    def function(x, w):
        y = (x * w).exp()
        return y, y.sum(1)

    [partition] = plan_of(function, randn(8, 40), randn(40)).partitions
    assert set(partition.operands) == {"x_1", "w_1"}
    assert partition.results == ("exp", "sum_1")
    assert partition.roots == ("sum_1",)
    assert partition.dominant.name == "sum_1"


def test_a_row_reduction_dominates_a_column_reduction():
    [kernel] = kernels(lambda x: (x.amax(0), x.sum(1)), randn(40, 50))
    assert kernel.dominant_op == "aten.sum.dim_IntList"


def test_a_tree_may_be_deep():
    def function(x):
        for _ in range(8):
            x = x - x.abs().mean(1, keepdim=True)
        return x

    check(function, randn(6, 50), kernels=1)


@pytest.mark.parametrize(
    ("function", "pattern"),
    [
        (lambda x: (x - x.amax(1, keepdim=True)).sum(1), "reduce_tree"),
        (lambda x: (x - x.amax(1, keepdim=True)).sum(0), "anchor"),
        (lambda x: ((x - (top := x.amax(1, True))).sum(1), (x * top).amin(1)), "anchor"),
        (lambda x: x - x.amax(1, keepdim=True), "reduce_tree_plus_trivial"),
        (lambda x: ((x - (top := x.amax(1, True))).sum(1), x * top), "anchor"),
    ],
    ids=["chain", "other axes", "two roots", "trivial at the root", "trivial beside the root"],
)
def test_only_a_tree_is_called_one(function, pattern):
    assert [each.pattern for each in kernels(function, randn(40, 50))] == [pattern]


def test_common_and_dead_code_leave_a_kernel():
    def function(x):
        x.cos()
        return x.tanh() + x.view(-1).tanh().view_as(x)

    [kernel] = kernels(function, randn(4, 8))
    assert kernel.body.count("= tanh(") == 1
    assert "cos" not in kernel.body


@on_each_target
def test_without_fuse_reductions_each_reduction_is_a_kernel(target):
    function = lambda x: (x * 2).softmax(1) + 1
    found = kernels(function, randn(6, 50), fuse_reductions=False)
    assert [kernel.pattern for kernel in found] == ["trivial", "reduce", "reduce", "trivial"]
    check(function, randn(6, 50), target=target, kernels=4, fuse_reductions=False)


@on_each_target
@pytest.mark.parametrize("dims", [(0, 2), (1,), (1, 3)])
@pytest.mark.parametrize(("prefer", "kind"), [(True, "column"), (False, "row")])
def test_alternating_groups_take_the_preferred_form(dims, prefer, kind, target):
    function, x = (lambda x: x - x.sum(dims, keepdim=True)), randn(3, 20, 5, 12)
    assert [k.kind for k in kernels(function, x, prefer_column_reductions=prefer)] == [kind]
    check(function, x, target=target, kernels=1, prefer_column_reductions=prefer)


@pytest.mark.parametrize("norm", [F.layer_norm, F.rms_norm])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_norms_backward_is_one_mixed_kernel_that_reads_its_data_once(norm, dynamic):
    x, weight = randn(4, 512, 96, grad=True), randn(96, grad=True)
    if dynamic:
        torch._dynamo.mark_dynamic(x, 1)
    for target in ("cpu", "cuda:sm_90"):
        _, backward = kernels(lambda x, w: norm(x, (96,), w), x, weight, target=target)
        assert backward.kind == "mixed"
        assert 3 * x.nbytes < backward.bytes_moved < 3.4 * x.nbytes


def test_costly_math_is_stored_where_cheap_math_is_repeated():
    x, v = randn(2048, 512), randn(512)
    assert len(kernels(lambda x, v: x + v * 2, x, v)) == 1
    report = torchfuse.explain(lambda x, v: x + v.lgamma())(x, v)
    assert len(report.kernels) == 2
    assert "storing_is_cheaper" in [each.code for each in report.refusals]


def test_a_long_chain_splits_at_the_limit_of_ops():
    def function(x):
        for k in range(MAX_OPS + 20):
            x = x + k
        return x

    check(function, randn(70), kernels=2)


def test_many_operands_split_at_the_limit_of_tensors():
    inputs = [randn(9) for _ in range(MAX_TENSORS + 10)]
    check(lambda *xs: sum(xs), *inputs, kernels=2)


def test_small_loops_are_packed_up_to_the_argument_limit():
    inputs = [randn(1 + k % 3) for k in range(100)]
    check(lambda *xs: [x + 1 for x in xs], *inputs, kernels=2, target="gpu")


def test_a_chain_of_shifted_slices_does_not_explode():
    def function(x):
        for _ in range(40):
            x = (x[1:] + x[:-1]) / 2
        return x

    assert max(len(kernel.body) for kernel in kernels(function, randn(100))) < 100_000
    check(function, randn(100))


def test_past_the_limit_of_rank_an_op_stays_with_aten():
    report = torchfuse.explain(lambda x: x + 1)(randn(*[1] * 16, 2))
    assert [each.reason for each in report.fallbacks] == ["a tensor has more than 16 dimensions"]
