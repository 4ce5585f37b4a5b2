"""Prints terms into nested blocks, each once and as far out as its axes allow."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
import torch

from torchfuse.codegen.loops import Block, Statement, call, render
from torchfuse.codegen.schedule import NAME, c_type
from torchfuse.ir.dtypes import HALVES, NAMES, math_dtype
from torchfuse.ir.index import (
    Axis,
    Clamp,
    Expr,
    Index,
    Quotient,
    Residue,
    Sum,
    Symbol,
    at_most,
    format_sum,
)
from torchfuse.ir.ops import OPS
from torchfuse.ir.scalar import Apply, Checked, Const, IndexValue, Load, NonNegative, Scalar
from torchfuse.ir.term import Term, walk
from torchfuse.kernel.build import Parameter


def value_type(dtype: torch.dtype) -> str:
    return NAMES[math_dtype(dtype)]


def literal(constant: Const) -> str:
    value, name = constant.value, value_type(constant.dtype)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        return f"{name}({value if abs(value) < 1 << 63 else hex(-value) + 'ull'})"
    if not math.isfinite(value):
        return f"{'-' * (value < 0)}{'nan' if math.isnan(value) else 'infinity'}<{name}>()"
    return repr(value) if name == "f64" else f"{np.float32(value)!s}f"


def operation(op: str, dtype: torch.dtype, operands: Sequence[str]) -> str:
    """Floats use C's operators; integers need functions, to wrap around."""
    if dtype.is_floating_point and OPS[op].infix:
        return f" {OPS[op].infix} ".join(operands)
    if dtype.is_floating_point and op == "neg":
        return f"-({operands[0]})"
    return f"{op}({', '.join(operands)})"


class Emitter:
    """Writes one function. This much is scalar code; each target adds its lanes and loops."""

    index_type = "i64"
    #: Further arguments of the helpers that check an index or a divisor.
    check_arguments = ""

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        self.parameters = parameters
        #: The function's own name for each kernel parameter it uses, so that equal ones coincide.
        self.used: dict[str, str] = {}
        #: How to get a term back, in any innermost block, without computing it again.
        self.stand_ins: dict[Any, str] = {}
        #: Loads of memory that the loop writes, which must stay in the block that asks for them.
        self.changing: set[Term] = set()
        self._roles: Counter[str] = Counter()
        self._blocks = [Block("")]
        self._scopes: list[list[Term]] = [[]]
        self._known: dict[Term, tuple[str, int]] = {}
        self._numbers = count()

    def function(self, head: str, *leading: str) -> Block:
        """All that was emitted, as a function that takes `leading` and then what it used."""
        declared = [*leading]
        for name, local in self.used.items():
            kind = self.index_type if self._is_symbol(name) else c_type(self.parameters[name])
            declared.append(f"{kind}{' __restrict__' * self.is_restricted(name)} {local}")
        return Block(call(head, declared), self._blocks[0].body)

    def is_restricted(self, name: str) -> bool:
        return self.parameters[name].form == "tensor"

    def _is_symbol(self, name: str) -> bool:
        return self.parameters[name].form == "size"

    def name_of(self, buffer: str) -> str:
        if buffer in self.parameters and buffer not in self.used:
            role = buffer.rstrip("0123456789")
            numbered = role.isalpha()
            self.used[buffer] = f"{role}{self._roles[role]}" if numbered else buffer
            self._roles[role] += 1
        return self.used.get(buffer, buffer)

    def fresh(self, stem: str) -> str:
        return f"{stem}_{next(self._numbers)}"

    def add(self, statement: Statement, outermost: bool = False) -> None:
        self._blocks[0 if outermost else -1].body.append(statement)

    @contextmanager
    def block(self, header: str = "") -> Iterator[None]:
        # It joins its parent only when it ends, so that what it hoists comes before it.
        self._blocks.append(Block(header))
        self._scopes.append([])
        yield
        for term in self._scopes.pop():
            del self._known[term]
        self.add(self._blocks.pop())

    def bind(self, term: Term, text: str, depth: int | None = None) -> None:
        depth = len(self._blocks) - 1 if depth is None else depth
        self._known[term] = text, depth
        self._scopes[depth].append(term)

    def define(self, axis: Axis, text: str) -> None:
        self.add(f"const {self.index_type} {axis} = {text};")
        self.bind(axis, axis.name)

    def value(self, root: Term | int) -> str:
        """The variable or literal that holds a scalar; for an index, its source."""
        for term in walk([root], self._is_available):
            assert not isinstance(term, Axis), f"{term} is used outside its loop"
            depth = max(
                (self._known[c][1] for c in term.children if isinstance(c, Term)), default=0
            )
            depth = len(self._blocks) - 1 if term in self.changing else depth
            if isinstance(term, Const):
                self.bind(term, literal(term), 0)
            elif isinstance(term, Apply) and term.op == "cast" and term.args[0].dtype in HALVES:
                self.bind(term, self.text(term.args[0]), depth)
            elif isinstance(term, Scalar) or self.is_checked_once(term):
                self._declare(term, self.expression(term), depth)
            else:
                self.bind(term, "", depth)
        return self.index(root) if isinstance(root, (int, Expr)) else self.text(root)

    def _is_available(self, term: Term) -> bool:
        if term not in self._known and term in self.stand_ins:
            self._declare(term, self.stand_ins[term], len(self._blocks) - 1)
        return term in self._known

    def _declare(self, term: Term, text: str, depth: int) -> None:
        name = self.fresh(getattr(term, "op", None) or type(term).__name__.lower())
        self._blocks[depth].body.append(f"const auto {name} = {text};")
        self.bind(term, name, depth)

    def text(self, term: Term) -> str:
        return self._known[term][0]

    def is_checked_once(self, term: Term) -> bool:
        return isinstance(term, Checked)

    def expression(self, term: Term) -> str:
        """Of a term whose children are known."""
        match term:
            case Load(buffer) if self.is_by_value(buffer):
                return f"{value_type(term.dtype)}({self.name_of(buffer)})"
            case Load(buffer, offset):
                return f"read({self.address(buffer, offset)})"
            case IndexValue(index, dtype):
                return f"{NAMES[dtype]}({self.index(index)})"
            case NonNegative(index):
                return f"{self.index(index)} >= 0"
            case Checked(value, size):
                return f"{self.index_type}({self.check(self.text(value), size)})"
            case Apply(op, args, dtype):
                return self.applied(op, args[-1].dtype, dtype, [self.text(arg) for arg in args])
        raise AssertionError(f"{term} has not been computed")

    def is_by_value(self, buffer: str) -> bool:
        return buffer in self.parameters and self.parameters[buffer].form != "tensor"

    def check(self, index: str, size: Index) -> str:
        return f"check_index({index}, {self.index(size)}{self.check_arguments})"

    def applied(
        self, op: str, source: torch.dtype, result: torch.dtype, operands: list[str]
    ) -> str:
        if op == "cast":
            return f"{'round_to' if result in HALVES else 'cast'}<{NAMES[result]}>({operands[0]})"
        if op == "check_divisor":
            return f"{op}({operands[0]}{self.check_arguments})"
        return operation(op, source, operands) if op in OPS else f"{operands[0]}.{op}"

    def address(self, buffer: str, offset: Index) -> str:
        return self.name_of(buffer) + (f" + {self.factor(offset)}" if offset != 0 else "")

    def index(self, index: Index) -> str:
        return format_sum(index, self.factor) if isinstance(index, Sum) else self.factor(index)

    def factor(self, index: Index) -> str:
        """Source that may stand beside any operator."""
        kind = self.index_type
        match index:
            case Sum():
                return f"({self.index(index)})"
            case Symbol(name):
                return self.name_of(name)
            case Checked():
                return self.text(index)
            case Clamp(inner, last):
                return f"clamp_index<{kind}>({self.index(inner)}, {self.index(last)})"
            case Quotient(dividend, divisor) | Residue(dividend, divisor):
                # Where there is nothing to do a divisor may be 0, and must not trap.
                by = self.index(divisor)
                by = by if at_most(1, divisor) else f"maximum<{kind}>({by}, 1)"
                name = "div" if isinstance(index, Quotient) else "mod"
                sign = "unsigned" if at_most(0, dividend) else "floor"
                return f"{sign}_{name}<{kind}>({self.index(dividend)}, {by})"
        return str(index)


class Functions:
    """The distinct section functions of a kernel. In a batch, tensors of one shape share one."""

    #: What a function calls itself until it is added.
    UNNAMED = "@section@"

    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    def add(self, function: Block) -> str:
        return self._names.setdefault(render([function]), f"{NAME}_section{len(self._names)}")

    def texts(self) -> list[str]:
        return [text.replace(self.UNNAMED, name) for text, name in self._names.items()]
