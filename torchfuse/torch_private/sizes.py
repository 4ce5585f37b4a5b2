"""Symbolic sizes and numbers."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter


def traced_value(size: Any) -> int:
    """What a size was in the traced call, without the guard that `int` would add."""
    return size if isinstance(size, int) else size.node.hint


def expression_of(number: Any) -> Any:
    """A plain or symbolic number as a SymPy expression."""
    is_symbolic = isinstance(number, (torch.SymInt, torch.SymFloat, torch.SymBool))
    return number.node.expr if is_symbolic else sympy.sympify(number)


def traced_expressions(number: Any) -> tuple[Any, Any]:
    """A symbolic number's expression now, and before torch replaced any symbol in it."""
    return number.node.expr, number.node._expr


def lower_bound(number: Any, expression: Any) -> int | None:
    """The least that `expression` can be, by the guards that `number` was traced under."""
    low = number.node.shape_env.bound_sympy(expression).lower
    return int(low) if low.is_Integer else None


def python_source(expression: Any) -> str:
    """A SymPy expression as Python, which may use the modules `math` and `torch`."""
    return PythonPrinter().doprint(expression)
