"""Tensors that are not plain memory, or share it, where no guard of Dynamo's stops them."""

import logging
from functools import partial

import pytest
import torch
from harness import assert_same, check, compiled, each_path, kernels_in, randn  # noqa: F401
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

from torchfuse.errors import TorchfuseError


def wave(x):
    return x.sin() * x


def zeros(x):
    return torch._efficientzerotensor(x.shape)


@pytest.fixture
def messages():
    records, logger = [], logging.getLogger("torchfuse")
    handler, level = logging.Handler(), logger.level
    handler.emit = lambda record: records.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield records
    logger.setLevel(level)
    logger.removeHandler(handler)


@pytest.mark.parametrize("make", [zeros, torch._neg_view])
def test_a_lazy_gradient_is_made_real_for_the_kernels(make):
    x, tangent = randn(64, 33, grad=True), make(randn(64, 33))
    run = compiled(wave)
    assert_same(*(torch.autograd.grad(f(x), x, tangent)[0] + 0 for f in (run, wave)))
    y = run(x)
    assert kernels_in(lambda: y.backward(tangent))


@pytest.mark.parametrize("make", [zeros, torch._neg_view])
@pytest.mark.parametrize("first", [False, True])
def test_a_lazy_input(make, first):
    function = lambda x, y: (x + y).sin() * 2
    run, x = compiled(function), randn(64, 33)
    for each in [make(x), x] if first else [x, make(x)]:
        assert_same(run(each, x + 1), function(each, x + 1))


@pytest.mark.parametrize("dynamic", [False, True])
def test_batched_gradients_go_through_aten_and_say_so(dynamic, messages):
    function = lambda x: (wave(x) * torch.tensor(2.0)).softmax(1) / x.shape[0]
    x, tangents = randn(6, 5, grad=True), randn(4, 6, 5)
    got, want = compiled(function, dynamic=dynamic)(x), function(x)
    batched = partial(torch.autograd.grad, retain_graph=True, is_grads_batched=True)
    torch.testing.assert_close(batched(got, x, tangents), batched(want, x, tangents))
    assert "runs through ATen" in messages[-1]
    assert kernels_in(got.sum().backward)


def test_a_hook_may_give_back_a_subclass():
    x = randn(6, 5, grad=True)
    run = compiled(wave)
    run(x)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t, lambda t: TwoTensor(t.data, t.data * 1)
    ):
        y = run(x)
    [got] = torch.autograd.grad(y.sum(), x)
    assert_same(got.b, torch.autograd.grad(wave(x).sum(), x)[0])


@pytest.mark.parametrize("start", [0, 3])
def test_a_saved_tensor_whose_storage_was_freed_is_an_error(start):
    x, weight = randn(50, grad=True), randn(53)[start : start + 50]
    y = compiled(lambda x, weight: (x * weight).sin())(x, weight)
    weight.untyped_storage().resize_(0)
    with pytest.raises(TorchfuseError, match="was freed"):
        y.sum().backward()


def test_a_dispatch_mode_sees_the_backward_pass():
    x, tangent = randn(6, 5, grad=True), randn(6, 5)
    y = compiled(wave)(x)
    traced = make_fx(lambda t: torch.autograd.grad(y, x, t, retain_graph=True))(randn(6, 5))
    want = torch.autograd.grad(wave(x), x, tangent)
    assert_same(traced(tangent), want)
    with FlopCounterMode(display=False):
        assert_same(torch.autograd.grad(y, x, tangent), want)


library = torch.library.Library("torchfuse_tests", "FRAGMENT")
RESULTS = {
    "negated": lambda x: torch._neg_view(x.clone()),
    "zeros": zeros,
    "subclass": lambda x: TwoTensor(x.clone(), x.clone()),
    "itself": lambda x: x.view(x.shape),
}
for name, function in RESULTS.items():
    library.define(f"{name}(Tensor x) -> Tensor")
    library.impl(name, function, "CPU")
    library.impl(name, torch.empty_like, "Meta")


@pytest.mark.parametrize("name", ["negated", "zeros"])
@pytest.mark.parametrize("fuse_products", [False, True])
def test_a_custom_op_may_give_a_lazy_result(name, fuse_products):
    op = getattr(torch.ops.torchfuse_tests, name)
    function = lambda x: (op(x).sin() + x, (op(x) @ x).cos())
    check(function, randn(9, 9), aten=None, fuse_products=fuse_products)


@pytest.mark.parametrize("fuse_products", [False, True])
def test_aten_may_give_a_lazy_result(fuse_products):
    function = lambda x, z: (zeros(x) + x.sin(), z.conj().imag.sin(), (z.conj().imag @ x).cos())
    inputs = randn(9, 9), randn(9, 9, dtype=torch.complex64) * 1j
    check(function, *inputs, aten=None, fuse_products=fuse_products)


def test_a_subclass_that_tracing_did_not_foresee_is_an_error():
    with pytest.raises(TorchfuseError, match="plain, dense tensor"):
        compiled(lambda x: torch.ops.torchfuse_tests.subclass(x).sin())(randn(9))


def test_a_result_that_is_secretly_an_operand_is_read_before_that_is_written():
    def function(x):
        alias = torch.ops.torchfuse_tests.itself(x)
        x.copy_(alias.t() * 2 + x)

    with torch._functorch.config.patch(check_custom_op_aliasing=False):
        check(function, randn(200, 200), aten=None)


UPDATES = {
    "read, then write": lambda a, b: a.copy_(b * 2 + 1).sum(1),
    "write, then read": lambda a, b: a.add_(1) * b,
    "write both": lambda a, b: a.mul_(2) + b.add_(1),
}
PLACES = {"apart": (0, 40), "below": (1, 0), "above": (0, 1), "same": (3, 3), "moved": (41, 2)}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("first", ["separate", "apart", "below"])
@pytest.mark.parametrize("function", UPDATES.values(), ids=UPDATES)
def test_inputs_may_overlap_otherwise_on_each_call(function, first, dynamic):
    def arguments(rows, place):
        if place == "separate":
            return rows[:30].clone(), rows[30:60].clone()
        return [rows[start : start + 30] for start in PLACES[place]]

    run = compiled(function, dynamic=dynamic)
    given = arguments(randn(80, 50), first)
    run(*given)
    assert kernels_in(lambda: run(*given))
    for place in (first, *PLACES, "separate"):
        ours = randn(80, 50)
        theirs = ours.clone()
        got, want = run(*arguments(ours, place)), function(*arguments(theirs, place))
        assert_same((got, ours), (want, theirs), scale=4)
    for place in [] if first == "below" else ["separate", "apart", "moved"]:
        given = arguments(ours, place)
        assert kernels_in(lambda given=given: run(*given))


def test_inputs_that_are_only_read_may_overlap_and_keep_their_kernel():
    function = lambda out, a, b: out.copy_(a * b)
    run, x = check(function, randn(9), randn(9), randn(9)), randn(10)
    assert_same(run(randn(9), x[1:], x[:9]), x[1:] * x[:9])
    assert kernels_in(lambda: run(randn(9), x[1:], x[:9]))


def test_overlapping_inputs_may_be_views_of_a_tensor_of_another_size():
    function = UPDATES["write, then read"]
    run = compiled(function)
    for rows in (31, 900, 40):
        ours = randn(rows, 50)
        theirs = ours.clone()
        got, want = run(ours[1:31], ours[:30]), function(theirs[1:31], theirs[:30])
        assert_same((got, ours), (want, theirs))
