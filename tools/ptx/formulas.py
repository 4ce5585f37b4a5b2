"""The instructions that compute one value from others, as a table.

A row has a pattern for the whole mnemonic, the types of the result and of each operand, and C++
in terms of the operands `{a}` to `{d}` and the pattern's named groups. As a type, `t` and `s` are
those groups, `w` is twice as wide as `t`, and `x` is the bits of `t`. The groups `ftz` and `sat`
are applied around the formula. native/numbers.h has the functions.
"""

from __future__ import annotations

import functools
import re

from tools.ptx.scope import Scope
from tools.ptx.syntax import Instruction, PtxError, bits_of

#: What the capitals in a pattern stand for.
_SHORTHAND = {
    "INT": r"\.(?P<t>[su](?:16|32|64))",
    "SIGNED": r"\.(?P<t>s(?:16|32|64))",
    "NARROW": r"\.(?P<t>[su](?:16|32))",
    "WORD": r"\.(?P<t>[su](?:32|64))",
    "BITS": r"\.(?P<t>b(?:16|32|64))",
    "LOGIC": r"\.(?P<t>pred|b(?:16|32|64))",
    "FLOAT": r"\.(?P<t>f32|f64)",
    "ANY": r"\.(?P<t>pred|[bsu](?:16|32|64)|f32|f64)",
    "WHOLE": r"[su](?:8|16|32|64)",
    "DOT": r"\.(?P<left>[su])32\.(?P<right>[su])32",
    "ROUND": r"(?:\.(?P<round>r[nzmp]))",
    "FTZ": r"(?P<ftz>\.ftz)?",
    "SAT": r"(?P<sat>\.sat)?",
}

_Row = tuple[str, str, str]

_ORDERS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_UNSIGNED_ORDERS = {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_UNORDERED = "__builtin_isunordered({a}, {b})"
_FLOAT_TESTS = {
    **{name: f"{{a}} {sign} {{b}}" for name, sign in _ORDERS.items()},
    **{f"{name}u": f"{_UNORDERED} || {{a}} {sign} {{b}}" for name, sign in _ORDERS.items()},
    "ne": "__builtin_islessgreater({a}, {b})",
    "nan": _UNORDERED,
    "num": f"!{_UNORDERED}",
}

#: These leave the bits of a NaN as they are.
_MOVES: list[_Row] = [
    ("mov ANY", "t t", "{a}"),
    ("selp ANY", "t t t pred", "{c} ? {a} : {b}"),
    ("copysign FLOAT", "t t t", "with_sign({b}, {a})"),
    ("abs FTZ FLOAT", "t t", "with_sign({a}, {t}(0))"),
    ("neg FTZ FLOAT", "t t", "-{a}"),
    (r"cvta (\.to)? \.(global|local|const) \.u64", "u64 u64", "{a}"),
    (r"cvta \.shared \.u64", "u64 u64", "u64(thread.shared) + {a}"),
    (r"cvta \.to \.shared \.u64", "u64 u64", "{a} - u64(thread.shared)"),
]

_INTEGERS: list[_Row] = [
    ("add INT", "t t t", "{a} + {b}"),
    ("sub INT", "t t t", "{a} - {b}"),
    ("neg SIGNED", "t t", "-{a}"),
    ("abs SIGNED", "t t", "{a} < 0 ? -{a} : {a}"),
    ("min INT", "t t t", "{a} < {b} ? {a} : {b}"),
    ("max INT", "t t t", "{a} < {b} ? {b} : {a}"),
    (r"mul \.lo INT", "t t t", "{a} * {b}"),
    (r"mul \.hi INT", "t t t", "high_product({a}, {b})"),
    (r"mul \.wide NARROW", "w t t", "{w}({a}) * {w}({b})"),
    (r"mad \.lo INT", "t t t t", "{a} * {b} + {c}"),
    (r"mad \.hi INT", "t t t t", "high_product({a}, {b}) + {c}"),
    (r"mad \.wide NARROW", "w t t w", "{w}({a}) * {w}({b}) + {c}"),
    (r"dp4a DOT", "u32 u32 u32 u32", "dot<{left}8, {right}8>({a}, {b}) + {c}"),
    (r"dp2a \.lo DOT", "u32 u32 u32 u32", "dot<{left}16, {right}8>({a}, {b}) + {c}"),
    (r"dp2a \.hi DOT", "u32 u32 u32 u32", "dot<{left}16, {right}8>({a}, {b} >> 16) + {c}"),
    ("div INT", "t t t", "quotient({a}, {b})"),
    ("rem INT", "t t t", "{a} - quotient({a}, {b}) * {b}"),
    (r"add \.cc WORD", "x x x", "add_carrying({a}, {b}, false, carry)"),
    (r"addc \.cc WORD", "x x x", "add_carrying({a}, {b}, carry, carry)"),
    ("addc WORD", "x x x", "{a} + {b} + carry"),
    (r"sub \.cc WORD", "x x x", "subtract_borrowing({a}, {b}, false, carry)"),
    (r"subc \.cc WORD", "x x x", "subtract_borrowing({a}, {b}, carry, carry)"),
    ("subc WORD", "x x x", "{a} - {b} - carry"),
    (r"mad \.lo \.cc WORD", "x x x x", "add_carrying({a} * {b}, {c}, false, carry)"),
    (r"madc \.lo \.cc WORD", "x x x x", "add_carrying({a} * {b}, {c}, carry, carry)"),
    (r"madc \.lo WORD", "x x x x", "{a} * {b} + {c} + carry"),
    (r"mad \.hi \.cc WORD", "x t t x", "add_carrying<{x}>(high_product({a}, {b}), {c}, 0, carry)"),
    (
        r"madc \.hi \.cc WORD",
        "x t t x",
        "add_carrying<{x}>(high_product({a}, {b}), {c}, carry, carry)",
    ),
    (r"madc \.hi WORD", "x t t x", "high_product({a}, {b}) + {c} + carry"),
]

_BITWISE: list[_Row] = [
    ("and LOGIC", "t t t", "{a} & {b}"),
    ("or LOGIC", "t t t", "{a} | {b}"),
    ("xor LOGIC", "t t t", "{a} ^ {b}"),
    (r"not \.pred", "pred pred", "!{a}"),
    ("not BITS", "t t", "~{a}"),
    ("shl BITS", "t t u32", "shift_left({a}, {b})"),
    (r"shr \.(?P<t>[bsu](?:16|32|64))", "t t u32", "shift_right({a}, {b})"),
    (r"shf \.l \.wrap \.b32", "u32 u32 u32 u32", "join({a}, {b}) << ({c} & 31) >> 32"),
    (r"shf \.r \.wrap \.b32", "u32 u32 u32 u32", "join({a}, {b}) >> ({c} & 31)"),
    (r"shf \.l \.clamp \.b32", "u32 u32 u32 u32", "join({a}, {b}) << ({c} < 32 ? {c} : 32) >> 32"),
    (r"shf \.r \.clamp \.b32", "u32 u32 u32 u32", "join({a}, {b}) >> ({c} < 32 ? {c} : 32)"),
    ("popc BITS", "u32 t", "__builtin_popcountll({a})"),
    ("clz BITS", "u32 t", "leading_zeros({a})"),
    ("brev BITS", "t t", "reverse_bits({a})"),
    ("bfe WORD", "t t u32 u32", "extract_field({a}, {b} & 255, {c} & 255)"),
    ("bfi BITS", "t t t u32 u32", "insert_field({a}, {b}, {c} & 255, {d} & 255)"),
    (r"prmt \.b32", "u32 u32 u32 u32", "permute_bytes(join({a}, {b}), {c})"),
    (r"lop3 \.b32", "u32 u32 u32 u32 u32", "look_up_bits({a}, {b}, {c}, {d})"),
]

_COMPARISONS: list[_Row] = [
    *(
        (rf"setp \.{name} \.(?P<t>[bsu](?:16|32|64))", "pred t t", f"{{a}} {sign} {{b}}")
        for name, sign in (_ORDERS | _UNSIGNED_ORDERS).items()
    ),
    *((rf"setp \.{name} FTZ FLOAT", "pred t t", test) for name, test in _FLOAT_TESTS.items()),
    (r"testp \.finite FLOAT", "pred t", "__builtin_isfinite({a})"),
    (r"testp \.infinite FLOAT", "pred t", "__builtin_isinf({a})"),
    (r"testp \.notanumber FLOAT", "pred t", "{a} != {a}"),
    (r"testp \.number FLOAT", "pred t", "{a} == {a}"),
]

_FLOATS: list[_Row] = [
    ("add ROUND? FTZ SAT FLOAT", "t t t", "{round}(plus<{t}>, {a}, {b})"),
    ("sub ROUND? FTZ SAT FLOAT", "t t t", "{round}(minus<{t}>, {a}, {b})"),
    ("mul ROUND? FTZ SAT FLOAT", "t t t", "{round}(times<{t}>, {a}, {b})"),
    ("(fma|mad) ROUND FTZ SAT FLOAT", "t t t t", "{round}(fused<{t}>, {a}, {b}, {c})"),
    ("div ROUND FTZ FLOAT", "t t t", "{round}(over<{t}>, {a}, {b})"),
    ("rcp ROUND FTZ FLOAT", "t t", "{round}(over<{t}>, {t}(1), {a})"),
    ("sqrt ROUND FTZ FLOAT", "t t", "{round}(root<{t}>, {a})"),
    ("min FTZ FLOAT", "t t t", "least({a}, {b})"),
    ("max FTZ FLOAT", "t t t", "greatest({a}, {b})"),
    ("min FTZ FLOAT", "t t t t", "least(least({a}, {b}), {c})"),
    ("max FTZ FLOAT", "t t t t", "greatest(greatest({a}, {b}), {c})"),
    (r"min FTZ \.NaN \.f32", "f32 f32 f32", _UNORDERED + " ? {a} + {b} : least({a}, {b})"),
    (r"max FTZ \.NaN \.f32", "f32 f32 f32", _UNORDERED + " ? {a} + {b} : greatest({a}, {b})"),
]

#: PTX bounds the errors of these and leaves their bits open. Ours are the host's.
_APPROXIMATIONS: list[_Row] = [
    (r"rcp \.approx FTZ \.f32", "f32 f32", "1 / {a}"),
    (r"sqrt \.approx FTZ \.f32", "f32 f32", "root({a})"),
    (r"rsqrt \.approx FTZ \.f32", "f32 f32", "1 / root<f64>({a})"),
    (r"div \.full FTZ \.f32", "f32 f32 f32", "{a} / {b}"),
    (r"div \.approx FTZ \.f32", "f32 f32 f32", "divide_roughly({a}, {b})"),
    (r"ex2 \.approx FTZ \.f32", "f32 f32", "__builtin_exp2f({a})"),
    (r"lg2 \.approx FTZ \.f32", "f32 f32", "__builtin_log2f({a})"),
    (r"(?P<name>sin|cos|tanh) \.approx FTZ \.f32", "f32 f32", "__builtin_{name}f({a})"),
    (r"rsqrt \.approx \.f64", "f64 f64", "1 / root({a})"),
    (r"rcp \.approx \.ftz \.f64", "f64 f64", "upper_word(1 / upper_word({a}))"),
    (r"rsqrt \.approx \.ftz \.f64", "f64 f64", "upper_word(1 / root(upper_word({a})))"),
]

_CONVERSIONS: list[_Row] = [
    (r"cvt \.(?P<t>WHOLE) \.(?P<s>WHOLE)", "t s", "{a}"),
    (r"cvt \.sat \.(?P<t>WHOLE) \.(?P<s>WHOLE)", "t s", "clamp_integer<{t}>({a})"),
    (r"cvt ROUND FTZ SAT FLOAT \.(?P<s>WHOLE)", "t s", "{round}((convert<{t}, {s}>), {a})"),
    (r"cvt ROUND FTZ SAT \.f32 \.f64", "f32 f64", "{round}((convert<f32, f64>), {a})"),
    (r"cvt FTZ SAT FLOAT \.(?P<s>b?f16|f32)", "t s", "{a}"),
    (r"cvt SAT \.f64 \.f64", "f64 f64", "{a}"),
    (r"cvt ROUND i FTZ SAT FLOAT \.(?P=t)", "t t", "whole_{round}({a})"),
    (
        r"cvt ROUND i FTZ (\.sat)? \.(?P<t>WHOLE) \.(?P<s>b?f16|f32|f64)",
        "t s",
        "to_integer<{t}>(whole_{round}({a}))",
    ),
    (
        r"cvt ROUND FTZ \.(?P<half>b?f16) \.(?P<s>f32|f64|[su](?:8|16|32))",
        "u16 s",
        "narrow_{half}({a}, whole_{round})",
    ),
    (
        r"cvt ROUND \.(?P<half>b?f16)x2 \.f32",
        "u32 f32 f32",
        "u32(narrow_{half}({a}, whole_{round})) << 16 | narrow_{half}({b}, whole_{round})",
    ),
    (r"cvt \.rn \.f16x2 \.e4m3x2", "u32 u16", "half_of_e4m3({a} >> 8) << 16 | half_of_e4m3({a})"),
]

_ROWS = [*_MOVES, *_INTEGERS, *_BITWISE, *_COMPARISONS, *_FLOATS, *_APPROXIMATIONS, *_CONVERSIONS]


def compute(instruction: Instruction, scope: Scope) -> str:
    row, groups = _find(instruction.mnemonic, len(instruction.operands))
    _, signature, formula = row
    result_type, *types = (groups.get(name, name) for name in signature.split())

    def flushed(value: str, type_name: str) -> str:
        return f"flush({value})" if "ftz" in groups and type_name == "f32" else value

    destination, *sources = instruction.operands
    values = [flushed(scope.read(s, t), t) for s, t in zip(sources, types, strict=True)]
    value = formula.format(**groups, **dict(zip("abcd", values, strict=False)))
    value = flushed(value, result_type)
    if "sat" in groups:
        value = f"saturate<{result_type}>({value})"
    if result_type == "f32" and row not in _MOVES:
        value = f"canonical({value})"
    return scope.write(destination, result_type, value)


def _compiled(pattern: str) -> re.Pattern[str]:
    spelled = re.sub("|".join(_SHORTHAND), lambda match: _SHORTHAND[match[0]], pattern)
    return re.compile(spelled, re.VERBOSE)


@functools.cache
def _find(mnemonic: str, operand_count: int) -> tuple[_Row, dict[str, str]]:
    for row in _ROWS:
        pattern, signature, _ = row
        if len(signature.split()) == operand_count and (
            match := _compiled(pattern).fullmatch(mnemonic)
        ):
            groups = {"round": "rn"} | {k: v for k, v in match.groupdict().items() if v}
            if type_name := groups.get("t"):
                bits = bits_of(type_name)
                groups |= {"w": f"{type_name[0]}{2 * bits}", "x": f"u{bits}"}
            return row, groups
    raise PtxError(f"unknown instruction, with {operand_count} operands")
