"""Torch's symbolic sizes as index expressions, without adding a guard."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch import fx

from torchfuse import torch_private
from torchfuse.ir.graph import Graph
from torchfuse.ir.index import Index, Symbol, at_most, product, total
from torchfuse.ir.layout import Shape
from torchfuse.torch_private import FloorDiv, Max, Mod, PythonMod

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def expression_of(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


class ShapeConstraints:
    """Union-find over sizes that the graph's ops prove equal: same shape, same element count."""

    def __init__(self, graph: fx.Graph) -> None:
        self._leaders: dict[Any, Any] = {}
        for node in graph.nodes:
            result = node.meta.get("val")
            if not isinstance(result, torch.Tensor) or result.layout != torch.strided:
                continue
            operands = [arg.meta.get("val") for arg in node.all_input_nodes]
            shapes = [each.shape for each in operands if isinstance(each, torch.Tensor)]
            if torch.Tag.pointwise in getattr(node.target, "tags", ()):
                for shape in shapes:
                    for sizes in zip(reversed(shape), reversed(result.shape), strict=False):
                        self._unite([sizes[0]], [sizes[1]])
            elif node.target is torch.ops.aten.view.default:
                self._unite(shapes[0], result.shape)

    def leader(self, size: Any) -> Any:
        while size.free_symbols & self._leaders.keys():
            size = size.xreplace(self._leaders)
        return size

    def _unite(self, *shapes: Any) -> None:
        if not all(any(isinstance(size, torch.SymInt) for size in shape) for shape in shapes):
            return
        a, b = (self.leader(sympy.Mul(*map(expression_of, shape))) for shape in shapes)
        for symbol, other in ((a, b), (b, a)):
            # A size of 1 may be broadcasting, which proves nothing.
            if symbol.is_Symbol and symbol not in other.free_symbols and _is_monomial(other):
                self._leaders[symbol] = other
                return


def _is_monomial(size: Any) -> bool:
    factors = sympy.Mul.make_args(size)
    return not size.is_Integer and all(f.is_Symbol or f.is_Integer for f in factors)


class Sizes:
    """Knows the symbols that the graph's inputs reveal; any other is data-dependent."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._hints: dict[Any, Any] = {}
        self._converted: dict[tuple[Any, bool], Index] = {}
        for node in graph.module.graph.find_nodes(op="placeholder"):
            value = node.meta.get("val")
            self._bind(value, node, "")
            if isinstance(value, torch.Tensor) and is_strided(value):
                for dim in range(value.dim()):
                    self._bind(value.size(dim), node, "size", dim)
                    self._bind(value.stride(dim), node, "stride", dim)
        self._constraints = ShapeConstraints(graph.module.graph) if self._hints else None

    def _bind(self, number: Any, node: fx.Node, method: str, *dim: int) -> None:
        if isinstance(number, SYMBOLIC) and number.node.hint is not None:
            self._any_number = number
            for symbol in torch_private.traced_expressions(number):
                if symbol.is_Symbol and symbol not in self._hints:
                    self._hints[symbol] = sympy.sympify(number.node.hint)
                    self._graph.bindings[symbol] = node, method, dim

    def knows(self, *numbers: Any) -> bool:
        return all(
            not isinstance(number, SYMBOLIC) or number.node.expr.free_symbols <= self._hints.keys()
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
        # Strides step over max(1, size), which differs only where there is nothing to address.
        is_at_least_one = isinstance(size, Max) and len(parts) == 2 and parts[0] == 1
        if is_at_least_one and (is_stride or at_most(1, parts[1])):
            return parts[1]
        return self._symbol(size)

    def _symbol(self, size: Any) -> Symbol:
        """Whatever is not polynomial is computed on the host, and reaches kernels as a symbol."""
        symbols = self._graph.symbols
        fresh = f"n{len(symbols)}"
        name = next((name for name, known in symbols.items() if known == size), fresh)
        symbols[name] = size
        low = torch_private.lower_bound(self._any_number, size)
        return Symbol(name, low, int(size.xreplace(self._hints)))


def is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested
