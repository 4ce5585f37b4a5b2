"""Every scalar operation and reduction, declared once.

An operation called `name` is spelled `tf::name` on every target; each target's headers define it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from torchfuse.ir.dtypes import Number, extreme


@dataclass(frozen=True)
class Op:
    #: The same operation on tensors.
    eager: Callable[..., Any]
    #: Roughly, in vector instructions.
    cost: int = 1
    #: The C operator, on floats.
    infix: str | None = None
    gives_bool: bool = False
    #: Its result is one of its operands but for the sign, so it never needs rounding.
    exact: bool = False


def _same_name(names: str, cost: int) -> dict[str, Op]:
    return {name: Op(getattr(torch, name), cost) for name in names.split()}


OPS = {
    "add": Op(torch.add, infix="+"),
    "sub": Op(torch.sub, infix="-"),
    "mul": Op(torch.mul, infix="*"),
    "div": Op(torch.div, 6, infix="/"),
    "fma": Op(lambda a, b, c: torch.addcmul(c, a, b)),
    **{name: Op(getattr(torch, name), exact=True) for name in ("neg", "abs", "where", "copysign")},
    **{name: Op(getattr(torch, name), 2, exact=True) for name in ("maximum", "minimum")},
    **{
        name: Op(getattr(torch, name), gives_bool=True)
        for name in ("lt", "le", "eq", "ne", "signbit")
    },
    **{
        f"bit_{name}": Op(getattr(torch, f"bitwise_{name}")) for name in ("and", "or", "xor", "not")
    },
    "larger": Op(torch.fmax, exact=True),
    "shift_left": Op(torch.bitwise_left_shift, 2),
    "shift_right": Op(torch.bitwise_right_shift, 2),
    "quotient": Op(partial(torch.div, rounding_mode="trunc"), 40),
    "residue": Op(torch.fmod, 40),
    "ipow": Op(torch.pow, 80),
    "check_divisor": Op(torch.clone),
    "exp_nonpositive": Op(torch.exp, 12),
    "normal_cdf": Op(torch.special.ndtr, 16),
    **_same_name("floor ceil trunc round", 1),
    **_same_name("sqrt", 6),
    **_same_name("exp exp2", 14),
    **_same_name("expm1 log log2 log10 log1p tanh erf sigmoid sin cos", 20),
    **_same_name("tan asin acos atan sinh cosh asinh acosh atanh erfc lgamma", 80),
    **_same_name("fmod pow hypot atan2 nextafter gcd", 80),
}


@dataclass(frozen=True)
class Reducer:
    #: The operation that joins two partial results.
    combine: str
    identity: Callable[[torch.dtype], Number]
    eager: Callable[..., Any]


REDUCERS = {
    "sum": Reducer("add", lambda _: 0, lambda x: x.sum(-1, dtype=x.dtype)),
    "prod": Reducer("mul", lambda _: 1, lambda x: x.prod(-1, dtype=x.dtype)),
    "max": Reducer("maximum", partial(extreme, highest=False), lambda x: x.amax(-1)),
    # A cheaper maximum that may pass over a NaN, for where the NaN reaches the result anyway.
    "peak": Reducer("larger", partial(extreme, highest=False), lambda x: x.amax(-1)),
    "min": Reducer("minimum", partial(extreme, highest=True), lambda x: x.amin(-1)),
    "and": Reducer("bit_and", lambda _: True, lambda x: x.all(-1)),
    "or": Reducer("bit_or", lambda _: False, lambda x: x.any(-1)),
}
