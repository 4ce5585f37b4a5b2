"""Every view op is lowered alike: to new strides and a new offset into the same value."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from torchfuse.frontend.builder import Builder
from torchfuse.frontend.lower.survey import Survey, as_list
from torchfuse.frontend.rules.table import Unsupported
from torchfuse.ir.graph import Computed, View
from torchfuse.torch_private import traced


def operand_view(operand: Any, survey: Survey, builder: Builder) -> View:
    """Raises `Unsupported` if the operand is no value of the IR, which keeps its user with ATen."""
    view = builder.view_of(operand)
    if view is None:
        raise Unsupported(survey.objection_to(traced(operand)) or "an operand is opaque")
    return view


def lower_view(node: fx.Node, survey: Survey, builder: Builder) -> list[View | None]:
    return [_view(node, result, survey, builder) for result in as_list(traced(node))]


def _view(node: fx.Node, result: Any, survey: Survey, builder: Builder) -> View:
    source, operand = operand_view(node.args[0], survey, builder), traced(node.args[0])
    survey.require_tensor(result)
    distance = survey.sizes.distance(operand, result)
    base = builder.value(source.base)
    # Given an offset, `as_strided` counts from the start of the storage. We know where that is
    # only for memory that we allocate.
    is_absolute = node.target is torch.ops.aten.as_strided.default and len(node.args) > 3
    is_ours = isinstance(base, Computed) and base.overwrites is None
    if distance is None or result.dtype != operand.dtype or (is_absolute and not is_ours):
        raise Unsupported("it views storage rather than elements")
    return View(source.base, *survey.sizes.layout(result), source.offset + distance)
