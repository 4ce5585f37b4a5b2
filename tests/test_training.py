import copy

import pytest
import torch
import torch.nn.functional as F
from harness import (
    assert_same,
    check,
    compiled,
    device_of,
    each_path,  # noqa: F401
    kernels_in,
    on_each_target,
    randn,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchfuse
from benchmarks.measure import kernels_and_fallbacks


def leaves(*shapes, dtype=torch.float32):
    return [randn(*shape, dtype=dtype, grad=True) for shape in shapes]


NORMS = {
    "layer": lambda x, w, b: F.layer_norm(x.transpose(1, 3), (12,), w, b),
    "rms": lambda x, w, b: F.rms_norm(x.transpose(1, 3), (12,), w) + b,
    "group": lambda x, w, b: F.silu(F.group_norm(x, 3, w, b)),
    "instance": lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
    "batch": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
    "softmax": lambda x, w, b: (x * w[:, None, None]).softmax(1) + b.softmax(0)[:, None, None],
}


@on_each_target
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_norms(norm, dynamic, target):
    check(norm, *leaves((4, 12, 5, 6), (12,), (12,)), target=target, dynamic=dynamic, scale=4)


@on_each_target
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_batch_norm_keeps_its_statistics(layout, target):
    model = nn.BatchNorm2d(6).to(device_of(target))
    twin, run = copy.deepcopy(model), compiled(model, target)
    for training in (True, True, False):
        x = randn(5, 6, 7, 8).to(device_of(target), memory_format=layout) * 2 + 1
        model.train(training)
        assert_same(run(x), twin.train(training)(x))
        assert_same(model.state_dict(), twin.state_dict())
    assert kernels_and_fallbacks(lambda: run(x))[0]


@on_each_target
@pytest.mark.parametrize(
    "settings",
    [{}, {"reduction": "none"}, {"reduction": "sum", "ignore_index": 3}, {"label_smoothing": 0.1}],
    ids=str,
)
def test_cross_entropy(settings, target):
    labels = torch.tensor([0, 3, 96, 3, settings.get("ignore_index", -100), 50])
    function = lambda x, y, w: (
        F.cross_entropy(x, y, **settings),
        F.cross_entropy(x, y, w, **settings),
    )
    check(function, *leaves((6, 97)), labels, torch.rand(97), target=target)


@on_each_target
def test_dropout_has_eagers_mask(target):
    function = lambda x: F.dropout(F.dropout(x.sin(), 0.3) + x, 0.5).exp()
    check(function, *leaves((30, 40)), target=target, aten=None)


@on_each_target
def test_autocast(target):
    """Gradients pass through bfloat16, so the leaves have that dtype, and with it its tolerance."""

    def function(x, w):
        with torch.autocast(x.device.type, torch.bfloat16):
            hidden = F.gelu(x.float() @ (w.float() / 4))
            return hidden, F.layer_norm(hidden, (16,)).softmax(-1).bfloat16()

    check(function, *leaves((8, 16), (16, 16), dtype=torch.bfloat16), target=target, aten=["mm"])


def test_activation_checkpointing():
    block = lambda x, w: F.gelu(F.layer_norm(x, (16,)) @ w)
    function = lambda x, w: checkpoint(block, x.sin(), w, use_reentrant=False).sum(1)
    check(function, *leaves((8, 16), (16, 16)), aten=None, scale=4)


def test_cheap_values_are_recomputed_and_not_saved():
    [x], saved = leaves((100, 100)), []
    run = compiled(lambda x: (x.sin() * 2).cos().sin())
    run(x)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        run(x)
    assert sum(each.nbytes for each in saved) == x.nbytes
    assert kernels_in(lambda: run(x))


@on_each_target
@pytest.mark.parametrize("foreach", [False, True])
def test_an_adamw_step_is_a_few_kernels(foreach, target):
    ours = [
        nn.Parameter(randn(*s).to(device_of(target))) for s in [(30, 20), (20,), (300, 300)] * 2
    ]
    theirs = copy.deepcopy(ours)
    optimizers = [torch.optim.AdamW(each, lr=0.1, foreach=foreach) for each in (ours, theirs)]
    step = compiled(optimizers[0].step, target, fullgraph=False)
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        step()
        optimizers[1].step()
    assert_same(ours, theirs)
    kernels, fallbacks = kernels_and_fallbacks(step)
    assert kernels <= 3
    assert not fallbacks


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_cross_entropy_never_stores_its_log_probabilities(target):
    [logits], labels = leaves((32, 4000)), torch.randint(4000, (32,))
    report = torchfuse.explain(F.cross_entropy, target=target)(logits, labels)
    assert sum(kernel.bytes_moved for kernel in report.kernels) < 3.1 * logits.nbytes


@pytest.mark.parametrize(
    "make", [lambda: nn.BatchNorm2d(8), lambda: nn.GroupNorm(2, 8), lambda: nn.LayerNorm(6)]
)
def test_a_bfloat16_norm_with_float32_parameters_keeps_float32_statistics(make):
    x, norm = (randn(4, 8, 6, 6) + 20).bfloat16().requires_grad_(), make()
    check(norm, x, aten=None)


@pytest.mark.parametrize("pack", [torch.Tensor.contiguous, torch.Tensor.double])
def test_a_hook_may_change_the_layout_of_a_saved_tensor(pack):
    x, y = randn(6, 8).t().requires_grad_(), randn(8, 12)[:, ::2]
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        loss = compiled(lambda x, y: (x * y).sin().sum())(x, y)
    assert kernels_in(loss.backward)
    torch.testing.assert_close(x.grad, (x * y).cos() * y)


@pytest.mark.parametrize("dynamic", [False, True])
def test_backward_can_use_a_tensor_literal(dynamic):
    function = lambda x: (x * torch.tensor([1.0, 2.0, 3.0])).sin()
    check(function, *leaves((5, 3)), dynamic=dynamic, aten=None)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_can_be_retained_even_after_one_that_was_not(dynamic):
    function = lambda x, w: ((x @ w).tanh() @ w).sin().sum()
    x, w = leaves((4, 8), (8, 8))
    want = torch.autograd.grad(function(x, w), w)
    run = compiled(function, dynamic=dynamic)
    run(x, w).backward()
    loss = run(x, w)
    for _ in range(2):
        assert_same(torch.autograd.grad(loss, w, retain_graph=True), want, scale=4)
    assert kernels_in(loss.backward)


READS_OF_STATE = {
    "sum": lambda x, state: x * (state + 1),
    "mask": lambda x, state: (x + state).relu(),
    "view": lambda x, state: x[:, :4] * (state.t()[1:, :4] + 1).sum(0).exp() + x[:, :4],
    "slice": lambda x, state: x * (state[2] + 1),
    "expanded": lambda x, state: (x + state[:1].expand(7, 7)).sin(),
    "copy": lambda x, state: x @ state.clone(),
    "checkpoint": lambda x, state: checkpoint(
        lambda x, old: (x * old).sin(), x, state.clone(), use_reentrant=False
    ),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("read", READS_OF_STATE.values(), ids=READS_OF_STATE)
def test_a_gradient_uses_state_from_before_its_update(read, dynamic):
    def function(x, state):
        y = read(x, state)
        state[1:].add_(x.detach().sum(0))
        state.mul_(2)
        return y

    check(function, *leaves((7, 7)), randn(7, 14)[:, ::2], dynamic=dynamic, aten=None, scale=4)


def test_a_gradient_uses_a_buffer_from_before_each_of_its_updates():
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", randn(33))

        def forward(self, x):
            y = (x - self.mean).tanh()
            self.mean.lerp_(x.detach().mean(0), 0.5)
            return y

    model, [x] = Centred(), leaves((7, 33))
    twin, run = copy.deepcopy(model), compiled(model)
    got, want = (torch.autograd.grad(each(each(x)).sum(), x) for each in (run, twin))
    assert_same((got, model.mean), (want, twin.mean))
    assert kernels_in(lambda: run(x))


def test_a_gradient_uses_an_activation_from_before_its_update():
    def function(x, hidden):
        y = x * (hidden + 1)
        hidden.add_(x)
        return y

    x, h = leaves((7, 33), (7, 33))
    run = compiled(function)
    got, want = (torch.autograd.grad(f(x, h * 2).sum(), (x, h)) for f in (run, function))
    assert_same(got, want)
    assert kernels_in(lambda: run(x, h * 2))


def test_explain_saves_what_the_backend_saves():
    def function(x, state):
        y = x * (state + 1)
        state.mul_(2)
        return y

    report = torchfuse.explain(function)(*leaves((7, 33)), randn(33))
    assert any("aten.clone.default" in kernel.ops for kernel in report.kernels)
