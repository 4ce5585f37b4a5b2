"""What a module holds besides its arguments: settings, children, hooks and outside tensors."""

import copy
import functools
import operator
import threading

import pytest
import torch
from harness import assert_same, kernels_in, randn
from torch import fx, nn
from torch.nn.utils import prune

import torchfuse
from torchfuse.errors import TorchfuseError


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.shifts, self.calls = 2.0, [1.0], 0
        self.act = nn.LeakyReLU(0.1)

    def forward(self, x):
        self.calls += 1
        return self.act(x * self.scale + sum(self.shifts))


def assert_fused(run, want, *inputs):
    assert_same(run(*inputs), want)
    assert kernels_in(lambda: run(*inputs))


CHANGES = {
    "setting": lambda m: setattr(m, "scale", 3.0),
    "setting of a child": lambda m: setattr(m.act, "negative_slope", 0.5),
    "child": lambda m: setattr(m, "act", nn.ReLU()),
    "hook": lambda m: m.act.register_forward_hook(lambda _, __, y: -y),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_after_fusing_is_followed(change):
    model, x = Scaled(), randn(8)
    fused, before = torchfuse.fuse(model, x), model(x)
    change(fused)
    assert_same(model(x), before)
    change(model)
    assert_fused(fused, model(x), x)


def test_the_graph_serves_what_changes_nothing_that_it_has_built_in(graph_only):
    model, x = nn.Sequential(Scaled(), nn.LayerNorm(8)), randn(8)
    fused = torchfuse.fuse(model, x)
    fused.eval().train()
    fused.forward = functools.partial(fused.forward)
    fused.get_submodule("0").calls = 5
    fused.get_submodule("1").weight = model[1].weight = nn.Parameter(randn(8))
    assert_fused(fused, model(x), x)


def test_a_module_that_a_function_calls_is_followed_too():
    model, x = Scaled(), randn(8)
    fused = [torchfuse.fuse(each, x) for each in (lambda x: model(x + 0), model.forward)]
    assert model.calls == 0
    model.shifts.append(4.0)
    for each in fused:
        assert_fused(each, model(x), x)


def test_a_call_that_changes_what_the_next_computes():
    class Warming(nn.Module):
        is_warm = False

        def forward(self, x):
            y, self.is_warm = x * 2 if self.is_warm else x + 1, True
            return y

    fused = torchfuse.fuse(Warming(), x := randn(8))
    assert_same(fused(x), x + 1)
    assert_fused(fused, x * 2, x)


def test_what_another_thread_does_during_the_trace_stays():
    other, x = Scaled(), randn(8)

    def function(y):
        if not other.calls:
            (thread := threading.Thread(target=other, args=(x,))).start()
            thread.join()
        return y + 1

    torchfuse.fuse(function, x)
    assert other.calls == 1


def test_another_default_dtype_is_followed():
    fused = torchfuse.fuse(lambda n: n / 3, counts := torch.arange(8))
    torch.set_default_dtype(torch.float64)
    try:
        assert_fused(fused, counts / 3, counts)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_parameter_that_is_closed_over_may_change_its_values(graph_only):
    weight, x = nn.Parameter(randn(8)), randn(8)
    fused = torchfuse.fuse(lambda x: x * weight, x)
    weight.add_(1)
    assert_fused(fused, x * weight, x)


def test_a_tensor_that_is_closed_over_may_change_its_dtype():
    weight, x = randn(8), randn(8)
    fused = torchfuse.fuse(lambda x: x * weight, x)
    weight.data = weight.double()
    assert_fused(fused, x * weight, x)


def test_what_cannot_be_copied_is_shared(graph_only):
    model, x = nn.Sequential(nn.LayerNorm(8)), randn(8)
    model.lock = threading.Lock()
    with torch.enable_grad():
        prune.random_unstructured(model[0], "weight", 0.5)
    assert_fused(torchfuse.fuse(model, x), model(x), x)


def test_children_may_have_the_names_of_a_graph_module(graph_only):
    class Named(nn.Module):
        def __init__(self):
            super().__init__()
            self.graph, self.code, self.meta = (nn.PReLU(init=k) for k in (2.0, 3.0, 5.0))

        def forward(self, x):
            return self.graph(self.code(self.meta(x)))

    model, x = Named(), randn(8)
    fused = torchfuse.fuse(model, x)
    fused.graph = fused.graph
    assert isinstance(fused.graph, fx.Graph)
    assert list(fused.state_dict()) == list(model.state_dict())
    assert_fused(copy.deepcopy(fused), model(x), x)


@pytest.mark.filterwarnings("error::UserWarning")
def test_parts_that_are_compiled_join_the_graph(graph_only):
    model, x = Scaled(), randn(8)
    inner = torch.compile(lambda x: x.relu() + 1, backend="torchfuse")
    outer = nn.Sequential(torch.compile(nn.ReLU6(), backend="torchfuse"), model)
    if torch.__version__ < "2.12":
        with pytest.raises(TorchfuseError, match="a part that is compiled"):
            torchfuse.fuse(lambda x: outer(inner(x)), x)
        return
    fused = torchfuse.fuse(lambda x: outer(inner(x)), x)
    assert_same(fused(x), model((x.relu() + 1).clamp(max=6)))
    assert kernels_in(lambda: fused(x)) == 1


def test_a_tracer_sees_the_hooks_of_the_original():
    model, x = nn.Sequential(nn.ReLU()), randn(8)
    model.register_forward_hook(lambda _, __, y: y - 1)
    fused = torchfuse.fuse(model, x)
    assert_same(fx.symbolic_trace(nn.Sequential(fused))(x), model(x))
    assert_fused(torch.compile(fused, backend="torchfuse", fullgraph=True), model(x), x)


@torch._dynamo.config.patch(recompile_limit=1)
def test_modules_of_one_class_share_what_is_compiled():
    for _ in range(2):
        model, x = nn.LayerNorm(8), randn(3, 8)
        assert_fused(torchfuse.fuse(model, randn(2, 8)), model(x), x)


@pytest.mark.parametrize("function", [functools.partial(torch.sum, dim=0), operator.neg])
def test_a_function_needs_no_signature(function):
    fused = torchfuse.fuse(function, randn(8))
    for x in (randn(8), randn(9)):
        assert_fused(fused, function(x), x)


def test_a_write_to_an_outside_tensor_is_named():
    model, total = nn.Sequential(nn.BatchNorm1d(4)), torch.zeros(4)
    with pytest.raises(TorchfuseError, match=r"cannot write to Sequential\.0\.num_batches_tracked"):
        torchfuse.fuse(lambda x: -model(x), randn(3, 4))
    with pytest.raises(TorchfuseError, match="cannot write to a tensor from outside the call"):
        torchfuse.fuse(lambda x: total[:2].add_(-x), randn(2))
