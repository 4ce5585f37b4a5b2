"""The programs whose GPU kernels are counted: the kernel workloads, harder ones, and each form."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import chain_programs, scan_programs, window_programs, workloads
from benchmarks.program import Program
from benchmarks.workloads import Builder, Tensors, Workload

MULTIPROCESSORS = 132
_GROUP = 128  # int4 weights that share a scale


class Sized(Tensors):
    """Its lengths are all odd, or all whole packs of 16 bytes."""

    def __init__(self, size: int, dtype: torch.dtype, odd: bool, widen: bool = False) -> None:
        super().__init__("small", dtype, "cpu", widen)
        self.elements, self._odd = size // dtype.itemsize, odd

    def length(self, usual: int) -> int:
        return usual | 1 if self._odd else usual + -usual % 8

    def batch(self, *item_shape: int) -> Tensor:
        """Long rows get a multiprocessor each, or they would be split as a few rows are."""
        if len(item_shape) == 1:
            self.elements = max(self.elements, MULTIPROCESSORS * item_shape[0])
        return super().batch(*item_shape)


def workload_of(
    function: Callable[..., Tensor], *inputs: Tensor, make: Tensors | None = None
) -> Workload:
    """The least is each input and result once. With `make`, a backward pass reads them again."""
    if make:
        inputs = tuple(x.requires_grad_(x.is_floating_point()) for x in inputs)
    output = function(*inputs).detach()
    least = output.nbytes + sum(x.nbytes for x in inputs)
    if not make:
        return Workload(function, inputs, least)
    gradient = torch.empty_like(output).copy_(make.normal(*output.shape))
    return Workload(function, inputs, 2 * least + sum(x.nbytes for x in inputs), gradient)


def _larger(build: Builder, make: Tensors, times: int = 4) -> Workload:
    """Where few rows would be split, or be swamped by the partial columns of their blocks."""
    make.elements *= times
    return build(make)


def softmax(make: Tensors, width: int) -> Workload:
    return workload_of(lambda x: x.softmax(-1), make.batch(make.length(width)))


def transposed_row_sum(make: Tensors) -> Workload:
    side = make.length(math.isqrt(make.elements))
    x, y = make.normal(side, side), make.normal(side, side)
    return workload_of(lambda x, y: (x * y.t()).sum(-1), x, y)


def transposed_add_norm(make: Tensors) -> Workload:
    x = make.batch(make.length(768))
    y = make.normal(*x.t().shape)
    return workload_of(lambda x, y: F.layer_norm(x + y.t(), x.shape[1:]), x, y)


def group_norm_last(make: Tensors, channels: int, groups: int) -> Workload:
    side = make.length(32)
    x = make.batch(side, side, channels).permute(0, 3, 1, 2)
    weight, bias = make.normal(channels), make.normal(channels)
    return workload_of(lambda x, w, b: F.silu(F.group_norm(x, groups, w, b)), x, weight, bias)


def _pictures(make: Tensors) -> Tensor:
    return make.batch(make.length(224), make.length(224), 3)


def rgb_normalize(make: Tensors) -> Workload:
    mean, scale = make.normal(3), make.normal(3)
    return workload_of(lambda x, mean, scale: (x - mean) * scale, _pictures(make), mean, scale)


def rgb_to_planes(make: Tensors) -> Workload:
    return workload_of(lambda x: (x.permute(0, 3, 1, 2) * 2).contiguous(), _pictures(make))


def rgb_to_grey(make: Tensors) -> Workload:
    return workload_of(lambda x, shares: (x * shares).sum(-1), _pictures(make), make.normal(3))


def rgb_mean(make: Tensors) -> Workload:
    return workload_of(lambda x: x.square().mean((0, 1, 2)), _pictures(make))


def _operands(make: Tensors, rows: int) -> tuple[Tensor, Tensor]:
    """A few rows, and weights of TinyLlama's sizes."""
    depth, columns = make.length(2048), make.length(5632)
    return make.normal(rows, depth), make.rounded(torch.randn(columns, depth) / depth**0.5)


def linear(make: Tensors, rows: int) -> Workload:
    return workload_of(lambda x, w: F.gelu(F.linear(x, w)), *_operands(make, rows))


def matmul(make: Tensors, rows: int) -> Workload:
    x, weight = _operands(make, rows)
    return workload_of(lambda x, w: F.gelu(x @ w), x, weight.t().contiguous())


def gate_and_up(make: Tensors, rows: int) -> Workload:
    x, gate = _operands(make, rows)
    return workload_of(lambda x, a, b: F.silu(x @ a.T) * (x @ b.T), x, gate, gate.flip(0))


def quantised(make: Tensors, rows: int, dtype: torch.dtype) -> Workload:
    x, weight = _operands(make, rows)
    codes, scales = (weight.float() * 900).to(dtype), make.normal(len(weight))
    return workload_of(lambda x, w, scales: F.linear(x, w.to(x.dtype)) * scales, x, codes, scales)


def int4(make: Tensors, rows: int) -> Workload:
    def dequantised(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        nibbles = torch.stack([packed & 15, packed >> 4], dim=-1)
        groups = nibbles.view(*scales.shape, _GROUP).to(x.dtype) - 8
        return F.linear(x, (groups * scales[..., None]).flatten(1))

    groups, columns = make.length(16), make.length(5632)
    packed = torch.randint(256, (columns, groups * _GROUP // 2), dtype=torch.uint8)
    x, scales = make.normal(rows, groups * _GROUP), make.normal(columns, groups)
    return workload_of(dequantised, x, packed, scales)


def tiny_matrices(make: Tensors) -> Workload:
    side = min(make.length(3), 4)
    return workload_of(lambda a, b: a @ b, make.batch(side, side), make.batch(side, side))


def _program(make: Tensors, program: Program, trains: bool = False, last: bool = False) -> Workload:
    inputs = [
        x.contiguous(memory_format=torch.channels_last) if last else x for x in program.inputs
    ]
    inputs += [weight.detach() for weight in program.weights]
    rounded = (make.rounded(x) if x.is_floating_point() else x for x in inputs)
    return workload_of(program.function, *rounded, make=make if trains else None)


def pairs(
    make: Tensors, build: Callable[..., Program], width: int, trains: bool = False
) -> Workload:
    return _program(make, build(make.length(4096), make.length(2048), width), trains)


def nearest(make: Tensors, width: int) -> Workload:
    """The distance and not the index, which rounding may change."""
    x, centres = make.normal(make.length(100_000), width), make.normal(make.length(64), width)
    return workload_of(lambda x, y: (x[:, None] - y).square().sum(-1).amin(-1), x, centres)


def distances(make: Tensors) -> Workload:
    x, y = (make.normal(make.length(math.isqrt(make.elements)), 3) for _ in range(2))
    return workload_of(lambda x, y: (x[:, None] - y).abs().sum(-1), x, y)


def images(
    make: Tensors, build: Callable[..., Program], side: int, *more: int, **how: bool
) -> Workload:
    """Channels-last tensors have an odd number of channels, and the others an odd side."""
    channels, side = (make.length(96), side) if how.get("last") else (96, make.length(side))
    batch = max(1, make.elements // (channels * side**2))
    return _program(make, build(batch, channels, side, *more), **how)


def upsample(make: Tensors, **how: bool) -> Workload:
    make.elements //= 4
    return images(make, window_programs.upsample_cat, 32, **how)


def causal_convolution(make: Tensors) -> Workload:
    sizes = max(1, make.elements // (512 * 1536)), 512, make.length(1536)
    return _program(make, window_programs.causal_convolution(*sizes))


def row_cumsum(make: Tensors, width: int) -> Workload:
    return workload_of(lambda x: x.cumsum(-1), make.batch(make.length(width)))


def column_cumsum(make: Tensors, steps: int) -> Workload:
    width = make.length(1024)
    sizes = max(1, make.elements // (steps * width)), steps, width
    return _program(make, scan_programs.gated_running_mean(*sizes))


def index_add(make: Tensors, width: int) -> Workload:
    rows = make.batch(make.length(width))
    places = make.labels(len(rows), len(rows) // 8)
    table = make.normal(len(rows) // 8, rows.size(1))
    return workload_of(
        lambda table, at, rows: table.index_add(0, at, rows * 2), table, places, rows
    )


def _windows() -> dict[str, Builder]:
    programs = window_programs
    each: dict[str, Callable[..., Workload]] = {
        "norm_relu_pool": lambda make, **how: images(make, programs.norm_relu_pool, 112, **how),
        "upsample_cat": upsample,
        "stencil": lambda make, **how: images(make, programs.stencil, 128, **how),
        "depthwise_3": lambda make, **how: images(make, programs.depthwise, 56, 3, 1, **how),
        "depthwise_3_by_2": lambda make, **how: images(make, programs.depthwise, 56, 3, 2, **how),
        "depthwise_7": lambda make, **how: images(make, programs.depthwise, 14, 7, 1, **how),
    }
    last = {f"{name}_last": partial(build, last=True) for name, build in each.items()}
    return each | last | {"causal_convolution": causal_convolution}


_GROUPS: dict[str, dict[str, Builder]] = {
    "kernel": {
        name: partial(_larger, build) if "norm_train" in name else build
        for name, build in workloads.WORKLOADS.items()
    },
    "hard": {
        "softmax_1024": partial(softmax, width=1024),
        "softmax_32768": partial(softmax, width=32768),
        "softmax_50257": partial(softmax, width=50257),
        "add_layer_norm_32768": partial(workloads.add_layer_norm, width=32768),
        "rms_norm_train_16384": partial(
            _larger, partial(workloads.rms_norm_train, width=16384), times=8
        ),
        "add_layer_norm_train_16384": partial(
            _larger, partial(workloads.add_layer_norm_train, width=16384), times=8
        ),
        "transposed_row_sum": transposed_row_sum,
        "transposed_add_norm": transposed_add_norm,
        "group_norm_last_64": partial(group_norm_last, channels=64, groups=8),
        "group_norm_last_320": partial(group_norm_last, channels=320, groups=32),
        **{each.__name__: each for each in (rgb_normalize, rgb_to_planes, rgb_to_grey, rgb_mean)},
    },
    "product": {
        "linear_1": partial(linear, rows=1),
        "linear_4": partial(linear, rows=4),
        "matmul_1": partial(matmul, rows=1),
        "matmul_4": partial(matmul, rows=4),
        "gate_and_up_1": partial(gate_and_up, rows=1),
        "int8_1": partial(quantised, rows=1, dtype=torch.int8),
        "int8_8": partial(quantised, rows=8, dtype=torch.int8),
        "float8_1": partial(quantised, rows=1, dtype=torch.float8_e4m3fn),
        "int4_1": partial(int4, rows=1),
        "int4_4": partial(int4, rows=4),
        "tiny_matrices": tiny_matrices,
    },
    "chain": {
        "nearest_3": partial(nearest, width=3),
        "nearest_16": partial(nearest, width=16),
        "kernel_sum": partial(pairs, build=chain_programs.kernel_sum_by_broadcast, width=3),
        "kernel_sum_train": partial(
            pairs, build=chain_programs.kernel_sum_by_broadcast, width=3, trains=True
        ),
        "sinkhorn": partial(pairs, build=chain_programs.sinkhorn, width=16),
        "distances": distances,
    },
    "window": _windows(),
    "scan": {
        "rows_64": partial(row_cumsum, width=64),
        "rows_1024": partial(row_cumsum, width=1024),
        "rows_50257": partial(_larger, partial(row_cumsum, width=50257), times=3),
        "columns_16": partial(column_cumsum, steps=16),
        "columns_128": partial(_larger, partial(column_cumsum, steps=128), times=2),
        "columns_512": partial(column_cumsum, steps=512),
    },
    "scatter": {"rows_64": partial(index_add, width=64), "rows_768": partial(index_add, width=768)},
}
CASES = {f"{group}/{name}": each for group in _GROUPS for name, each in _GROUPS[group].items()}
