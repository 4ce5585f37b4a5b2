"""Finds the squares of a forward pass that backward should compute again, by their shapes alone."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from torchfuse.frontend import memory
from torchfuse.frontend.lower.survey import Survey, as_list
from torchfuse.frontend.rules.library import (
    HUGE_BYTES,
    SQUARE_RATIO,
    Dimensions,
    reason_for_library,
    reason_for_library_distances,
)
from torchfuse.frontend.rules.table import find_rule
from torchfuse.ir.index import product, typical
from torchfuse.targets import CpuTarget, Target
from torchfuse.torch_private import (
    OpOverload,
    expression_of,
    has_checkpoint_policy,
    pass_of,
    traced,
    traced_value,
)

#: Up to this depth, one more product takes about as long as storing its result and reading it.
_SHALLOW = 128
#: A batch of squares has no weight whose gradient all rows add to, so a smaller one is worth it.
_BATCHED_RATIO = 2

_DISTANCES = ("_euclidean_dist", "_cdist_forward")
#: Where each op has its two factors.
_FACTORS = {
    **dict.fromkeys(["mm", "bmm", "mv", *_DISTANCES], slice(0, 2)),
    **dict.fromkeys(["addmm", "baddbmm", "addbmm", "addmv"], slice(1, 3)),
}


@dataclass(eq=False)
class Region:
    """Products, and all that the forward pass makes from them until it is small again."""

    #: The elements of its smallest product.
    size: int
    squares: list[fx.Node] = field(default_factory=list)
    #: The reductions and products in which the squares end.
    ends: list[fx.Node] = field(default_factory=list)
    #: Whether a square is stored whatever we save, or the user has chosen what to save.
    is_kept: bool = False

    def is_read_by_backward(self) -> bool:
        return any(pass_of(user) == "backward" for each in self.squares for user in each.users)


class Squares:
    """One walk over the forward pass of a joint graph."""

    def __init__(
        self, joint: fx.Graph, targets: Mapping[torch.device, Target], fuse_products: bool
    ) -> None:
        self._survey = Survey.of(joint, targets, fuse_products)
        self._region: dict[fx.Node, Region] = {}
        #: Masks, biases and other formulas of indices and of smaller tensors, with those tensors.
        self._spread: dict[fx.Node, frozenset[fx.Node]] = {}
        #: Those that a fused attention op takes as its mask.
        self.attention_masks: set[fx.Node] = set()
        for node in joint.nodes:
            if node.op == "output":
                self._keep(node.all_input_nodes)
            elif node.op == "call_function" and pass_of(node) != "backward" and _tensors(node):
                self._visit(node)

    def never_stored(self) -> list[Region]:
        return [each for each in dict.fromkeys(self._region.values()) if not each.is_kept]

    def spread_into(self, regions: Iterable[Region]) -> set[fx.Node]:
        """What the squares are made from that is cheaper to make again than to save."""
        found = set(self.attention_masks)
        readers = [*found, *(each for region in regions for each in region.squares)]
        while readers:
            reader = readers.pop()
            for each in reader.all_input_nodes:
                if each in self._spread and each not in found and each not in _factors(reader):
                    found.add(each)
                    readers.append(each)
        return found

    def _visit(self, node: fx.Node) -> None:
        operands = [each for each in node.all_input_nodes if _tensors(each)]
        mask = node.kwargs.get("attn_mask")
        if isinstance(mask, fx.Node) and mask in self._spread:
            self.attention_masks.add(mask)
        if not self._is_fused(node):
            self._keep(operands)
        elif factors := _factors(node):
            self._visit_product(node, factors, [each for each in operands if each not in factors])
        elif any(each in self._region for each in operands):
            self._visit_reader(node, operands)
        elif (sources := self._spread_from(node, operands)) is not None:
            if _is_view(node) or not any(_elements(each) > _elements(node) for each in operands):
                self._spread[node] = sources
            elif self._pays(node, sources, max(map(_elements, operands)) // _elements(node)):
                self._join(node, [], _elements(node))

    def _visit_product(self, node: fx.Node, factors: list[fx.Node], addends: list[fx.Node]) -> None:
        for each in factors:
            if self._is_spread_square(each, [node, *(x for x in factors if x is not each)]):
                self._join(each, [], _elements(each))
        squares = [each for each in factors if each in self._region]
        is_generated = self._is_generated(node, factors)
        if len(squares) == 1 and is_generated:
            self._region[squares[0]].ends.append(node)
        else:
            self._keep(squares)
        depth = traced_value(traced(factors[0]).shape[-1])
        if is_generated and self._pays(node, factors, depth):
            self._join(node, addends, _elements(node))
        else:
            self._keep(addends)

    def _is_spread_square(self, factor: fx.Node, others: list[fx.Node]) -> bool:
        """Made with no product, as the scores `a[:, None] + b` of graph attention are."""
        if factor not in self._spread or factor in self._region:
            return False
        sources = [each for each in self._spread[factor] if _tensors(each)[0].dtype != torch.bool]
        return _is_huge(factor) and self._pays(factor, [*sources, *others], depth=1)

    def _visit_reader(self, node: fx.Node, operands: list[fx.Node]) -> None:
        squares = [each for each in operands if each in self._region]
        size = min(self._region[each].size for each in squares)
        # A slice of a square is still one, but its diagonal is not.
        least = max(min(size, *map(_elements, squares)), size // 16)
        are_large = [_count(each.shape) >= least for each in _tensors(node)]
        if node.target is torch.ops.aten.cat.default and not _is_huge(node):
            self._keep(squares)  # A chain computes every piece at every column.
        elif all(are_large) or _is_view(node):
            self._join(node, operands, size)
        elif any(are_large):  # A norm: backward would have to find its statistics again.
            self._keep(squares)
        else:
            for each in squares:
                self._region[each].ends.append(node)

    def _join(self, node: fx.Node, operands: list[fx.Node], size: int) -> None:
        """Makes one region of `node` and the regions of its operands."""
        regions = dict.fromkeys(self._region[each] for each in operands if each in self._region)
        region, *others = sorted(regions, key=lambda each: -len(each.squares)) or [Region(size)]
        for other in others:
            region.squares += other.squares
            region.ends += other.ends
            region.is_kept |= other.is_kept
            self._region.update(dict.fromkeys(other.squares, region))
        region.size = min(region.size, size)
        region.squares.append(node)
        self._region[node] = region
        region.is_kept |= has_checkpoint_policy(node) or any(
            self._takes_as_much_to_save(each, size) for each in operands
        )

    def _keep(self, nodes: Iterable[fx.Node]) -> None:
        for each in nodes:
            if each in self._region:
                self._region[each].is_kept = True

    def _takes_as_much_to_save(self, operand: fx.Node, size: int) -> bool:
        """As a layer's result does, when a low-rank product is added to it."""
        return (
            operand not in self._region
            and operand not in self._spread
            and _elements(operand) >= size
            and _tensors(operand)[0].dtype != torch.bool
            and self._survey.aliasing.owner[operand].op == "call_function"
        )

    def _spread_from(self, node: fx.Node, operands: list[fx.Node]) -> frozenset[fx.Node] | None:
        """The smaller tensors that a formula for `node` would read, if it would read no other."""
        sources: frozenset[fx.Node] = frozenset()
        for each in operands:
            if each in self._spread:
                sources |= self._spread[each]
            elif _elements(each) < _elements(node) or _widens_a_mask(node, each):
                sources |= {each}
            else:
                return None
        return sources

    def _pays(self, node: fx.Node, operands: Iterable[fx.Node], depth: int) -> bool:
        """Whether to compute this product twice: it is cheap, or its result is huge."""
        result = _tensors(node)[0]
        target = self._survey.targets[result.device]
        shapes = [result.shape, *(_tensors(each)[0].shape for each in operands)]
        if isinstance(target, CpuTarget):
            if depth > _SHALLOW:
                size, *others = map(_count, shapes)
                return size * result.itemsize >= HUGE_BYTES and size >= SQUARE_RATIO * sum(others)
        elif depth > target.costs.chained_depth:
            return False
        # A symbolic side may grow, as the planner assumes too. A symbolic depth seldom does.
        sides = {
            expression_of(n): max(traced_value(n), typical(self._survey.sizes.size(n)))
            for n in result.shape
            if not isinstance(n, int)
        }
        size, *others = (
            math.prod(sides.get(expression_of(n), traced_value(n)) for n in each) for each in shapes
        )
        return size >= (_BATCHED_RATIO if result.dim() > 2 else SQUARE_RATIO) * sum(others)

    def _is_fused(self, node: fx.Node) -> bool:
        return bool(_is_view(node) or find_rule(*_name_and_overload(node))) and all(
            x.device in self._survey.targets
            and not self._survey.objection_to(x)
            and _count(x.shape)
            for each in (node, *node.all_input_nodes)
            for x in _tensors(each)
        )

    def _is_generated(self, node: fx.Node, factors: list[fx.Node]) -> bool:
        name, a, size = _name_and_overload(node)[0], traced(factors[0]), self._survey.sizes.size
        if name == "_cdist_forward":
            return True
        columns = traced(node).shape[-1] if traced(factors[1]).dim() > 1 else 1
        *batch, rows, depth = map(size, a.shape)
        # The other side of a product with a square meets an operand that is never loaded.
        sides = zip((size(columns), rows), factors, strict=True)
        met = tuple(side for side, factor in sides if factor in self._region)
        dimensions = Dimensions(product(batch), rows, size(columns), depth, met)
        target = self._survey.product_targets.get(a.device)
        reason = reason_for_library_distances if name in _DISTANCES else reason_for_library
        return reason(dimensions, a.dtype, target) is None


def _name_and_overload(node: fx.Node) -> list[str]:
    op = node.target
    is_aten = isinstance(op, OpOverload) and memory.is_aten(node)
    return op.__name__.split(".") if is_aten else ["", ""]  # type: ignore[union-attr]


def _factors(node: fx.Node) -> list[Any]:
    where = _FACTORS.get(_name_and_overload(node)[0])
    return list(node.args[where]) if where else []


def _is_view(node: fx.Node) -> bool:
    return node.target is operator.getitem or memory.is_view(node)


def _widens_a_mask(node: fx.Node, operand: fx.Node) -> bool:
    is_mask = [_tensors(each)[0].dtype == torch.bool for each in (operand, node)]
    return is_mask == [True, False] and _elements(operand) == _elements(node)


def _tensors(node: fx.Node) -> list[Tensor]:
    return [each for each in as_list(traced(node)) if isinstance(each, Tensor)]


def _count(shape: Iterable[Any]) -> int:
    """As traced. It is 0 if a size depends on data."""
    return math.prod(traced_value(n) or 0 for n in shape)


def _elements(node: fx.Node) -> int:
    return max(_count(each.shape) for each in _tensors(node))


def _is_huge(node: fx.Node) -> bool:
    return _elements(node) * _tensors(node)[0].itemsize >= HUGE_BYTES
