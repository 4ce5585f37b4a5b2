"""Rules for arithmetic, comparison and elementary functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch

from torchfuse.frontend.lazy import Lazy, Operand, call, lift, where
from torchfuse.frontend.rules import AnyRule, Site, Unsupported, known, rule
from torchfuse.ir.dtypes import HALVES, math_dtype
from torchfuse.ir.index import Expr

INF, NAN = math.inf, math.nan


def pointwise(
    names: str, *, compares: bool = False, rounded: Sequence[int] = ()
) -> Callable[[AnyRule], AnyRule]:
    """Register a formula. Its operands arrive in the dtype that eager computes in.

    That follows from the result's dtype or, if the op `compares`, from the operands'. Eager
    rounds the numbers at the positions `rounded` to a 16-bit dtype before it widens them.
    """

    def register(formula: AnyRule) -> AnyRule:
        @rule(names)
        def lower(site: Site, *args: Any, **kwargs: Any) -> Any:
            dtype = _common_dtype(site.traced[:2]) if compares else site.dtype

            def promoted(arg: Any, position: int = -1) -> Any:
                if not isinstance(arg, (Lazy, Expr, bool, int, float)):
                    return arg
                if position in rounded or (isinstance(arg, Lazy) and arg.rank):
                    arg = lift(arg, dtype)
                return lift(arg, math_dtype(dtype))

            named = {name: promoted(arg) for name, arg in kwargs.items()}
            return formula(*map(promoted, args, range(len(args))), **named)

        return formula

    return register


def _common_dtype(traced: Sequence[Any]) -> torch.dtype:
    stand_ins = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
    operands = [stand_ins.get(type(each), each) for each in traced]
    return torch.result_type(operands[0], operands[-1])


BOTH = (0, 1)

for _name in """
    neg sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh
    acosh atanh erf erfc lgamma sigmoid mul gcd
""".split():
    pointwise(_name)(partial(call, _name))
for _name in ["maximum", "minimum", "copysign", "hypot", "atan2"]:
    pointwise(_name, rounded=BOTH)(partial(call, _name))
for _name in ("and", "or", "xor", "not"):
    pointwise(f"bitwise_{_name}")(partial(call, f"bit_{_name}"))
pointwise("bitwise_left_shift __lshift__")(partial(call, "shift_left"))
pointwise("bitwise_right_shift __rshift__")(partial(call, "shift_right"))

for _name, _compare in {
    "eq": Lazy.eq, "ne": Lazy.ne,
    "lt": Lazy.__lt__, "le": Lazy.__le__, "gt": Lazy.__gt__, "ge": Lazy.__ge__,
}.items():  # fmt: skip
    pointwise(_name, compares=True, rounded=BOTH)(_compare)


def _logical(op: str, site: Site, *operands: Lazy) -> Lazy:
    return call(op, *(operand.to(torch.bool) for operand in operands))


def _rounding(op: str, x: Lazy) -> Lazy:
    return call(op, x) if x.is_float else x


def _test(formula: Callable[[Lazy], Lazy], x: Lazy) -> Lazy:
    return formula(x) if x.is_float else lift(False, torch.bool)


for _name in ("and", "or", "xor", "not"):
    rule(f"logical_{_name}")(partial(_logical, f"bit_{_name}"))
for _name in ("floor", "ceil", "trunc", "round"):
    pointwise(_name)(partial(_rounding, _name))
pointwise("isnan", compares=True)(partial(_test, Lazy.is_nan))
pointwise("isinf", compares=True)(partial(_test, lambda x: abs(x).eq(INF)))
pointwise("isposinf", compares=True)(partial(_test, lambda x: x.eq(INF)))
pointwise("isneginf", compares=True)(partial(_test, lambda x: x.eq(-INF)))
pointwise("signbit", compares=True)(lambda x: call("signbit", x) if x.is_float else x < 0)

pointwise("abs")(lambda x: abs(x) if x.dtype.is_signed else x)
pointwise("reciprocal")(lambda x: 1 / x)
pointwise("rsqrt")(lambda x: 1 / call("sqrt", x))
pointwise("frac")(lambda x: x - call("trunc", x))
pointwise("deg2rad")(lambda x: x * (math.pi / 180))
pointwise("rad2deg")(lambda x: x * (180 / math.pi))
pointwise("conj_physical _conj_physical")(lambda x: x)
pointwise("angle")(lambda x: where(x.is_nan(), x, (x < 0).to(x.dtype) * math.pi))
pointwise("sinc")(lambda x: where(x.eq(0), 1, call("sin", x * math.pi) / (x * math.pi)))
pointwise("ldexp")(lambda x, power: x * call("exp2", power))
pointwise("fmax", rounded=BOTH)(lambda a, b: where(a.is_nan() | (a < b), b, a))
pointwise("fmin", rounded=BOTH)(lambda a, b: where(a.is_nan() | (b < a), b, a))
pointwise("heaviside")(lambda x, at_zero: where(x.eq(0), at_zero, (x > 0).to(x.dtype)))
pointwise("fma")(lambda a, b, c: call("fma", a, b, c) if a.is_float else a * b + c)
pointwise("addcmul")(lambda x, a, b, value=1: x + value * a * b)
pointwise("addcdiv")(lambda x, a, b, value=1: x + value * a / b)


@pointwise("add", rounded=BOTH)
def add(a: Lazy, b: Lazy, alpha: Operand = 1) -> Lazy:
    alpha = lift(alpha, a.dtype)
    return call("fma", alpha, b, a) if a.is_float and alpha.constant != 1 else a + b * alpha


@pointwise("sub", rounded=BOTH)
def sub(a: Lazy, b: Lazy, alpha: Operand = 1) -> Lazy:
    alpha = lift(alpha, a.dtype)
    return a - b if alpha.constant == 1 else add(a, b, -alpha)


pointwise("rsub", rounded=BOTH)(lambda a, b, alpha=1: sub(b, a, alpha))


@pointwise("sign sgn")
def sign(x: Lazy) -> Lazy:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@pointwise("div")
def div(a: Lazy, b: Lazy, rounding_mode: str | None = None) -> Lazy:
    if rounding_mode == "floor":
        return floor_divide(a, b)
    if not a.is_float:
        return call("quotient", a, call("check_divisor", b))
    return call("trunc", a / b) if rounding_mode else a / b


@pointwise("fmod", rounded=BOTH)
def fmod(a: Lazy, b: Lazy) -> Lazy:
    return call("fmod", a, b) if a.is_float else call("residue", a, call("check_divisor", b))


def _truncation_rounds_up(a: Lazy, b: Lazy) -> Lazy:
    rest = fmod(a, b)
    return rest.ne(0) & ((rest < 0) ^ (b < 0))


@pointwise("remainder", rounded=BOTH)
def remainder(a: Lazy, b: Lazy) -> Lazy:
    return where(_truncation_rounds_up(a, b), fmod(a, b) + b, fmod(a, b))


@pointwise("floor_divide")
def floor_divide(a: Lazy, b: Lazy) -> Lazy:
    excess = _truncation_rounds_up(a, b).to(a.dtype)
    if not a.is_float:
        return div(a, b, "trunc") - excess
    # floor(a / b) is off by one where the quotient rounds up to an integer.
    nearly = (a - fmod(a, b)) / b - excess
    floor = call("floor", nearly)
    whole = where(nearly - floor > 0.5, floor + 1, floor)
    return where(b.eq(0), a / b, where(nearly.eq(0), call("copysign", 0, a / b), whole))


@pointwise("lcm")
def lcm(a: Lazy, b: Lazy) -> Lazy:
    return abs(call("quotient", a, call("gcd", a, b)) * b)


@pointwise("pow.Tensor_Tensor pow.Scalar", rounded=BOTH)
def power(base: Lazy, exponent: Lazy) -> Lazy:
    if base.dtype == torch.bool:
        return base | ~exponent
    return call("pow" if base.is_float else "ipow", base, exponent)


@pointwise("pow.Tensor_Scalar", rounded=BOTH)
def power_by_number(x: Lazy, exponent: Lazy) -> Lazy:
    n = exponent.constant
    if n in range(9):
        return reduce(Lazy.__mul__, [x] * int(n or 0), lift(1, x.dtype))
    if x.is_float and n in (-0.5, -1, -2):
        return 1 / power_by_number(x, lift(-(n or 0), x.dtype))
    return call("sqrt", x) if n == 0.5 else power(x, exponent)


@pointwise("round.decimals")
def round_to_decimals(x: Lazy, decimals: Lazy) -> Lazy:
    digits = known(decimals, "number of decimals")
    scale = 10.0 ** abs(digits)
    if not x.is_float:
        return x
    return call("round", x / scale) * scale if digits < 0 else call("round", x * scale) / scale


@pointwise("clamp")
def clamp(x: Lazy, low: Operand | None = None, high: Operand | None = None) -> Lazy:
    x = x if low is None else call("maximum", x, low)
    return x if high is None else call("minimum", x, high)


pointwise("clamp_min")(clamp)
pointwise("clamp_max")(lambda x, high: clamp(x, None, high))


@pointwise("lerp")
def lerp(start: Lazy, end: Lazy, weight: Lazy) -> Lazy:
    known_weight = weight.constant
    near = abs(weight) < 0.5 if known_weight is None else lift(abs(known_weight) < 0.5, torch.bool)
    return call("fma", where(near, weight, weight - 1), end - start, where(near, start, end))


@rule("nan_to_num")
def nan_to_num(site: Site, x: Lazy, nan: Any = None, high: Any = None, low: Any = None) -> Lazy:
    if not x.is_float:
        return x
    largest = torch.finfo(x.dtype).max
    given = ((nan, 0.0), (high, largest), (low, -largest))
    x = x.widened()
    nan, high, low = (lift(usual if each is None else each, x.dtype) for each, usual in given)
    return where(x.is_nan(), nan, where(x.eq(INF), high, where(x.eq(-INF), low, x)))


def _times_log(log: str, x: Lazy, y: Lazy) -> Lazy:
    return where(y.is_nan(), y, where(x.eq(0), 0, x * call(log, y)))


pointwise("xlogy", rounded=BOTH)(partial(_times_log, "log"))
pointwise("special_xlog1py", rounded=BOTH)(partial(_times_log, "log1p"))
pointwise("special_entr")(lambda x: where(x < 0, -INF, where(x.eq(0), 0, -x * call("log", x))))


def _log_add_exp(exp: str, scale: float, a: Lazy, b: Lazy) -> Lazy:
    result = call("maximum", a, b) + call("log1p", call(exp, -abs(a - b))) * scale
    return where(abs(a).eq(INF) & a.eq(b), a, result)


pointwise("logaddexp")(partial(_log_add_exp, "exp", 1))
pointwise("logaddexp2")(partial(_log_add_exp, "exp2", 1 / math.log(2)))


@pointwise("logit")
def logit(x: Lazy, eps: Lazy | None = None) -> Lazy:
    if eps is not None and known(eps, "eps") >= 0:
        x = where(x < eps, eps, where(x > 1 - eps, 1 - eps, x))
    return call("log", x / (1 - x))


@rule("nextafter")
def next_after(site: Site, x: Lazy, towards: Lazy) -> Lazy:
    if site.dtype in HALVES:
        raise Unsupported("it steps by a 16-bit float's last place")
    return call("nextafter", x.to(site.dtype), towards.to(site.dtype))


@rule("where.self")
def choose(site: Site, condition: Lazy, a: Operand, b: Operand) -> Lazy:
    return where(condition.to(torch.bool), lift(a, site.dtype), lift(b, site.dtype))


rule("masked_fill")(lambda site, x, mask, value: choose(site, mask, value, x))
