"""What tracing records on an FX node, and the same for nodes that we add."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree


def traced(argument: Any) -> Any:
    """`argument`, with each FX node in it replaced by its result in the traced call.

    A result is a fake tensor, a number, a list of those, or None if torch recorded none.
    """
    return torch.fx.map_arg(argument, lambda node: node.meta.get("val"))


def set_traced(node: torch.fx.Node, result: Any) -> None:
    node.meta["val"] = result
    node.meta.pop("tensor_meta", None)


def fake_call(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs an op on traced tensors as tracing does, so that symbolic sizes stay symbolic."""
    with enable_python_dispatcher():
        return op(*args, **kwargs)


def traced_in_format(x: Any, layout: torch.memory_format) -> Any:
    with x.fake_mode:
        return fake_call(torch.ops.aten.clone.default, x, memory_format=layout)


def trace_again(function: Callable[..., Any], values: list[Any]) -> torch.fx.GraphModule:
    """The ATen graph of `function`, for values of an earlier trace that start with a tensor."""

    def cast(x: Any, dtype: Any = None, **_: Any) -> Any:
        """`vmap` casts plain numbers with an op that is declared for tensors only."""
        is_tensor = isinstance(x, torch.Tensor)
        return NotImplemented if is_tensor else torch.scalar_tensor(x, dtype=dtype, device="cpu")

    no_autocast = torch.autocast(values[0].device.type, enabled=False)
    with values[0].fake_mode, enable_python_dispatcher(), torch.no_grad(), no_autocast:
        return make_fx(function, {torch.ops.aten._to_copy.default: cast})(*values)


def annotate_as_clone(node: torch.fx.Node, original: torch.fx.Node) -> None:
    """Gives a new `clone` node the metadata of `original`, with a traced result of its own."""
    with traced(original).fake_mode:
        node.meta = original.meta | {"val": traced(original).clone()}


def call_before(node: torch.fx.Node, op: Any, *args: Any, **kwargs: Any) -> torch.fx.Node:
    """Adds a call that has the source line and the pass of `node`, and its own traced result."""
    with node.graph.inserting_before(node):
        call = node.graph.call_function(op, args, kwargs)
    tensors = (x for x in pytree.tree_leaves(traced((node, args))) if isinstance(x, torch.Tensor))
    with next(tensors).fake_mode:  # type: ignore[attr-defined]
        result = fake_call(op, *traced(args), **kwargs)
    like = call.all_input_nodes[0] if node.op == "output" else node
    call.meta = {k: v for k, v in like.meta.items() if k != "tensor_meta"} | {"val": result}
    return call


def has_unknown_size(node: torch.fx.Node) -> bool:
    """Whether it makes a size or a number that tracing could not know."""
    return bool(node.meta.get("unbacked_bindings"))


def is_flex_attention(node: torch.fx.Node) -> bool:
    return isinstance(node.target, HigherOrderOperator) and node.target.name() == "flex_attention"


def is_sync_wrapper(node: torch.fx.Node) -> bool:
    """Whether it is the `control_deps` node that torch puts around a wait or an event."""
    return node.op == "call_function" and getattr(node.target, "__name__", "") == "control_deps"


def stream_of(node: torch.fx.Node) -> int | None:
    """The index of the stream that a node was put on; None for the caller's own."""
    return (node.meta.get("custom") or {}).get("stream")


def put_on_stream(node: torch.fx.Node, index: int | None) -> None:
    # New dictionaries: the forward and backward graphs share the old ones.
    node.meta = node.meta | {"custom": (node.meta.get("custom") or {}) | {"stream": index}}
