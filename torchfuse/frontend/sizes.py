"""Torch's symbolic sizes as index expressions, without adding a guard."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch import fx

from torchfuse import torch_private
from torchfuse.ir.index import Index, Symbol, at_most, product, total
from torchfuse.ir.layout import Shape
from torchfuse.torch_private import (
    FloorDiv,
    Max,
    Mod,
    PythonMod,
    expression_of,
    traced,
    traced_value,
)

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
NUMBERS = (bool, int, float, *SYMBOLIC)


class ShapeConstraints:
    """Union-find over sizes that the graph's ops prove equal.

    A pointwise op proves that its operands have the result's sizes, and a view that it keeps the
    number of elements. Torch mostly rewrites one side of such an equation into the other itself.
    It does not if that would lose a range: a length that was marked with a maximum stays a symbol
    of its own beside the `rows * columns` that it equals. Loops over the two then would not fuse.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self._leaders: dict[Any, Any] = {}
        for node in graph.nodes:
            result = traced(node)
            if not isinstance(result, torch.Tensor) or result.layout != torch.strided:
                continue
            operands = [traced(arg) for arg in node.all_input_nodes]
            shapes = [each.shape for each in operands if isinstance(each, torch.Tensor)]
            if torch.Tag.pointwise in getattr(node.target, "tags", ()):
                for shape in shapes:
                    for sizes in zip(reversed(shape), reversed(result.shape), strict=False):
                        self._unite([sizes[0]], [sizes[1]])
            elif node.target is torch.ops.aten.view.default:
                self._unite(shapes[0], result.shape)

    def leader(self, size: Any) -> Any:
        """The one expression that stands for all those equal to `size`."""
        while size.free_symbols & self._leaders.keys():
            size = size.xreplace(self._leaders)
        return size

    def _unite(self, *shapes: Any) -> None:
        if not all(any(isinstance(size, torch.SymInt) for size in shape) for shape in shapes):
            return
        a, b = (self.leader(sympy.Mul(*map(expression_of, shape))) for shape in shapes)
        for symbol, other in ((a, b), (b, a)):
            if symbol.is_Symbol and symbol not in other.free_symbols and _is_monomial(other):
                self._leaders[symbol] = other
                return


def _is_monomial(size: Any) -> bool:
    """Whether it is a product of symbols, and so cannot be a size of 1 that is being broadcast."""
    factors = sympy.Mul.make_args(size)
    return not size.is_Integer and all(f.is_Symbol or f.is_Integer for f in factors)


class Sizes:
    """Knows the symbols that can be read from the graph's inputs. Any other depends on data."""

    def __init__(self, graph: fx.Graph) -> None:
        #: The SymPy expression behind each symbol that has been handed out.
        self.symbols: dict[str, Any] = {}
        #: Where each SymPy symbol is found: an input, and "size" or "stride" and a dimension.
        self.bindings: dict[Any, tuple[fx.Node, str, tuple[int, ...]]] = {}
        self._hints: dict[Any, Any] = {}
        self._converted: dict[tuple[Any, bool], Index] = {}
        for node in graph.find_nodes(op="placeholder"):
            value = traced(node)
            self._bind(value, node, "")
            if isinstance(value, torch.Tensor) and is_strided(value):
                for dim in range(value.dim()):
                    self._bind(value.size(dim), node, "size", dim)
                    self._bind(value.stride(dim), node, "stride", dim)
        self._constraints = ShapeConstraints(graph) if self._hints else None

    def _bind(self, number: Any, node: fx.Node, method: str, *dim: int) -> None:
        if isinstance(number, SYMBOLIC) and traced_value(number) is not None:
            self._any_number = number
            for symbol in torch_private.traced_expressions(number):
                if symbol.is_Symbol and symbol not in self._hints:
                    self._hints[symbol] = sympy.sympify(traced_value(number))
                    self.bindings[symbol] = node, method, dim

    def knows(self, *numbers: Any) -> bool:
        return all(
            not isinstance(number, SYMBOLIC)
            or expression_of(number).free_symbols <= self._hints.keys()
            for number in numbers
        )

    def size(self, number: Any) -> Index:
        return number if isinstance(number, int) else self._convert(expression_of(number), False)

    def layout(self, tensor: torch.Tensor) -> tuple[Shape, Shape]:
        strides = [
            stride if isinstance(stride, int) else self._convert(expression_of(stride), True)
            for stride in tensor.stride()
        ]
        return tuple(map(self.size, tensor.shape)), tuple(strides)

    def distance(self, start: torch.Tensor, end: torch.Tensor) -> Index | None:
        """Between the first elements of two views of one storage, if that is known."""
        a, b = start.storage_offset(), end.storage_offset()
        if isinstance(a, int) and isinstance(b, int):
            return b - a
        gap = expression_of(b) - expression_of(a)
        return self._convert(gap, True) if gap.free_symbols <= self._hints.keys() else None

    def _convert(self, size: Any, is_stride: bool) -> Index:
        if size.is_Integer:
            return int(size)
        if (size, is_stride) not in self._converted:
            assert self._constraints is not None
            leader = self._constraints.leader(size)
            known = leader.free_symbols <= self._hints.keys()
            self._converted[size, is_stride] = self._translate(leader if known else size, is_stride)
        return self._converted[size, is_stride]

    def _translate(self, size: Any, is_stride: bool) -> Index:
        whole = all(part.is_integer for part in size.args)
        parts = [self._convert(part, is_stride) for part in size.args] if whole else []
        if parts and size.is_Add:
            return total(parts)
        if parts and size.is_Mul:
            return product(parts)
        if parts and size.is_Pow and isinstance(parts[1], int) and parts[1] > 0:
            return product([parts[0]] * parts[1])
        if parts and isinstance(size, FloorDiv) and at_most(1, parts[1]):
            return parts[0] // parts[1]
        if parts and isinstance(size, (Mod, PythonMod)) and at_most(1, parts[1]):
            return parts[0] % parts[1]
        # Torch computes strides from max(1, size). That differs from the size only in an empty
        # tensor, whose strides are never used.
        is_at_least_one = isinstance(size, Max) and len(parts) == 2 and parts[0] == 1
        if is_at_least_one and (is_stride or at_most(1, parts[1])):
            return parts[1]
        return self._symbol(size)

    def _symbol(self, size: Any) -> Symbol:
        """Whatever is not polynomial is computed on the host, and reaches kernels as a symbol."""
        symbols = self.symbols
        fresh = f"n{len(symbols)}"
        name = next((name for name, known in symbols.items() if known == size), fresh)
        symbols[name] = size
        low = torch_private.lower_bound(self._any_number, size)
        return Symbol(name, low, int(size.xreplace(self._hints)))


def memory_order(x: torch.Tensor) -> list[int]:
    """Its dimensions, slowest first."""
    strides = [traced_value(each) for each in x.stride()]
    return sorted(range(x.dim()), key=lambda dim: -strides[dim])


def is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested
