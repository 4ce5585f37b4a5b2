"""Mutation, aliasing and unusual layouts."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, compiled, fresh, on_each_target, randn

import torchfuse


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)
    return x - y


def read_before_and_after(x):
    before = x.sum(0)
    x.mul_(2)
    return before, x.sum(1)


def write_part(x):
    x[1:3, ::2] += 1
    x[0] = x[-1]
    return x * 2


MUTATIONS = {
    "transposed into itself": lambda x, y: x.copy_(x.t() + y),
    "shifted into itself": lambda x, y: x.copy_(x.roll(1, 1)),
    "normalised in place": lambda x, y: x.sub_(x.mean(1, keepdim=True)).div_(x.std(0)),
    "swap": swap,
    "read before and after": lambda x, y: read_before_and_after(x),
    "part": lambda x, y: write_part(x),
    "around a matmul": lambda x, y: (x @ y, x.add_(1) @ y),
}


@on_each_target
@pytest.mark.parametrize("function", MUTATIONS.values(), ids=MUTATIONS)
def test_inputs_end_as_eager_leaves_them(function, target):
    inputs = randn(40, 40), randn(40, 40)
    check(function, *inputs, target=target, aten=["mm", "resolve_conj"], fuse_products=False)


@on_each_target
def test_overlapping_inputs_with_one_written(target):
    def function(a, b):
        a.add_(1)
        return a * b

    [base] = fresh([randn(50)], target)
    twin = base.clone()
    got, want = compiled(function, target)(base[:40], base[10:]), function(twin[:40], twin[10:])
    assert torch.equal(got, want)
    assert torch.equal(base, twin)


def test_outputs_alias_what_they_alias_in_eager():
    def function(x):
        y = x + 1
        return y, y.t(), y.clone(), x[1], x.clone(), x + 1

    x = randn(4, 6)
    y, view, copy, row, other, again = check(function, x)(x)
    assert view.data_ptr() == y.data_ptr()
    assert row.data_ptr() == x[1].data_ptr()
    assert len({each.data_ptr() for each in (x, y, copy, other, again)}) == 5


LAYOUTS = {
    "channels last": lambda: randn(2, 12, 5, 7).to(memory_format=torch.channels_last),
    "expanded": lambda: randn(1, 12, 1, 7).expand(2, 12, 5, 7),
    "offset and strided": lambda: randn(3, 13, 5, 14)[1:, 1:, :, 1::2],
    "overlapping": lambda: randn(2, 12, 11).unfold(2, 7, 1),
    "one element": lambda: randn(1, 12, 1, 1),
}


@on_each_target
@pytest.mark.parametrize("make", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(make, target):
    check(lambda x: (x * 2, F.silu(x).sum((2, 3)), x.softmax(1)), make(), target=target)


@on_each_target
@pytest.mark.parametrize("dynamic", [False, True])
def test_empty_and_scalar_tensors(dynamic, target):
    def function(empty, scalar, x):
        joined = torch.cat([torch.empty(0, device=x.device), x, x[:0]])
        return empty + 1, empty.sum(0), empty.mean(0), empty.softmax(1), scalar * joined, x[3:] * 2

    inputs = randn(0, 5), randn(), randn(3, 5)
    check(function, *inputs, target=target, dynamic=dynamic, aten=None)


def test_a_static_cache_is_updated_in_place():
    def function(cache, at, new):
        cache[:, at] = new * 2
        return cache.sum(1)

    inputs = randn(2, 500, 8), torch.tensor([3]), randn(2, 1, 8)
    report = torchfuse.explain(function)(*fresh(inputs))
    assert not report.fallbacks
    assert sum(kernel.bytes_moved for kernel in report.kernels) < 1.1 * inputs[0].nbytes
    check(function, *inputs, aten=None)


def test_a_dead_operand_gives_its_memory_and_a_live_one_does_not():
    x, w = randn(30, 30), randn(30, 30)
    dead, live = (lambda x, w: (x @ w).relu()), (lambda x, w: ((y := x @ w), y.relu()))
    for function, gives in ((dead, True), (live, False)):
        [kernel] = torchfuse.explain(function, fuse_products=False)(x, w).kernels
        assert ("inout0" in kernel.body) == gives
        check(function, x, w, aten=None, fuse_products=False)


@pytest.mark.parametrize(
    "read",
    [lambda y: y + y.t(), lambda y: y.flip(0) + 1, lambda y: y - y[0]],
    ids=["transposed", "flipped", "broadcast"],
)
@pytest.mark.parametrize("fuse_products", [False, True])
def test_a_dying_operand_that_is_read_elsewhere_keeps_its_memory(read, fuse_products):
    inputs = randn(100, 30), randn(30, 100)
    check(lambda x, w: read(x @ w), *inputs, aten=None, fuse_products=fuse_products)


def test_overlapping_inputs_that_are_no_views():
    def function(a, b):
        a.add_(1)
        return a + b.mul_(a.flip(0))

    ours, theirs = torch.arange(20.0), torch.arange(20.0)
    got = compiled(function)(ours[:10].data, ours[5:15].data)
    assert torch.equal(got, function(theirs[:10].data, theirs[5:15].data))
    assert torch.equal(ours, theirs)
