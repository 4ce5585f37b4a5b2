"""The table of rules. A rule takes a `Site` and an op's arguments, and gives its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from torchfuse.frontend.rules.lazy import Lazy, lift, replaced
from torchfuse.ir import scalar
from torchfuse.ir.index import Index, product
from torchfuse.ir.layout import Shape, coordinates
from torchfuse.ir.reducers import REDUCERS

Rule = Callable[..., Any]
AnyRule = TypeVar("AnyRule", bound=Rule)

#: By the name of an op, "sum", or of one overload, "max.dim", which wins.
RULES: dict[str, Rule] = {}


class Unsupported(Exception):  # noqa: N818  (it is no error)
    """This use of the op stays with ATen, for the reason given."""


def rule(names: str) -> Callable[[AnyRule], AnyRule]:
    def register(function: AnyRule) -> AnyRule:
        for name in names.split():
            assert name not in RULES, name
            RULES[name] = function
        return function

    return register


@dataclass(frozen=True)
class Site:
    """One use of an op: what its first result must be, and a way to make values on the way."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    #: The traced values of the positional arguments.
    traced: Sequence[Any]
    #: Makes a formula a value of the graph, which fusion may then store or inline.
    keep: Callable[[Lazy], Lazy]

    @property
    def on_gpu(self) -> bool:
        """Whether eager's GPU kernels are the ones to follow. Not so in the emulator."""
        return self.device.type != "cpu"

    def reduce(
        self,
        op: str,
        x: Lazy,
        dims: Sequence[int],
        keepdim: bool = True,
        then: Callable[[Lazy], Lazy] = lambda total: total,
    ) -> Lazy:
        """`then` finishes each result, such as a mean's division, inside the same value."""
        if x.dtype == torch.bool:
            op = {"max": "or", "sum": "or", "min": "and", "prod": "and"}.get(op, op)
        shape = reduced_shape(x.shape, dims, keepdim)
        over = coordinates([x.shape[dim] for dim in dims], "r")
        if count(x, dims) == 0:
            return then(lift(REDUCERS[op].identity[0](x.dtype), x.dtype)).expand(shape)
        kept = [i for dim, i in enumerate(coordinates(shape)) if not (keepdim and dim in dims)]
        inner, outer = iter(over), iter(kept)
        element = x.at([next(inner if dim in dims else outer) for dim in range(x.rank)])
        if count(x, dims) == 1:
            only = Lazy(shape, element)
            return then(only + 0 if op == "sum" and x.is_float else only)  # No sum is -0.0.
        return self.keep(then(Lazy(shape, scalar.reduction(op, [element], over, kept))))

    def mean(self, x: Lazy, dims: Sequence[int]) -> Lazy:
        return self.reduce("sum", x, dims, then=lambda total: total / count(x, dims))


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
