"""The language that rules are written in: tensors as formulas, with torch's broadcasting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from torchfuse.ir import scalar
from torchfuse.ir.dtypes import Number, math_dtype
from torchfuse.ir.index import Expr, Index
from torchfuse.ir.layout import Shape, contiguous_strides, coordinates, index_at, offset_at
from torchfuse.ir.scalar import Const, Scalar
from torchfuse.ir.term import Rewriter

Operand: TypeAlias = "Lazy | Number | Expr"

_ON_BOOL = {"add": "bit_or", "maximum": "bit_or", "mul": "bit_and", "minimum": "bit_and"}


def _operator(op: str, swapped: bool = False) -> Callable[[Lazy, Operand], Lazy]:
    return lambda self, other: call(op, other, self) if swapped else call(op, self, other)


@dataclass(frozen=True, eq=False)
class Lazy:
    """A tensor as a formula for one element.

    The tensors in one operation must have the same dtype, and plain numbers are converted to it.
    """

    shape: Shape
    #: The element at `coordinates(shape)`.
    body: Scalar

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __and__, __or__, __xor__ = _operator("bit_and"), _operator("bit_or"), _operator("bit_xor")
    eq, ne = _operator("eq"), _operator("ne")

    def __neg__(self) -> Lazy:
        return call("neg", self)

    def __abs__(self) -> Lazy:
        return call("abs", self)

    def __invert__(self) -> Lazy:
        return call("bit_not", self)

    @property
    def dtype(self) -> torch.dtype:
        return self.body.dtype

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def constant(self) -> Number | None:
        return self.body.value if isinstance(self.body, Const) else None

    def to(self, dtype: torch.dtype) -> Lazy:
        return Lazy(self.shape, scalar.cast(self.body, dtype))

    def widened(self) -> Lazy:
        return self.to(math_dtype(self.dtype))

    def is_nan(self) -> Lazy:
        return self.ne(self)

    def at(self, index: Sequence[Index]) -> Scalar:
        return Rewriter(dict(zip(coordinates(self.shape), index, strict=True)))(self.body)

    def view(self, shape: Sequence[Index], index: Callable[[Shape], Sequence[Index]]) -> Lazy:
        """The tensor of `shape` whose element `i` is this one's element `index(i)`."""
        return Lazy(tuple(shape), self.at(index(coordinates(shape))))

    def expand(self, shape: Sequence[Index]) -> Lazy:
        return self.view(shape, lambda i: i[len(i) - self.rank :])

    def reshape(self, shape: Sequence[Index]) -> Lazy:
        old, new = contiguous_strides(self.shape), contiguous_strides(shape)
        return self.view(shape, lambda i: index_at(offset_at(i, new), self.shape, old))

    def unsqueeze(self, dim: int) -> Lazy:
        dim %= self.rank + 1
        return self.view((*self.shape[:dim], 1, *self.shape[dim:]), lambda i: replaced(i, dim))

    def along(self, dim: int, rank: int) -> Lazy:
        """This vector as dimension `dim` of a tensor that broadcasts along the others."""
        return self.reshape(replaced((1,) * rank, dim, self.shape[0]))


def replaced(items: Sequence[Index], dim: int, *new: Index) -> Shape:
    return (*items[:dim], *new, *items[dim + 1 :])


def grouped(x: Lazy, groups: Index) -> Lazy:
    """With its channels or heads as two dimensions: the group, and the place in it."""
    size = x.shape[1] // groups
    shape = replaced(x.shape, 1, groups, size)
    return x.view(shape, lambda i: (i[0], i[1] * size + i[2], *i[3:]))


def ungrouped(x: Lazy, channels: Index) -> Lazy:
    size = x.shape[2]
    shape = (x.shape[0], channels, *x.shape[3:])
    return x.view(shape, lambda i: (i[0], i[1] // size, i[1] % size, *i[2:]))


def lift(operand: Operand, dtype: torch.dtype) -> Lazy:
    if isinstance(operand, Lazy):
        return operand.to(dtype)
    if isinstance(operand, Expr):
        return Lazy((), scalar.index_value(operand, dtype))
    return Lazy((), scalar.const(operand, dtype))


def broadcast_shape(*tensors: Lazy) -> Shape:
    rank = max(tensor.rank for tensor in tensors)
    padded = [(1,) * (rank - tensor.rank) + tensor.shape for tensor in tensors]
    return tuple(next((n for n in sizes if n != 1), 1) for sizes in zip(*padded, strict=True))


def _elementwise(op: str, tensors: Sequence[Lazy]) -> Lazy:
    shape = broadcast_shape(*tensors)
    return Lazy(shape, scalar.apply(op, *(tensor.expand(shape).body for tensor in tensors)))


def _alike(operands: Sequence[Any]) -> list[Lazy]:
    (dtype,) = {operand.dtype for operand in operands if isinstance(operand, Lazy)}
    return [lift(operand, dtype) for operand in operands]


def call(op: str, *operands: Operand) -> Lazy:
    tensors = _alike(operands)
    if tensors[0].dtype == torch.bool:
        op = _ON_BOOL.get(op, op)
        if op in ("lt", "le"):
            tensors = [tensor.to(torch.int32) for tensor in tensors]
    return _elementwise(op, tensors)


def where(condition: Lazy, chosen: Operand, other: Operand) -> Lazy:
    return _elementwise("where", [condition, *_alike([chosen, other])])


def positions(
    shape: Sequence[Index], index: Callable[[Shape], Index], dtype: torch.dtype = torch.int64
) -> Lazy:
    return Lazy(tuple(shape), scalar.index_value(index(coordinates(shape)), dtype))


def region(shape: Sequence[Index], index: Callable[[Shape], Index]) -> Lazy:
    """True where `index` is not negative."""
    return Lazy(tuple(shape), scalar.nonnegative(index(coordinates(shape))))
