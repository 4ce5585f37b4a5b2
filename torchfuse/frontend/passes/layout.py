"""Keeps activations channels-last between convolutions.

A convolution's result is laid out anew, and so is what ops that take any layout make of it. Every
other reader gets a copy with the traced strides, so views, outputs and gradients are as in eager.
The copies are cheap formulas, which fuse with their neighbours.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from torchfuse.frontend import memory
from torchfuse.frontend.passes import streams
from torchfuse.frontend.rules.library import Filtering, reason_for_library_convolution
from torchfuse.frontend.sizes import is_strided
from torchfuse.ir.dtypes import NAMES
from torchfuse.targets import GpuTarget, Target
from torchfuse.torch_private import (
    call_before,
    pytree,
    set_traced,
    statically_known_true,
    traced,
    traced_in_format,
)

aten = torch.ops.aten

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_FORWARD, _BACKWARD = aten.convolution.default, aten.convolution_backward.default
#: Beside the pointwise ops, these give the same values in any layout, and make new tensors.
_TAKES_ANY_LAYOUT = re.compile(
    r"^_?(adaptive_)?(max|avg)_pool[23]d|^(reflection|replication|constant)_pad|upsample|batch_norm"
    r"|^(cat|mean|sum|amax|_to_copy|_prelu_kernel)$"
    r"|^(threshold|hardtanh|hardswish|hardsigmoid|silu|gelu|leaky_relu|elu|mish)(_backward)?$"
)
#: What a size that changes between calls is taken to be.
_TYPICAL_SIZE = 32


def lay_out(graph: fx.Graph, targets: Mapping[torch.device, Target], fuse_products: bool) -> None:
    convolutions = [each for each in graph.nodes if each.target in (_FORWARD, _BACKWARD)]
    if not convolutions or streams.uses_streams(graph):
        return
    layout, forward = _Layout(), sum(each.target is _FORWARD for each in convolutions)
    for node in [*graph.nodes]:
        target = node in convolutions and targets.get(traced(node.args[0]).device)
        if isinstance(target, GpuTarget) and not _is_generated(node, target, fuse_products):
            _take_out_bias(node)
    for node in [*graph.nodes]:
        target = node in convolutions and targets.get(traced(node.args[0]).device)
        if target and _pays(node, target, fuse_products, forward):
            layout.convert(node, _is_generated(node, target, fuse_products))
        elif any(each in layout.changed for each in node.all_input_nodes):
            layout.follow(node)


def _filtering(node: fx.Node) -> Filtering:
    def typical(size: Any) -> Any:
        return _TYPICAL_SIZE if isinstance(size, torch.SymInt) else size

    _, weight, _, *rest = traced(node.args[node.target is _BACKWARD :])
    result = traced(node if node.target is _FORWARD else node.args[0])
    sizes = pytree.tree_map(typical, (tuple(result.shape), tuple(weight.shape), rest))
    return Filtering.of(sizes[0], sizes[1], weight.dtype, sizes[2][:6], rest[6] if rest[6:] else ())


def _is_generated(node: fx.Node, target: Target, fuse_products: bool) -> bool:
    return not reason_for_library_convolution(_filtering(node), target, fuse_products)


def _pays(node: fx.Node, target: Target, fuse_products: bool, convolutions: int) -> bool:
    x, weight = traced(node.args[node.target is _BACKWARD :][:2])
    if x.dim() not in _FORMATS or not all(map(_can_change, (x, weight))) or convolutions < 2:
        return False
    if _is_generated(node, target, fuse_products):
        return True
    if isinstance(target, GpuTarget):  # Tensor cores take the channels last.
        precision = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
        return x.itemsize == 2 or (x.itemsize == 4 and precision == "tf32")
    # The weights must then be converted on each call too, which a small image does not repay.
    size = _filtering(node)
    return x.dim() == 4 and size.pixels >= size.depth // 8  # type: ignore[operator]


def _can_change(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in NAMES and is_strided(x)


def _lies_as(x: Tensor, order: list[int]) -> bool:
    """Whether it is dense with those dimensions, from the slowest. It adds no guard."""
    step = 1
    for dim in reversed(order):
        if not statically_known_true(x.shape[dim] == 1):
            if not statically_known_true(x.stride(dim) == step):
                return False
            step = step * x.shape[dim]
    return True


def _is_channels_last(x: Tensor) -> bool:
    return _lies_as(x, [0, *range(2, x.dim()), 1])


def _is_contiguous(x: Tensor) -> bool:
    return _lies_as(x, [*range(x.dim())])


def _take_out_bias(node: fx.Node) -> None:
    """A GPU's library makes a pass of its own for the bias, and another for its gradient."""
    rank = traced(node.args[0]).dim()
    if node.target is _FORWARD and (bias := node.args[2]) is not None:
        users, after = [*node.users], node.next
        node.update_arg(2, None)
        with node.graph.inserting_before(after):
            total = node.graph.call_function(aten.add.Tensor)
        total.meta = dict(node.meta)
        total.args = node, call_before(total, aten.view.default, bias, [-1, *[1] * (rank - 2)])
        for user in users:
            user.replace_input_with(node, total)
    elif node.target is _BACKWARD and (wanted := [*node.args[-1]])[2] and any(wanted[:2]):  # type: ignore[misc]
        for pick in [each for each in node.users if each.args[1:] == (2,)]:
            pick.target, pick.args = aten.sum.dim_IntList, (node.args[0], [0, *range(2, rank)])
        node.update_arg(len(node.args) - 1, [*wanted[:2], False])
        node.meta["val"] = (*traced(node)[:2], None)


class _Layout:
    def __init__(self) -> None:
        #: The nodes whose results were traced as contiguous, and are now channels-last.
        self.changed: set[fx.Node] = set()
        self._copies: dict[tuple[fx.Node, torch.memory_format], fx.Node] = {}

    def convert(self, convolution: fx.Node, is_generated: bool) -> None:
        """Our kernels take operands as they lie. The library follows the layout of its own."""
        if not self._can_follow(convolution):
            return self._restore_operands(convolution)
        tensors = convolution.args[: 2 + (convolution.target is _BACKWARD)]
        for k, operand in enumerate(() if is_generated else tensors):
            if not _is_channels_last(x := traced(operand)):
                convolution.update_arg(k, self._copy(operand, _FORMATS[x.dim()], convolution))
        # The gradient of a weight is wanted as the weight lies.
        return self._change(convolution, only_first=is_generated)

    def follow(self, node: fx.Node) -> None:
        if node.target is operator.getitem and isinstance(source := node.args[0], fx.Node):
            old, node.meta["val"] = traced(node), traced(source)[node.args[1]]
            if _can_change(old) and _is_contiguous(old) and not _is_contiguous(traced(node)):
                self.changed.add(node)
        elif node.target is aten.alias.default:  # Autograd puts one on each result that it saves.
            source = node.all_input_nodes[0]
            node.replace_all_uses_with(source, lambda user: user.op != "output")
            if node.users:
                self._restore_operands(node)
            else:
                node.graph.erase_node(node)
        elif _takes_any_layout(node) and self._can_follow(node):
            self._change(node)
        else:
            self._restore_operands(node)

    def _can_follow(self, node: fx.Node) -> bool:
        """Only those layouts can be restored by a copy, also where ATen runs this graph."""
        images = (x for x in _results(node) if isinstance(x, Tensor) and x.dim() > 3)
        return all(
            _can_change(x) and x.dim() in _FORMATS and (_is_contiguous(x) or _is_channels_last(x))
            for x in images
        )

    def _change(self, node: fx.Node, only_first: bool = False) -> None:
        def last(k: int, x: Any) -> Any:
            if (
                not isinstance(x, Tensor)
                or x.dim() < 4
                or _is_channels_last(x)
                or (k and only_first)
            ):
                return x
            self.changed.add(node)
            return traced_in_format(x, _FORMATS[x.dim()])

        results = [last(k, x) for k, x in enumerate(_results(node))]
        set_traced(node, results[0] if isinstance(traced(node), Tensor) else tuple(results))

    def _restore_operands(self, node: fx.Node) -> None:
        for operand in [each for each in node.all_input_nodes if each in self.changed]:
            node.replace_input_with(operand, self._copy(operand, torch.contiguous_format, node))

    def _copy(self, source: Any, layout: torch.memory_format, reader: fx.Node) -> fx.Node:
        if (source, layout) not in self._copies:
            copy = call_before(reader, aten.clone.default, source, memory_format=layout)
            self._copies[source, layout] = copy
        return self._copies[source, layout]


def _results(node: fx.Node) -> list[Any]:
    result = traced(node)
    return [*result] if isinstance(result, (list, tuple)) else [result]


def _takes_any_layout(node: fx.Node) -> bool:
    op: Any = node.target
    if not memory.is_aten(node) or not hasattr(op, "tags") or memory.aliased(node):
        return False
    # A seed gives its numbers in the order of memory.
    if torch.Tag.nondeterministic_seeded in op.tags or node.kwargs.get("memory_format"):
        return False
    if not _TAKES_ANY_LAYOUT.search(name := op.overloadpacket.__name__):
        return torch.Tag.pointwise in op.tags
    # Without a batch, what looks like the channels is a side, and ATen may refuse that layout.
    sides = re.search(r"(\d)d", name)
    return not sides or traced(node.args[0]).dim() == int(sides[1]) + 2
