"""What a rule is told about one use of its op, and how it makes reductions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from torchfuse.frontend.rules.lazy import Lazy, lift, replaced
from torchfuse.frontend.rules.table import Unsupported
from torchfuse.ir import scalar
from torchfuse.ir.graph import Value
from torchfuse.ir.index import Axis, Index, product
from torchfuse.ir.layout import Shape, contiguous_strides, coordinates, offset_at
from torchfuse.ir.reducers import REDUCERS
from torchfuse.targets import Target


@dataclass(frozen=True)
class Scattered:
    """`start`, after the reducer `op` has joined each of `values` to the element at its place."""

    op: str
    start: Lazy
    #: The coordinates in `start`, for the element of `values` at `coordinates(values.shape)`.
    place: Shape
    values: Lazy

    @property
    def meeting(self) -> list[Axis]:
        """The axes of `values` along which two of them may have one place."""
        axes = (each for each in coordinates(self.values.shape) if isinstance(each, Axis))
        return [each for each in axes if each not in self.place]


@dataclass(frozen=True)
class Site:
    """One use of an op. The layout, dtype and device are those of its first result."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device
    #: The traced values of the positional arguments.
    traced: Sequence[Any]
    #: Unused names for the intermediates.
    names: Iterator[str]
    #: What matrix products are generated for; None if they all stay with the library.
    product_target: Target | None
    #: The value that an operand's load names.
    value: Callable[[str], Value]
    #: The traced dtype of each of its results.
    dtypes: Sequence[torch.dtype]
    #: What kernels are generated for.
    target: Target
    node: fx.Node
    #: What the rule has named, in order. Each becomes a value.
    intermediates: dict[str, Lazy | Scattered] = field(default_factory=dict)

    @property
    def on_gpu(self) -> bool:
        """Whether to round as eager's GPU kernels do. The emulator's tensors are on the CPU."""
        return self.device.type != "cpu"

    def intermediate(self, x: Lazy | Scattered) -> Lazy:
        """Makes `x` a value of its own, which fusion may store or inline, and reads it back."""
        name = next(self.names)
        self.intermediates[name] = x
        x = x.start if isinstance(x, Scattered) else x
        offset = offset_at(coordinates(x.shape), self.strides_for(x.shape))
        return Lazy(x.shape, scalar.Load(name, offset, x.dtype))

    def strides_for(self, shape: Shape) -> Shape:
        """An intermediate that is shaped like the result lies like it too, so it may become it."""
        return self.strides if shape == self.shape else contiguous_strides(shape)

    def reduce(
        self,
        op: str,
        x: Lazy,
        dims: Sequence[int],
        keepdim: bool = True,
        then: Callable[[Lazy], Lazy] = lambda total: total,
    ) -> Lazy:
        """`then` finishes each result, such as a mean's division, inside the same value."""
        op = reducer_for(op, x.dtype)
        shape = reduced_shape(x.shape, dims, keepdim)
        over = coordinates([x.shape[dim] for dim in dims], "r")
        if count(x, dims) == 0:
            return then(lift(REDUCERS[op].identity[0](x.dtype), x.dtype)).expand(shape)
        kept = [i for dim, i in enumerate(coordinates(shape)) if not (keepdim and dim in dims)]
        inner, outer = iter(over), iter(kept)
        element = x.at([next(inner if dim in dims else outer) for dim in range(x.rank)])
        if count(x, dims) == 1:
            only = Lazy(shape, element)
            # Eager's sum starts from 0.0, which turns a lone -0.0 into 0.0.
            return then(only + 0 if op in ("sum", "dot") and x.is_float else only)
        used = [each for each in kept if each in element.axes]
        if op != "dot" and 0 < len(used) < sum(isinstance(each, Axis) for each in kept):
            # `cosine_similarity` takes the norms of expanded operands. Each is summed only once.
            narrow = tuple(i.extent if i in used else 1 for i in coordinates(shape))  # type: ignore[union-attr]
            total = self.intermediate(Lazy(narrow, scalar.reduction(op, [element], over, used)))
            return then(total.expand(shape))
        return self.intermediate(then(Lazy(shape, scalar.reduction(op, [element], over, kept))))

    def mean(self, x: Lazy, dims: Sequence[int]) -> Lazy:
        return self.reduce("sum", x, dims, then=lambda total: total / count(x, dims))


def reducer_for(op: str, dtype: torch.dtype) -> str:
    on_bool = {"max": "or", "sum": "or", "min": "and", "prod": "and"}
    return on_bool.get(op, op) if dtype == torch.bool else op


def count(x: Lazy, dims: Sequence[int]) -> Index:
    return product(x.shape[dim] for dim in dims)


def reduced_shape(shape: Shape, dims: Sequence[int], keepdim: bool) -> Shape:
    for dim in sorted(dims, reverse=True):
        shape = replaced(shape, dim, *[1] * keepdim)
    return shape


def dimensions(x: Lazy, dim: int | Sequence[int] | None) -> list[int]:
    """Sorted and not negative. None and, as in most of torch, an empty list mean all."""
    listed = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return sorted(each % x.rank for each in listed) if x.rank else []


def known(operand: Any, what: str) -> Any:
    """The value of an argument that must be the same in every call."""
    value = operand.constant if isinstance(operand, Lazy) else operand
    if not isinstance(value, (bool, int, float)):
        raise Unsupported(f"its {what} changes between calls")
    return value
