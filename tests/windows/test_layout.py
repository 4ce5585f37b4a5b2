"""Activations are channels-last between convolutions, and nobody outside can tell."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, check, compiled, fresh, randn
from images import LIBRARY, channels_first, filters, in_both_layouts
from torch.utils._python_dispatch import TorchDispatchMode


def network(x, first, second, groups=1):
    hidden = F.max_pool2d(F.conv2d(x, first, padding=1, groups=groups).relu(), 2)
    return hidden, F.conv2d(hidden, second, padding=1, groups=groups).tanh()


def inputs_of(images, groups=1, grad=True):
    weights = (filters(16, 16 // groups, 3, 3, grad=grad) for _ in range(2))
    return images(2, 16, 12, 20, grad=grad), *weights


class Convolutions(TorchDispatchMode):
    """Notes, for each call of the library, whether its input is channels-last."""

    def __init__(self):
        super().__init__()
        self.seen = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.convolution.default:
            self.seen.append(args[0].is_contiguous(memory_format=torch.channels_last))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_the_library_is_given_channels_last(target):
    inputs = inputs_of(channels_first, groups=2, grad=False)
    run = check(lambda *x: network(*x, groups=2), *inputs, target=target, aten=LIBRARY)
    with Convolutions() as calls:
        run(*inputs)
    assert calls.seen == [True, True]


def test_a_gpu_keeps_the_layout_where_tensor_cores_are_ruled_out(request):
    flags = torch.backends.cudnn.conv
    request.addfinalizer(partial(setattr, flags, "fp32_precision", flags.fp32_precision))
    flags.fp32_precision = "ieee"
    inputs = inputs_of(channels_first, groups=2, grad=False)
    run = check(lambda *x: network(*x, groups=2), *inputs, target="cuda:sm_90", aten=LIBRARY)
    with Convolutions() as calls:
        run(*inputs)
    assert calls.seen == [False, False]


def test_a_single_convolution_keeps_its_layout():
    x, weight, _ = inputs_of(channels_first, groups=2, grad=False)
    run = check(lambda x, w: F.conv2d(x, w, groups=2).relu(), x, weight, aten=LIBRARY)
    with Convolutions() as calls:
        run(x, weight)
    assert calls.seen == [False]


@in_both_layouts
@pytest.mark.parametrize("groups", [1, 2])
def test_outputs_and_gradients_keep_eagers_strides(images, groups):
    def step(function, inputs):
        outputs = function(*inputs, groups)
        return outputs, torch.autograd.grad(outputs, inputs, [y.detach() for y in outputs])

    inputs = inputs_of(images, groups)
    run = check(lambda *x: network(*x[:3], groups), *inputs, aten=LIBRARY, scale=4)
    assert_same(step(lambda *x: run(*x[:3]), fresh(inputs)), step(network, fresh(inputs)), 4)


def test_views_and_writes_see_the_traced_layout():
    def function(x, first, second, log):
        hidden, y = network(x, first, second)
        log.copy_(hidden.view(2, -1))
        return y.view(2, 16, -1).softmax(-1), y.as_strided((5, 7), (3, 11), 4) + 1

    check(function, *inputs_of(channels_first, grad=False), randn(2, 16 * 6 * 10), scale=4)


def test_dropout_draws_eagers_numbers():
    def function(x, first, second):
        return F.conv2d(F.dropout(F.conv2d(x, first).relu()), second)

    check(function, *inputs_of(channels_first), aten=None, scale=4)


def test_one_program_takes_every_image_size():
    _, *weights = inputs_of(channels_first, grad=False)
    for each in weights:
        torch._dynamo.mark_static(each)
    run = compiled(network, dynamic=True)
    x = randn(2, 16, 12, 20)
    assert_same(run(x, *weights), network(x, *weights), 4)
    with torch.compiler.set_stance("fail_on_recompile"):
        # Torch 2.11 itself guards on whether a pool's stride divides each side.
        x = randn(3, 16, 31, 9) if torch.__version__ >= "2.12" else randn(3, 16, 30, 10)
        assert_same(run(x, *weights), network(x, *weights), 4)


@pytest.mark.parametrize(
    "reader",
    [
        lambda y: F.fractional_max_pool2d(y, 2, 3, _random_samples=torch.full((2, 16, 2), 0.4)),
        lambda y: F.max_pool3d((y > 0).long(), 2),
    ],
    ids=["fractional pool", "volume without a batch"],
)
def test_ops_that_mind_the_layout_get_the_traced_one(reader):
    check(lambda *x: reader(network(*x)[1]), *inputs_of(channels_first), aten=None, scale=4)
