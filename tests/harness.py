"""Runs a program through the backend on each kind of target, and holds it to eager."""

import copy

import pytest
import torch
from torch.utils import _pytree as pytree

from benchmarks.measure import kernels_and_fallbacks
from torchfuse import backend, reuse
from torchfuse.codegen.headers import prelude
from torchfuse.targets import parse_target

HAS_GPU = torch.cuda.is_available()
TOLERANCES = {
    torch.float64: (1e-11, 1e-11),
    torch.float32: (2e-5, 1e-5),
    torch.float16: (2e-3, 2e-3),
    torch.bfloat16: (1.6e-2, 1.6e-2),
}

#: "gpu" is the real one where there is one, and otherwise sm_90 in the emulator.
TARGETS = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]
on_each_target = pytest.mark.parametrize("target", TARGETS)

#: For a function that threads call at once. In torch 2.11, overlapping calls with fullgraph can
#: leave a global of Dynamo's set, and later tests then compile nothing past a graph break.
FOR_THREADS = {"fullgraph": False}


def long(*values):
    """A case that runs only with `-m long`."""
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.fixture(params=["direct", long("cached")], autouse=True)
def each_path(request, monkeypatch):
    """Import it to run a module's tests twice: the second time, with graphs from the cache."""
    if request.param == "direct":
        return
    through_autograd = backend.through_autograd

    def stored_and_loaded(*compilers, **settings):
        def compile_twice(module, inputs):
            through_autograd(*compilers, **settings)(module, inputs)
            return through_autograd(*compilers, **settings)(module, inputs)

        return compile_twice

    monkeypatch.setattr(reuse, "_LEAST_NODES", 0)
    monkeypatch.setattr(backend, "through_autograd", stored_and_loaded)


#: For a test that the cache cannot affect, in a module that imports `each_path`.
on_one_path = pytest.mark.parametrize("each_path", ["direct"], indirect=True)


def device_of(target):
    return "cuda" if target == "gpu" and HAS_GPU else "cpu"


def options_of(target):
    if target == "cpu" or device_of(target) == "cuda":
        return {}
    return {"target": "cuda:sm_90" if target == "gpu" else target, "emulate": True}


def compiled(function, target="cpu", dynamic=False, fullgraph=True, **options):
    torch.compiler.reset()
    options = options_of(target) | options
    return torch.compile(
        function, backend="torchfuse", dynamic=dynamic, fullgraph=fullgraph, options=options
    )


def fresh(inputs, target="cpu"):
    """Copies that keep strides, offsets and aliasing."""

    def moved(x):
        storage = torch.tensor([], dtype=x.dtype).set_(x.untyped_storage()).to("cuda")
        view = storage.as_strided(x.shape, x.stride(), x.storage_offset())
        return view.requires_grad_(x.requires_grad)

    if device_of(target) == "cuda":
        return pytree.tree_map_only(torch.Tensor, moved, inputs)
    return copy.deepcopy(inputs)


def assert_same(got, want, scale=1):
    """Values, dtypes and strides. The absolute tolerance follows the size of the results."""
    for actual, expected in zip(pytree.tree_leaves(got), pytree.tree_leaves(want), strict=True):
        if not isinstance(expected, torch.Tensor):
            assert actual == expected
            continue
        rtol, atol = TOLERANCES.get(expected.dtype, (0, 0))
        if expected.is_floating_point() and expected.numel():
            sizes = expected.detach().double().nan_to_num(0, 0, 0).abs()
            atol *= max(1, float(sizes.mean()))
            if expected.itemsize == 2:  # Or zeros would pass for a long softmax.
                atol = max(atol * min(1, float(sizes.max())), TOLERANCES[torch.float32][1])
        torch.testing.assert_close(
            actual, expected, rtol=rtol * scale, atol=atol * scale, equal_nan=True
        )
        if expected.numel():
            steps = zip(expected.shape, actual.stride(), expected.stride(), strict=True)
            assert all(a == b for n, a, b in steps if n > 1), (actual.stride(), expected.stride())


def with_gradients(function):
    def run(*inputs):
        outputs = function(*inputs)
        leaves = [x for x in pytree.tree_leaves(inputs) if getattr(x, "requires_grad", False)]
        roots = [y for y in pytree.tree_leaves(outputs) if getattr(y, "requires_grad", False)]
        if not roots:
            return outputs
        seeds = [torch.arange(y.numel()).sin().view(y.shape).to(y) for y in roots]
        gradients = torch.autograd.grad(roots, leaves, seeds, allow_unused=True)
        return outputs, [None if each is None else each.contiguous() for each in gradients]

    return run


def check(function, *inputs, target="cpu", kernels=None, aten=(), scale=1, run=None, **settings):
    """Compares results, gradients and what is left in the inputs, and counts the kernels.

    `aten` lists the ops that the forward pass may leave to ATen; None allows any.
    """
    run = run or compiled(function, target, **settings)
    ours, theirs, counted = (fresh(inputs, target) for _ in range(3))
    torch.manual_seed(0)
    got = with_gradients(run)(*ours)
    torch.manual_seed(0)
    assert_same((got, ours), (with_gradients(function)(*theirs), theirs), scale)
    launched, fallbacks = kernels_and_fallbacks(lambda: run(*counted))
    assert kernels is None or launched == kernels, f"{launched} kernels ran"
    assert aten is None or set(fallbacks) <= {*aten, "item", "_local_scalar_dense"}, fallbacks
    return run


def kernels_in(call):
    """How many generated kernels `call` runs. It raises if there is none."""
    return kernels_and_fallbacks(call)[0]


def one_unit(kernels, target):
    """Their sources as one translation unit, so that the prelude is parsed once."""
    shared = prelude(parse_target(target))
    return shared + "\n".join(dict.fromkeys(each.source.removeprefix(shared) for each in kernels))


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape).to(dtype).requires_grad_(grad)
