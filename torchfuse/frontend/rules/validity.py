"""Only a call that eager accepts may be fused. Any other stays with ATen, which then raises."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torchfuse.frontend.rules import shapes, trial
from torchfuse.frontend.rules.table import Unsupported
from torchfuse.torch_private import (
    OpOverload,
    guard_or_true,
    statically_known_true,
    traced,
    traced_value,
)


def may_decompose(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether eager accepts the call.

    This runs during tracing, so a condition on dynamic sizes becomes a guard. The guard costs no
    recompile, because only a call that eager refuses fails it.
    """
    fits = all(map(guard_or_true, shapes.conditions(op.overloadpacket.__name__, args)))
    return fits and not trial.objection(op, args, kwargs, args[0].device.type != "cpu")


def require(node: fx.Node, name: str, args: Sequence[Any], result: Tensor) -> list[torch.SymBool]:
    """Raises `Unsupported` for a call that eager may refuse.

    Gives the conditions that hold for the traced sizes but are not proven for all, which the
    program must check. `name` and the traced `args` are the rule's: for a `_foreach` op, those of
    one item.
    """
    unproven = []
    for condition in shapes.conditions(name, args, result):
        if not traced_value(condition):
            raise Unsupported("the shapes of its arguments do not fit together")
        if not statically_known_true(condition):
            unproven.append(condition)
    op = node.target
    assert isinstance(op, OpOverload)
    if op.__name__.startswith("_foreach_"):
        pairs = zip(args, node.args, strict=False)
        args = [[one] if isinstance(given, (list, tuple)) else one for one, given in pairs]
    if error := trial.objection(op, args, traced(node.kwargs), result.device.type != "cpu"):
        raise Unsupported(f"eager may refuse its arguments: {error}")
    return unproven
