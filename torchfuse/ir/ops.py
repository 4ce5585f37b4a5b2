"""Every scalar operation, declared once.

An operation called `name` is spelled `tf::name` on every target; each target's headers define it.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Op:
    #: Roughly, in vector instructions.
    cost: int = 1
    #: The C operator, on floats.
    infix: str | None = None
    gives_bool: bool = False
    #: Its result is one of its operands but for the sign, so it never needs rounding.
    exact: bool = False


def _each(names: str, op: Op) -> dict[str, Op]:
    return dict.fromkeys(names.split(), op)


OPS = {
    "add": Op(infix="+"),
    "sub": Op(infix="-"),
    "mul": Op(infix="*"),
    "div": Op(6, infix="/"),
    **_each("neg abs where copysign larger", Op(exact=True)),
    **_each("maximum minimum", Op(2, exact=True)),
    **_each("lt le eq ne signbit", Op(gives_bool=True)),
    **_each("fma floor ceil trunc round bit_and bit_or bit_xor bit_not check_divisor", Op()),
    # Fused where that is fast, while "fma" always is.
    "multiply_add": Op(),
    **_each("shift_left shift_right", Op(2)),
    "sqrt": Op(6),
    # Of a number that is at least 1, and good to its last place but one.
    "reciprocal": Op(4),
    "exp_nonpositive": Op(12),
    **_each("exp exp2", Op(14)),
    "normal_cdf": Op(16),
    **_each("expm1 log log2 log10 log1p tanh erf sigmoid sin cos", Op(20)),
    **_each("quotient residue", Op(40)),
    **_each("tan asin acos atan sinh cosh asinh acosh atanh erfc lgamma", Op(80)),
    **_each("fmod pow ipow hypot atan2 nextafter ldexp gcd", Op(80)),
}
