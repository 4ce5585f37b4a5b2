"""Lowers the `copy_` that ends each write to an input into a value in that input's memory."""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx

from torchfuse.frontend.builder import Builder, whole
from torchfuse.frontend.lower.survey import Survey
from torchfuse.frontend.lower.views import operand_view
from torchfuse.frontend.lower.writes import lower_write
from torchfuse.frontend.memory import written
from torchfuse.frontend.rules.lazy import Lazy
from torchfuse.frontend.rules.table import Unsupported
from torchfuse.ir.graph import Computed, Value, View
from torchfuse.ir.layout import is_injective
from torchfuse.ir.scalar import Load
from torchfuse.torch_private import traced


def lower_copy(node: fx.Node, survey: Survey, builder: Builder) -> View:
    operands: Any = node.args[:2]
    destination = operand_view(operands[0], survey, builder)
    old = builder.value(destination.base)
    survey.require_device(traced(operands[0]))
    if 0 in destination.shape:
        return destination
    if destination != whole(old) or not isinstance(operands[1], fx.Node):
        return lower_write(node, survey, builder)
    source = operand_view(operands[1], survey, builder)
    new = builder.value(source.base)
    if node in survey.barriers:
        raise Unsupported("a custom or higher-order op may have returned what it writes to")
    is_input = old.origin.op == "placeholder" or old.overwrites is not None
    if not (is_input and new.device == old.device):
        raise Unsupported("it writes to a tensor that is no input, or between devices")
    if not is_injective(old.shape, old.strides):
        raise Unsupported("it writes to a tensor that may overlap itself")
    # Where it can, the source is computed straight into the input, and nothing is copied.
    if not (
        isinstance(new, Computed)
        and builder.element(source) is Load(new.name, new.offset, new.dtype)
        and source.shape == new.shape
        and survey.aliasing.is_private(operands[1])
        and not _needs_own_memory(new, survey, builder)
        and builder.can_overwrite(new, old)
        and not _is_written_again(node, survey)
    ):
        new = _copy(node, source, old, builder)
    builder.overwrite(new, old)
    return whole(new)


def _is_written_again(copy: fx.Node, survey: Survey) -> bool:
    """Then a source that lay in the same memory would change under its later readers."""
    owner = survey.aliasing.owner
    later = (user for user in survey.aliasing.users[owner[copy]] if user > copy)
    return any(owner[each] is owner[copy] for user in later for each in written(user))


def _needs_own_memory(value: Computed, survey: Survey, builder: Builder) -> bool:
    """Whether a tensor that is `value` is returned, written, or given to an op that may keep it."""
    origin = value.origin
    tensors = [origin] if isinstance(traced(origin), Tensor) else list(origin.users)
    return builder.is_shared(value.memory) or any(
        not survey.aliasing.is_private(tensor)
        for tensor in tensors
        if getattr(builder.lowered(tensor), "base", None) == value.name
    )


def _copy(node: fx.Node, source: View, old: Value, builder: Builder) -> Computed:
    """The elements of `source`, as a new value that can take the memory of `old`."""
    body = Lazy(source.shape, builder.element(source)).expand(old.shape).to(old.dtype).body
    new = builder.compute(node, old.shape, body, old.strides, old.device)
    if builder.can_overwrite(new, old):
        return new
    # As in `x.copy_(x.t())`, the source is other elements of `old`, so it needs a temporary.
    return builder.compute(node, old.shape, builder.element(whole(new)), old.strides, old.device)
