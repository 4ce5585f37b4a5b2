"""The dtypes that kernels handle, and how numbers round to them."""

from __future__ import annotations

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
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
HALVES = (torch.float16, torch.bfloat16)


def math_dtype(dtype: torch.dtype) -> torch.dtype:
    """What eager computes in: 16-bit floats widen to float32."""
    return torch.float32 if dtype in HALVES else dtype


def convert(value: Number, dtype: torch.dtype) -> Number:
    """`value` as a tensor of `dtype` would hold it. No torch op runs: tracing may be active."""
    if dtype == torch.bool:
        return bool(value)
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        return (int(value) - info.min) % (1 << info.bits) + info.min
    if dtype == torch.float64 or value != value:
        return float(value)
    with np.errstate(over="ignore"):
        single = np.float32(value)
        if dtype == torch.bfloat16:
            bits = int(single.view(np.uint32))
            single = np.uint32((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
        return float(np.float16(single) if dtype == torch.float16 else single)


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
