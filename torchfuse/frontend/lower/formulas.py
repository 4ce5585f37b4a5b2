"""Applies an op's rule to its operands, and adds the formulas that it gives as values."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torchfuse.frontend.builder import Builder, whole
from torchfuse.frontend.lower import scatters
from torchfuse.frontend.lower.survey import Survey, as_list
from torchfuse.frontend.lower.views import operand_view
from torchfuse.frontend.rules import validity
from torchfuse.frontend.rules.lazy import Lazy
from torchfuse.frontend.rules.site import Scattered, Site
from torchfuse.frontend.rules.table import Rule, Unsupported, find_rule
from torchfuse.frontend.sizes import NUMBERS, SYMBOLIC
from torchfuse.ir.graph import Computed, External, Value, View
from torchfuse.ir.layout import (
    Shape,
    contiguous_strides,
    coordinates,
    is_dense,
    is_injective,
    offset_at,
)
from torchfuse.ir.scalar import Load, const
from torchfuse.torch_private import OpOverload, traced

#: Dynamo and AOTAutograd put these in graphs; other prims differ from their ATen namesakes.
_PRIMS = ("convert_element_type", "fma")
_LIBRARY_OPS = re.compile("mm$|convolution|attention")


def lower_by_rule(
    node: fx.Node, op: OpOverload, survey: Survey, builder: Builder
) -> list[View | None]:
    name, overload = op.__name__.split(".")
    if name.startswith("_foreach_"):
        return _for_each(node, name.removeprefix("_foreach_"), overload, survey, builder)
    rule = find_rule(name, overload)
    if rule is None or (op.namespace == "prims") != (name in _PRIMS):
        is_library = _LIBRARY_OPS.search(name)
        raise Unsupported(
            "it has a tuned library kernel" if is_library else "there is no rule for it"
        )
    return _apply(node, name, rule, node.args, as_list(traced(node)), survey, builder)


def _for_each(
    node: fx.Node, name: str, overload: str, survey: Survey, builder: Builder
) -> list[View | None]:
    """A `_foreach` op is its plain op once for each tensor; horizontal fusion rejoins them."""
    if name in ("addcmul", "addcdiv") and overload == "Tensor":
        raise Unsupported("its scalars are packed in a tensor")
    by_number = overload in ("Scalar", "ScalarList")
    plain = {"pow": "Tensor_Scalar" if by_number else "Tensor_Tensor", "max": "default"}
    name = {"norm": "linalg_vector_norm"}.get(name, name)
    rule, results = find_rule(name, plain.get(name, "")), traced(node)
    if rule is None or not isinstance(results, (list, tuple)):
        raise Unsupported("there is no rule for it")
    # The third argument of `_foreach_norm` is a dtype, which the rule reads from the result.
    lists = node.args[:2] if name.endswith("norm") else node.args
    views = []
    for k, result in enumerate(results):
        args = tuple(arg[k] if isinstance(arg, (list, tuple)) else arg for arg in lists)
        views += _apply(node, name, rule, args, [result], survey, builder)
    return views


def _apply(
    node: fx.Node,
    name: str,
    rule: Rule,
    args: Any,
    results: Sequence[Any],
    survey: Survey,
    builder: Builder,
) -> list[View | None]:
    wanted = [result for result in results if result is not None]
    for result in wanted:
        survey.require_tensor(result)
        survey.require_device(result)
        _require_own_layout(result, survey)
    if node.kwargs.get("pin_memory") or not wanted:
        raise Unsupported("its result is pinned, or is nothing")
    first, device = wanted[0], wanted[0].device
    operands, named = fx.map_arg(
        (args, node.kwargs), lambda each: operand_of(each, device, survey, builder)
    )
    assumptions = validity.require(node, name, traced(args), first)
    formulas: list[Any] = [None] * len(results)
    if any(0 not in survey.sizes.layout(result)[0] for result in wanted):
        site = site_of(node, args, wanted, survey, builder)
        formulas = as_list(rule(site, *operands, **named))
        add_intermediates(node, site, builder)
    for condition in assumptions:
        builder.assume(condition, f"the shapes of the arguments of {name} do not fit together")
    return [
        None if result is None else _result(node, formula, result, survey, builder)
        for formula, result in zip(formulas, results, strict=True)
    ]


def site_of(
    node: fx.Node, args: Any, results: Sequence[Tensor], survey: Survey, builder: Builder
) -> Site:
    first, device = results[0], results[0].device
    shape, strides = survey.sizes.layout(first)
    return Site(
        shape=shape,
        strides=strides if is_dense(shape, strides) else contiguous_strides(shape),
        dtype=first.dtype,
        device=device,
        traced=traced(args),
        names=builder.unused_names(node),
        product_target=survey.product_targets.get(device),
        value=builder.value,
        dtypes=[result.dtype for result in results],
        target=survey.targets[device],
        node=node,
    )


def add_intermediates(node: fx.Node, site: Site, builder: Builder) -> None:
    for name, x in site.intermediates.items():
        if isinstance(x, Scattered):
            strides = site.strides_for(x.start.shape)
            scatters.into_new_memory(node, x, strides, name, site.device, site.target, builder)
        else:
            builder.compute(node, x.shape, x.body, site.strides_for(x.shape), site.device, name)


def _require_own_layout(result: Tensor, survey: Survey) -> None:
    layout = survey.sizes.layout(result)
    if 0 in layout[0]:
        return
    fills_storage = is_dense(*layout) and str(result.storage_offset()) == "0"
    if not (fills_storage or (is_injective(*layout) and not survey.addresses_storage)):
        raise Unsupported("its result keeps the gaps or overlaps of its input")


def operand_of(node: fx.Node, device: torch.device, survey: Survey, builder: Builder) -> Any:
    """What a rule gets for `node`: a plain number, an index for a size, and otherwise a `Lazy`."""
    operand = traced(node)
    if isinstance(operand, torch.SymInt):
        if not survey.sizes.knows(operand):
            raise Unsupported("a size depends on data")
        return survey.sizes.size(operand)
    if isinstance(operand, SYMBOLIC):
        is_from_call = node.op == "call_function" and not survey.sizes.knows(operand)
        dtype = torch.float64 if isinstance(operand, torch.SymFloat) else torch.bool
        return Lazy((), builder.element(builder.add_number(node, dtype, is_from_call)))
    if isinstance(operand, NUMBERS):
        return operand
    view = operand_view(node, survey, builder)
    base = builder.value(view.base)
    is_host_scalar = base.device.type == "cpu" and isinstance(base, External) and not base.shape
    if base.device != device and not is_host_scalar:
        raise Unsupported("it moves data between devices")
    return Lazy(view.shape, builder.element(view))


def _result(
    node: fx.Node,
    formula: Lazy | Scattered | None,
    result: Tensor,
    survey: Survey,
    builder: Builder,
) -> View:
    shape, strides = survey.sizes.layout(result)
    if isinstance(formula, Scattered):
        name, device = next(builder.unused_names(node)), result.device
        target = survey.targets[device]
        return whole(
            scatters.into_new_memory(node, formula, strides, name, device, target, builder)
        )
    if 0 in shape or formula is None:
        assert 0 in shape, node
        formula = Lazy(shape, const(0, result.dtype))
    body = formula.to(result.dtype).expand(shape).body
    if isinstance(body, Load) and body.offset == offset_at(coordinates(shape), strides):
        source = builder.value(body.buffer)
        if source.device == result.device and _needs_no_copy(node, source, shape, survey):
            return View(source.name, shape, strides)
    return whole(builder.compute(node, shape, body, strides, result.device))


def _needs_no_copy(node: fx.Node, source: Value, shape: Shape, survey: Survey) -> bool:
    """Whether a result of `node` that only copies `source` can be `source` itself."""
    if source.origin is node:
        same_size = [n for n in source.shape if n != 1] == [n for n in shape if n != 1]
        return isinstance(source, Computed) and same_size
    aliasing = survey.aliasing
    return (
        isinstance(traced(node), Tensor)
        and aliasing.is_private(node)
        and aliasing.owner[source.origin] not in aliasing.written
        and not (source.overwrites or getattr(source, "by_value", False))
        and not survey.addresses_storage
        and not survey.barriers  # Another stream or a custom op may write the source at a barrier.
    )
