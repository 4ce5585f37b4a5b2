"""Graphs on GPU devices, traced from fake tensors, whose programs then run in the emulator."""

from dataclasses import replace

import pytest
import torch
from harness import assert_same, fresh, randn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torchfuse import pipeline
from torchfuse.errors import TorchfuseError
from torchfuse.options import Options
from torchfuse.runtime.rtc import compile_gpu
from torchfuse.targets import parse_target

GPU, OTHER, CPU = "cuda:0", "cuda:1", "cpu"
copy_ = torch.ops.aten.copy_.default


def host_step(parameter, step):
    count = step + 1
    updated = parameter / (1 - 0.9**count)
    copy_(step, count)
    return (copy_(parameter, updated) * 2,)


#: A function, each input's device and value, and the devices that get kernels.
CASES = {
    "host scalars": (
        lambda x, f, i, b: (torch.where(b, x * f, x + i),),
        [(GPU, randn(8, 64)), (CPU, randn().double()), (CPU, torch.tensor(4)), (CPU, randn() > 9)],
        {GPU},
    ),
    "a step counted on the host": (
        host_step,
        [(GPU, randn(8, 64)), (CPU, torch.tensor(3.0))],
        {GPU},
    ),
    "work on both sides": (
        lambda x, y: (x.sin() + 1, y.cos() * 2, x * y.sum()),
        [(GPU, randn(8, 64)), (CPU, randn(8, 64))],
        {GPU, CPU},
    ),
    "two GPUs": (
        lambda x, y: (x.sin() + 1, y.sin() + 1),
        [(GPU, randn(8, 64)), (OTHER, randn(8, 64))],
        {GPU, OTHER},
    ),
}


@pytest.fixture
def trace(monkeypatch):
    target_of = lambda device: parse_target("cpu" if device.type == "cpu" else "cuda:sm_90")
    monkeypatch.setattr(pipeline, "target_of", target_of)

    def trace(function, inputs):
        with FakeTensorMode(shape_env=ShapeEnv()):
            fakes = [torch.empty(x.shape, dtype=x.dtype, device=device) for device, x in inputs]
            return make_fx(function)(*fakes)

    return trace


@pytest.mark.parametrize(("function", "inputs", "devices"), CASES.values(), ids=CASES)
def test_each_device_gets_its_kernels(function, inputs, devices, trace, nvrtc):
    program = pipeline.program_of(trace(function, inputs), Options.resolve({}))
    assert set(map(str, program.toolchains)) == devices
    for kernel, code in program.codes.items():
        assert kernel.device.type == "cpu" or compile_gpu(code.source, parse_target("cuda:sm_90"))
    on_host = replace(
        program,
        toolchains={d: replace(each, emulate=True) for d, each in program.toolchains.items()},
        constants={
            name: torch.device("cpu") if isinstance(each, torch.device) else each
            for name, each in program.constants.items()
        },
    )
    ours, theirs = (fresh([x for _, x in inputs]) for _ in range(2))
    assert_same((on_host.load()(list(ours)), ours), (function(*theirs), theirs))


@pytest.mark.parametrize(
    "options", [{"target": "cpu"}, {"target": "hip:gfx942"}, {"emulate": True}]
)
def test_a_target_that_does_not_fit_the_gpu_says_so(options, trace):
    module = trace(lambda x: (x + 1,), [(GPU, randn(3))])
    with pytest.raises(TorchfuseError, match="does not fit tensors on cuda:0, which is cuda:sm_90"):
        pipeline.program_of(module, Options.resolve(options))
