"""Streams and events. Without a GPU, CPU streams that record their use stand in for real ones."""

import contextlib
import operator

import pytest
import torch
from harness import assert_same, compiled, kernels_in, randn
from torch._higher_order_ops.wrap import wrap
from torch.fx.experimental.proxy_tensor import make_fx

import torchfuse
from torchfuse import reuse
from torchfuse.frontend.passes import streams
from torchfuse.host import program
from torchfuse.options import Options
from torchfuse.pipeline import program_of, translate

pytestmark = pytest.mark.skipif(
    not hasattr(torch.ops.streams, "synchronize_stream"), reason="this torch traces no waits"
)


@pytest.fixture
def timeline(monkeypatch):
    """Each kernel's ops, each wait and each change of stream, in the order that they happen."""
    seen, launchers = [], program.launchers

    class Stream:
        def __init__(self, index):
            self.index = index

        def __enter__(self):
            seen.append("enter")

        def __exit__(self, *_):
            seen.append("leave")

        def synchronize(self):
            seen.append("sync")

    def recording(*arguments):
        def recorded(kernel, launch):
            ops = " ".join(sorted({op.split(".")[1] for op in kernel.ops}))
            return lambda *given: seen.append(ops) or launch(*given)

        return {kernel: recorded(kernel, each) for kernel, each in launchers(*arguments).items()}

    monkeypatch.setattr(program, "launchers", recording)
    monkeypatch.setattr(streams, "external_object", Stream)
    monkeypatch.setattr("torch._dynamo.variables.streams._get_stream_by_index", Stream)
    # For a backward graph torch asks the accelerator for these.
    traced = "torch._functorch._aot_autograd.streams"
    monkeypatch.setattr(f"{traced}.get_current_stream", lambda device: 0)
    monkeypatch.setattr(f"{traced}.new_event", lambda: 9)
    monkeypatch.setattr(f"{traced}.get_roofline_estimate", lambda node: 1.0)
    return seen


def agrees(function, *inputs):
    """Eager gets no stream, because a CPU build can neither enter one nor wait for one."""

    class Absent(contextlib.nullcontext):
        def synchronize(self):
            pass

    ours, theirs = ([x.clone() for x in inputs] for _ in range(2))
    got = compiled(function)(torch.Stream("cpu"), *ours)
    want = function(Absent(), *theirs)
    assert_same((got, ours), (want, theirs))
    return got, want


def forked(side, x):
    y = x.sin()
    with side:
        z = (y * 2).cos()
    side.synchronize()
    return z + y


def test_work_runs_on_its_stream_and_on_its_side_of_a_wait(timeline):
    agrees(forked, randn(300))
    assert timeline == ["sin", "enter", "cos mul", "sync", "leave", "add"]


def test_backward_repeats_no_wait_and_needs_no_stream(timeline):
    x = randn(300, grad=True)
    got, want = agrees(forked, x)
    assert timeline == ["sin", "enter", "cos mul", "sync", "leave", "add"]
    timeline.clear()
    assert_same(*(torch.autograd.grad(each.sum(), x) for each in (got, want)))
    assert len(timeline) == 1 and "mul" in timeline[0]


@pytest.mark.parametrize("grad", [False, True])
def test_nothing_is_merged_recomputed_or_left_out_across_a_wait(grad, timeline):
    def function(side, x):
        cheap, copy, unrelated = x + 1, x.clone(), x.neg()
        side.synchronize()
        return (cheap * copy).sum(0), cheap.amax(1), unrelated, (x + 1).exp()

    agrees(function, randn(300, 400, grad=grad))
    before, after = " ".join(timeline).split("sync")
    assert {"add", "clone", "neg"} <= set(before.split())
    assert {"add", "exp", "sum"} <= set(after.split()) and "neg" not in after


@pytest.mark.skipif(
    torch.__version__.startswith("2.14."), reason="its AOTAutograd refuses this for every backend"
)
def test_a_tensor_that_passes_a_wait_is_still_the_same_memory(timeline):
    def function(side, x):
        view = x.t()
        side.synchronize()
        old = view * 2
        x.add_(view.clone())
        return old.sum(0)

    agrees(function, randn(70, 70))


def test_an_input_is_written_before_the_wait_that_follows_the_write(timeline):
    def function(side, x, y):
        with side:
            x.mul_(2)
        side.synchronize()
        return y.sin()

    agrees(function, randn(300), randn(300))
    assert timeline == ["enter", "mul", "sync", "leave", "sin"]


def test_an_error_gives_the_caller_its_stream_back(timeline):
    def function(side, x, at):
        with side:
            return x[at] + 1

    with pytest.raises(IndexError):
        compiled(function)(torch.Stream("cpu"), randn(5), torch.tensor([7]))
    assert (timeline[0], timeline[-1]) == ("enter", "leave")


def test_the_allocator_hears_of_each_tensor_that_another_stream_reads():
    module = make_fx(lambda x: (x.sin() * 2).cos() + 1, tracing_mode="fake")(randn(9))
    for node in module.graph.nodes:
        if node.name in ("mul", "cos"):
            node.meta["custom"] = {"stream": 1}
    plan = translate(module, Options()).plan
    calls = [unit.origin for unit in plan.units if hasattr(unit, "origin")]
    told = [call.args for call in calls if call.target is streams.used_on_current_stream]
    assert str(told) == "[(sin,), (cos,)]"


def test_the_graph_cache_does_not_confuse_two_uses_of_streams(timeline, monkeypatch):
    def other(side, x):
        with side:
            y = x.sin()
        z = (y * 2).cos()
        side.synchronize()
        return z + y

    monkeypatch.setattr(reuse, "_LEAST_NODES", 0)
    agrees(forked, randn(300))
    timeline.clear()
    agrees(other, randn(300))
    assert timeline == ["enter", "sin", "leave", "cos mul", "sync", "add"]


def test_explain_shows_the_kernels_that_a_wait_keeps_apart(timeline):
    report = torchfuse.explain(forked)(torch.Stream("cpu"), randn(300))
    assert len(report.kernels) == 3 and not report.fallbacks


def test_a_higher_order_op_may_write_its_operand_and_return_it():
    x = randn(200, 200)
    body = make_fx(lambda x: (x.add_(1),))(x.clone())
    function = lambda x: ((old := x * 2), x.sin() + old, x.cos() + old)[1:]
    module = make_fx(function, tracing_mode="fake")(x)
    [given] = module.graph.find_nodes(op="placeholder")
    [sine] = module.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)
    module.body = body
    with module.graph.inserting_before(sine):
        call = module.graph.call_function(wrap, (module.graph.get_attr("body"), given))
        alias = module.graph.call_function(operator.getitem, (call, 0))
    call.meta["val"], alias.meta["val"] = (given.meta["val"],), given.meta["val"]
    sine.args = (alias,)
    run = program_of(module, Options()).load()
    assert_same(run([x.clone()]), ((x + 1).sin() + x * 2, (x + 1).cos() + x * 2))
    assert kernels_in(lambda: run([x])) == 2


@pytest.mark.parametrize("grad", [False, True])
def test_an_event_follows_the_work_before_it_and_holds_back_the_work_after(
    grad, timeline, monkeypatch
):
    class Event:
        def __init__(self, index):
            pass

        def record(self, stream):
            timeline.append("record")

        def wait(self, stream):
            timeline.append("wait")

    def function(side, x):
        y = x.sin()
        torch.ops.streams.record_event(5, 1)
        with side:
            torch.ops.streams.wait_event(5, 0)
            return y.exp()

    monkeypatch.setattr("torch._dynamo.variables.streams._get_event_by_index", Event)
    x = randn(300, grad=grad)
    got = compiled(function)(torch.Stream("cpu"), x)
    assert_same(got, x.sin().exp())
    assert timeline == ["sin", "record", "wait", "enter", "exp", "leave"]
    if grad:
        assert_same(*(torch.autograd.grad(y.sum(), x) for y in (got, x.sin().exp())))
        assert len(timeline) == 7
