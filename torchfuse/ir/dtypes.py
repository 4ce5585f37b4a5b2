"""The dtypes that kernels handle, and how numbers round to them."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch

Number = bool | int | float

#: The name of each dtype in printed IR and, in namespace tf, in generated source.
NAMES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.float8_e4m3fnuz: "e4m3uz",
    torch.float8_e5m2fnuz: "e5m2uz",
    torch.float8_e8m0fnu: "e8m0",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
HALVES = (torch.float16, torch.bfloat16)
FLOAT8 = tuple(each for each in NAMES if each.is_floating_point and each.itemsize == 1)
#: These exist only in memory. Registers hold them as float32.
NARROW_FLOATS = (*HALVES, *FLOAT8)


def math_dtype(dtype: torch.dtype) -> torch.dtype:
    """What eager computes in: narrow floats widen to float32."""
    return torch.float32 if dtype in NARROW_FLOATS else dtype


def convert(value: Number, dtype: torch.dtype) -> Number:
    """`value` as a tensor of `dtype` would hold it. Tracing may be active, and sees no op."""
    if dtype == torch.bool:
        return bool(value)
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        return (int(value) - info.min) % (1 << info.bits) + info.min
    if dtype == torch.float64 or value != value:
        return float(value)
    if dtype in FLOAT8:
        return _cast_by_eager(convert(value, torch.float32), dtype)
    with np.errstate(over="ignore"):
        single = np.float32(value)
        if dtype == torch.bfloat16:
            bits = int(single.view(np.uint32))
            single = np.uint32((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
        return float(np.float16(single) if dtype == torch.float16 else single)


def _cast_by_eager(value: Number, dtype: torch.dtype) -> float:
    def cast() -> float:
        return torch.tensor(value, dtype=torch.float32, device="cpu").to(dtype).item()

    with ThreadPoolExecutor(1) as thread:  # A new thread is outside this one's tracing modes.
        return thread.submit(cast).result()


@cache
def saturates(dtype: torch.dtype) -> bool:
    """Whether overflow gives the largest value. For e4m3fn, that depends on torch's release."""
    return math.isfinite(convert(math.inf, dtype))


@cache
def whole_numbers(dtype: torch.dtype) -> tuple[float, float]:
    """A range in which `dtype` holds every whole number. For a float8 it is left empty."""
    if not dtype.is_floating_point:
        return extreme(dtype, False), extreme(dtype, True)
    limit = -1 if dtype in FLOAT8 else 2 / torch.finfo(dtype).eps
    return -limit, limit


def holds(outer: torch.dtype, inner: torch.dtype) -> bool:
    """Whether no value of `inner` overflows `outer`."""
    if torch.bool in (outer, inner):
        return True
    a, b = (
        (torch.finfo if each.is_floating_point else torch.iinfo)(each) for each in (outer, inner)
    )
    return (
        bool(a.min <= b.min and b.max <= a.max)
        and outer.is_floating_point >= inner.is_floating_point
    )


def extreme(dtype: torch.dtype, highest: bool) -> Number:
    if dtype == torch.bool:
        return highest
    if dtype.is_floating_point:
        return float("inf" if highest else "-inf")
    return torch.iinfo(dtype).max if highest else torch.iinfo(dtype).min
