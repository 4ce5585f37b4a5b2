"""Splits dropout on the CPU into drawing a mask, which needs only a shape, and a multiplication."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from torch import Tensor

from torchfuse.frontend.sizes import is_strided, memory_order
from torchfuse.ir.dtypes import HALVES, convert, math_dtype
from torchfuse.torch_private import traced_value

aten = torch.ops.aten

FLOATS = (*HALVES, torch.float32, torch.float64)


def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """`F.dropout` is traced as `native_dropout`, and this has the bits of the former."""
    if not (_is_split(x) and train is not False and 0 < p < 1):
        return NotImplemented
    order = memory_order(torch.empty_like(x)) if _draws_in_memory_order() else [*range(x.dim())]
    blank = torch.empty((), dtype=torch.bool, device=x.device)
    drawn = aten.bernoulli.p(blank.expand([x.shape[dim] for dim in order]), 1 - p)
    mask = drawn if order == sorted(order) else drawn.permute([*map(order.index, sorted(order))])
    return x * mask * scale_of(1 - p, x.dtype), mask


def dropout_backward(grad: Tensor, mask: Tensor, scale: float) -> Tensor:
    if not (_is_split(grad) and mask.dtype == torch.bool and 1 < scale < math.inf):
        return NotImplemented
    return grad * mask * (scale if grad.dtype == torch.float64 else scale_of(1 / scale, grad.dtype))


def _is_split(x: Tensor) -> bool:
    """An empty tensor draws nothing, and neither may one whose size depends on data."""
    is_plain = x.device.type == "cpu" and x.dtype in FLOATS and is_strided(x)
    return is_plain and all(map(traced_value, x.shape))


def scale_of(kept: float, dtype: torch.dtype) -> float:
    """Eager divides a mask of the input's dtype, so its scale is rounded to that."""
    return convert(1 / convert(kept, math_dtype(dtype)), dtype)


@cache
def _draws_in_memory_order() -> bool:
    """MKL's sampler fills a transposed tensor by its indices, and ATen's own as it lies."""

    def compare() -> bool:
        plain, transposed = (torch.empty(16, 16, device="cpu") for _ in range(2))
        for each in (plain, transposed.t()):
            each.bernoulli_(0.5, generator=torch.Generator().manual_seed(0))
        return torch.equal(plain, transposed)

    with ThreadPoolExecutor(1) as thread:  # A new thread is outside this one's tracing modes.
        return thread.submit(compare).result()
