"""Rules for arithmetic, with eager's bits. Where it rounds depends on the op and on the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

import torch

from torchfuse.frontend.rules.lazy import Lazy, Operand, call, lift, where
from torchfuse.frontend.rules.pointwise import BOTH, INF, pointwise
from torchfuse.frontend.rules.site import Site
from torchfuse.frontend.rules.table import rule
from torchfuse.ir.dtypes import HALVES, math_dtype

#: Scaling by this power of two takes every float to zero or infinity.
_LARGEST_EXPONENT = 4096


def _is_scalar(site: Site, position: int) -> bool:
    """Whether eager's kernel may take this operand as one number."""
    operand = site.traced[position]
    if not isinstance(operand, torch.Tensor):
        return True
    if site.on_gpu:
        return operand.device.type == "cpu"
    steps = zip(operand.shape, operand.stride(), strict=True)
    return all(str(size) == "1" or str(stride) == "0" for size, stride in steps)


def _rounded(site: Site, x: Operand) -> Lazy:
    return lift(x, site.dtype).widened()


def _wide(site: Site, x: Operand) -> Lazy:
    return lift(x, math_dtype(site.dtype))


def _operands(site: Site, *operands: Operand, wide: Sequence[int] = ()) -> list[Lazy]:
    """Each is first rounded to the result's dtype, except a scalar at one of the `wide` places."""
    return [
        (_wide if k in wide and _is_scalar(site, k) else _rounded)(site, operand)
        for k, operand in enumerate(operands)
    ]


def _multiply_add(a: Lazy, b: Lazy, c: Lazy) -> Lazy:
    return call("fma", a, b, c) if a.is_float and a.constant != 1 else a * b + c


def _terms(site: Site, a: Operand, b: Operand, alpha: Operand) -> list[Lazy]:
    if site.on_gpu:
        return [*_operands(site, a, b, wide=BOTH), _wide(site, alpha)]
    return _operands(site, a, b, alpha)


def _difference(a: Lazy, b: Lazy, alpha: Lazy) -> Lazy:
    return a - b if alpha.constant == 1 else _multiply_add(-alpha, b, a)


@rule("add")
def add(site: Site, a: Operand, b: Operand, alpha: Operand = 1) -> Lazy:
    a, b, alpha = _terms(site, a, b, alpha)
    return a + b if alpha.constant == 1 else _multiply_add(alpha, b, a)


@rule("sub")
def sub(site: Site, a: Operand, b: Operand, alpha: Operand = 1) -> Lazy:
    return _difference(*_terms(site, a, b, alpha))


@rule("rsub")
def reversed_sub(site: Site, a: Operand, b: Operand, alpha: Operand = 1) -> Lazy:
    a, b, alpha = _terms(site, a, b, alpha)
    return _difference(b, a, alpha)


@rule("mul")
def mul(site: Site, a: Operand, b: Operand) -> Lazy:
    return call("mul", *_operands(site, a, b, wide=BOTH if site.on_gpu else [1]))


pointwise("fma")(_multiply_add)


@rule("addcmul")
def add_product(site: Site, x: Lazy, a: Lazy, b: Lazy, value: Operand = 1) -> Lazy:
    (x, a, b), value = _operands(site, x, a, b, wide=[2] * site.on_gpu), _wide(site, value)
    if site.on_gpu and value.constant != 1:
        return _multiply_add(value, a * b, x)
    return _multiply_add(value * a, b, x)


@rule("addcdiv")
def add_quotient(site: Site, x: Lazy, a: Lazy, b: Lazy, value: Operand = 1) -> Lazy:
    (x, a, b), value = _operands(site, x, a, b), _wide(site, value)
    return _multiply_add(value, a / b, x) if site.on_gpu else x + value * a / b


@pointwise("lerp")
def lerp(start: Lazy, end: Lazy, weight: Lazy) -> Lazy:
    known_weight = weight.constant
    near = abs(weight) < 0.5 if known_weight is None else lift(abs(known_weight) < 0.5, torch.bool)
    return call("fma", where(near, weight, weight - 1), end - start, where(near, start, end))


@rule("div")
def div(site: Site, a: Operand, b: Operand, rounding_mode: str | None = None) -> Lazy:
    precise, (a, b) = lift(b, torch.float64).constant, _operands(site, a, b, wide=[1])
    if not a.is_float:
        quotient = call("quotient", a, call("check_divisor", b))
        return quotient - _overshoot(a, b) if rounding_mode == "floor" else quotient
    by_scalar = _is_scalar(site, 1)
    by_reciprocal = by_scalar and site.on_gpu
    if by_reciprocal and precise and not rounding_mode:
        return a * (1 / precise)

    def divided(x: Lazy) -> Lazy:
        return x * (1 / b) if by_reciprocal else x / b

    def rounded(x: Lazy) -> Lazy:
        return x if by_scalar else _rounded(site, x)

    if rounding_mode == "floor":
        return _floor_quotient(a, b, divided, (lambda x: x) if site.on_gpu else rounded)
    return call("trunc", rounded(divided(a))) if rounding_mode else divided(a)


rule("floor_divide")(lambda site, a, b: div(site, a, b, "floor"))


def _floor_quotient(
    a: Lazy, b: Lazy, divided: Callable[[Lazy], Lazy], rounded: Callable[[Lazy], Lazy]
) -> Lazy:
    """floor(a / b) is off by one where the quotient rounds up to an integer."""
    nearly = rounded(rounded(divided(rounded(a - fmod(a, b)))) - _overshoot(a, b))
    floor = call("floor", nearly)
    whole = where(nearly - floor > 0.5, floor + 1, floor)
    return where(b.eq(0), divided(a), where(nearly.eq(0), call("copysign", 0, divided(a)), whole))


@pointwise("fmod", rounded=BOTH)
def fmod(a: Lazy, b: Lazy) -> Lazy:
    return call("fmod", a, b) if a.is_float else call("residue", a, call("check_divisor", b))


def _truncation_rounds_up(a: Lazy, b: Lazy) -> Lazy:
    rest = fmod(a, b)
    return rest.ne(0) & ((rest < 0) ^ (b < 0))


def _overshoot(a: Lazy, b: Lazy) -> Lazy:
    return _truncation_rounds_up(a, b).to(a.dtype)


@pointwise("remainder", rounded=BOTH)
def remainder(a: Lazy, b: Lazy) -> Lazy:
    return where(_truncation_rounds_up(a, b), fmod(a, b) + b, fmod(a, b))


@pointwise("pow.Tensor_Tensor pow.Scalar", rounded=BOTH)
def power(base: Lazy, exponent: Lazy) -> Lazy:
    if base.dtype == torch.bool:
        return base | ~exponent
    return call("pow" if base.is_float else "ipow", base, exponent)


def power_by_number(x: Lazy, exponent: Lazy) -> Lazy:
    n = exponent.constant
    if n in range(9):
        return reduce(Lazy.__mul__, [x] * int(n or 0), lift(1, x.dtype))
    if x.is_float and n in (-0.5, -1, -2):
        return 1 / power_by_number(x, lift(-(n or 0), x.dtype))
    return call("sqrt", x) if n == 0.5 else power(x, exponent)


@rule("pow.Tensor_Scalar")
def tensor_to_a_number(site: Site, x: Lazy, exponent: Operand) -> Lazy:
    x, exponent = _operands(site, x, exponent)
    rounds_square = site.dtype in (HALVES if site.on_gpu else [torch.bfloat16])
    if rounds_square and exponent.constant in (3, -2):
        square = _rounded(site, x * x)
        return square * x if exponent.constant == 3 else 1 / square
    if site.dtype == torch.float16 and not site.on_gpu and exponent.constant in (0.5, -0.5):
        x = where(x.eq(-INF), INF, x + 0)  # Here eager calls pow, which differs from sqrt.
    return power_by_number(x, exponent)


@rule("ldexp")
def ldexp(site: Site, x: Lazy, exponent: Lazy) -> Lazy:
    if x.is_float and not exponent.is_float:  # Exact, even where the power of two is no float.
        bounded = call("minimum", exponent.to(torch.int32), _LARGEST_EXPONENT)
        bounded = call("maximum", bounded, -_LARGEST_EXPONENT)
        return call("ldexp", _wide(site, x), _wide(site, bounded))
    dtype = exponent.dtype if exponent.is_float and exponent.rank else site.dtype
    scale = call("exp2", exponent.to(dtype).widened()).to(dtype)
    return _rounded(site, x) * _rounded(site, scale)
