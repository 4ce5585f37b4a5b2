"""Turns torch's notes about streams into calls, which no work may cross.

Torch notes each node's stream in its metadata, and wraps each wait or event in a `control_deps`
node that passes live tensors through, and so hides which memory they are.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from itertools import groupby
from operator import attrgetter, getitem
from typing import Any

import torch
from torch import Tensor, fx

from torchfuse.frontend.memory import Aliasing
from torchfuse.torch_private import external_object, is_sync_wrapper, stream_of, traced


class _Entered(threading.local):
    def __init__(self) -> None:
        self.streams: list[torch.Stream] = []


_entered = _Entered()


def enter_stream(index: int) -> None:
    stream = external_object(index)
    stream.__enter__()
    _entered.streams.append(stream)


def leave_stream() -> None:
    _entered.streams.pop().__exit__(None, None, None)


def used_on_current_stream(*tensors: Tensor) -> None:
    """We free a tensor sooner than eager does, perhaps while this stream has yet to read it."""
    for tensor in tensors:
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))


def leaving_streams(run: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """`run`, which gives the caller its own stream back even if it raises."""

    def guarded(inputs: list[Any]) -> Any:
        depth = len(_entered.streams)
        try:
            return run(inputs)
        finally:
            while len(_entered.streams) > depth:
                leave_stream()

    return guarded


def is_sync(node: fx.Node) -> bool:
    """Whether it is a wait or an event. The text matches in Dynamo's graph and AOTAutograd's."""
    return node.op == "call_function" and str(node.target).startswith("streams.")


def is_barrier(node: fx.Node) -> bool:
    return is_sync(node) or node.target in (enter_stream, leave_stream, used_on_current_stream)


def uses_streams(graph: fx.Graph) -> bool:
    return any(is_sync(n) or is_sync_wrapper(n) or stream_of(n) is not None for n in graph.nodes)


def make_explicit(module: fx.GraphModule) -> None:
    if uses_streams(module.graph):
        unwrap_syncs(module)
        _write_inputs_early(module.graph)
        _insert_switches(module.graph)


def unwrap_syncs(module: fx.GraphModule) -> None:
    """Puts each wrapped op back in the graph. Program order then says all that the wrapper did."""
    graph = module.graph
    # Last first, because a wrapper names earlier ones among its dependencies.
    for wrapper in reversed([node for node in graph.nodes if is_sync_wrapper(node)]):
        _, attribute, *operands = wrapper.args
        inner = attrgetter(attribute.target)(module).graph
        given = dict(zip(inner.find_nodes(op="placeholder"), operands, strict=True))
        with graph.inserting_before(wrapper):
            result: Any = graph.graph_copy(inner, given)
        if isinstance(result, fx.Node):
            wrapper.replace_all_uses_with(result)
        for user in list(wrapper.users):
            assert user.target is getitem, user
            user.replace_all_uses_with(result[user.args[1]])
            graph.erase_node(user)
        graph.erase_node(wrapper)
        if not attribute.users:
            graph.erase_node(attribute)


def _write_inputs_early(graph: fx.Graph) -> None:
    """Moves each write to an input back up, to just after the last node that it must follow.

    Tracing puts these writes at the graph's end, past the waits that were meant to follow them.
    """
    aliasing = Aliasing(graph)
    for copy in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        target, source = copy.args[:2]
        earlier = [each for each in aliasing.users[aliasing.owner[target]] if each < copy]
        last = max([source, *earlier])
        if last.op != "placeholder":
            last.append(copy)


def _insert_switches(graph: fx.Graph) -> None:
    streams: dict[fx.Node, int | None] = {}
    current = None
    for node in graph.nodes:
        if node.op == "output":
            streams[node] = None
        elif node.target is getitem:  # Picking a result does no work, and allocates nothing.
            streams[node] = streams.get(node.args[0])
        elif node.op == "call_function" and not is_sync(node):
            streams[node] = stream_of(node)
    owner = Aliasing(graph).owner
    working = [node for node in streams if node.target is not getitem]
    for stream, group in groupby(working, streams.__getitem__):
        nodes = list(group)
        made_elsewhere = {
            operand: None
            for node in nodes
            for operand in node.all_input_nodes
            if operand < nodes[0] and streams.get(owner[operand]) != stream
            if isinstance(traced(operand), Tensor)
        }
        with graph.inserting_before(nodes[0]):
            if current is not None:
                graph.call_function(leave_stream)
            if stream is not None:
                graph.call_function(enter_stream, (stream,))
            if made_elsewhere:
                graph.call_function(used_on_current_stream, tuple(made_elsewhere))
        current = stream
