"""Only a call that eager accepts may be fused. Any other stays with ATen, which then raises."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_true, statically_known_true

from torchfuse.frontend.rules import shapes, trial
from torchfuse.frontend.rules.table import Unsupported
from torchfuse.frontend.sizes import expression_of
from torchfuse.ir.graph import Call
from torchfuse.torch_private import OpOverload, traced_value

#: By SymPy expression: a condition on dynamic sizes, and the name of an op that needs it.
Assumptions = dict[Any, tuple[torch.SymBool, str]]


def may_decompose(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Tracing is still under way, so a condition becomes a guard. No valid call fails it."""
    fits = all(map(guard_or_true, shapes.conditions(op.overloadpacket.__name__, args)))
    return fits and not trial.objection(op, args, kwargs, args[0].device.type != "cpu")


class Validity:
    def __init__(self) -> None:
        #: What holds for the traced sizes, but is not proven for all. The program checks it first.
        self.assumed: Assumptions = {}

    def require(self, node: fx.Node, name: str, args: Sequence[Any], result: Tensor) -> Assumptions:
        """`name` and the traced `args` are the rule's: for a `_foreach` op, those of one item."""
        assumed = {}
        for condition in shapes.conditions(name, args, result):
            if not traced_value(condition):
                raise Unsupported("the shapes of its arguments do not fit together")
            if not statically_known_true(condition):
                assumed[expression_of(condition)] = condition, name
        op = node.target
        assert isinstance(op, OpOverload)
        if op.__name__.startswith("_foreach_"):
            pairs = zip(args, node.args, strict=False)
            args = [[one] if isinstance(given, (list, tuple)) else one for one, given in pairs]
        kwargs: Any = fx.map_arg(node.kwargs, lambda each: each.meta["val"])
        if error := trial.objection(op, args, kwargs, result.device.type != "cpu"):
            raise Unsupported(f"eager may refuse its arguments: {error}")
        return assumed

    def assertions(self) -> list[Call]:
        """Calls that must run before any kernel. They are no part of the traced graph."""
        calls, apart = [], fx.Graph()
        for k, (condition, name) in enumerate(self.assumed.values()):
            message = f"the shapes of the arguments of {name} do not fit together"
            node = apart.call_function(torch.ops.aten._assert_scalar.default, (condition, message))
            calls.append(Call(name=f"assumption.{k}", origin=node, arguments={}, reason=None))
        return calls
