"""Adds values and calls to a graph, and keeps reads and writes of one memory in order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import fx

from torchfuse.frontend.rules.lazy import Lazy
from torchfuse.ir.graph import Call, Computed, External, Graph, Value, View
from torchfuse.ir.layout import Shape, coordinates, is_injective, offset_at
from torchfuse.ir.scalar import Load


def whole(value: Value) -> View:
    return View(value.name, value.shape, value.strides)


class Builder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._position: dict[str, int] = {}
        self._successor: dict[str, str] = {}
        self._readers: dict[str, list[str]] = defaultdict(list)
        self._last_write: dict[str, str] = {}
        self._barrier: Call | None = None

    def fresh_name(self, origin: fx.Node) -> str:
        name, count = origin.name, 0
        while name in self.graph.values or name in self._position:
            count += 1
            name = f"{origin.name}.{count}"
        return name

    def current(self, view: View) -> View:
        """A view made before a write sees what was written."""
        while view.base in self._successor:
            view = replace(view, base=self._successor[view.base])
        return view

    def read(self, view: View) -> Lazy:
        offset = offset_at(coordinates(view.shape), view.strides) + view.offset
        return Lazy(view.shape, Load(view.base, offset, self.graph.values[view.base].dtype))

    def add_external(self, value: External) -> View:
        self.graph.values[value.name] = value
        return whole(value)

    def written_by(self, call: Call, old: Value) -> None:
        """What a call leaves in the memory of `old` is a new value."""
        new = External(
            name=self.fresh_name(call.origin),
            dtype=old.dtype,
            device=old.device,
            shape=old.shape,
            strides=old.strides,
            origin=call.origin,
            overwrites=old.name,
            memory=old.memory,
            call=call.name,
        )
        self.graph.values[new.name] = new
        self._successor[old.name] = new.name

    def compute(self, origin: fx.Node, x: Lazy, strides: Shape, device: torch.device) -> Computed:
        name = self.fresh_name(origin)
        value = Computed(
            name=name,
            dtype=x.dtype,
            device=device,
            shape=x.shape,
            strides=strides,
            origin=origin,
            memory=name,
            body=x.body,
        )
        self.graph.values[name] = value
        self.append(value)
        return value

    def append(self, node: Computed | Call, memories: Iterable[str] = ()) -> None:
        """`memories` are those it reads through tensors that are not values."""
        for memory in {self.graph.values[name].memory for name in node.reads}.union(memories):
            self._readers[memory].append(node.name)
            if memory in self._last_write:
                node.after += (self._last_write[memory],)
        if self._barrier:
            node.after += (self._barrier.name,)
        self._position[node.name] = len(self.graph.nodes)
        self.graph.nodes.append(node)

    def make_barrier(self, call: Call) -> None:
        """All that was added before `call` runs before it, and all that is added later after it."""
        start = self._position[self._barrier.name] if self._barrier else 0
        call.after += tuple(node.name for node in self.graph.nodes[start:-1])
        call.is_barrier = True
        self._barrier = call

    def record_write(self, node: Computed | Call, memory: str) -> None:
        earlier = [*self._readers.pop(memory, []), self._last_write.get(memory, node.name)]
        node.after += tuple(name for name in earlier if name != node.name)
        self._last_write[memory] = node.name

    def can_overwrite(self, value: Computed, old: Value) -> bool:
        """Whether `value` can be computed straight into the memory of `old`."""
        position = self._position[value.name]
        touching = [*self._readers[old.memory], self._last_write.get(old.memory, value.name)]
        if self._barrier:
            touching.append(self._barrier.name)
        own_element = Load(old.name, value.offset, old.dtype)
        return (
            (value.dtype, value.device, value.shape) == (old.dtype, old.device, old.shape)
            and value.offset == old.offset
            and value.overwrites is None
            and all(self._position[name] <= position for name in touching)
            and all(
                load is own_element or self.graph.values[load.buffer].memory != old.memory
                for load in value.loads
            )
        )

    def overwrite(self, value: Computed, old: Value) -> None:
        self.record_write(value, old.memory)
        self._readers[old.memory] = self._readers.pop(value.memory, [])
        value.overwrites, value.memory = old.name, old.memory
        self._successor[old.name] = value.name

    def copy_into(self, origin: fx.Node, old: Value, source: View) -> Computed:
        assert is_injective(old.shape, old.strides)
        new = self.read(source).expand(old.shape).to(old.dtype)
        value = self.compute(origin, new, old.strides, old.device)
        if not self.can_overwrite(value, old):  # It reads other elements of what it writes.
            value = self.compute(origin, self.read(whole(value)), old.strides, old.device)
        self.overwrite(value, old)
        return value

    def remove_dead_values(self) -> None:
        graph = self.graph
        live = {view.base for view in graph.outputs.values()}
        kept = []
        for node in reversed(graph.nodes):
            if isinstance(node, Call) or node.overwrites or node.name in live:
                live.update(node.reads)
                kept.append(node)
            else:
                del graph.values[node.name]
        graph.nodes[:] = reversed(kept)
        names = {node.name for node in kept}
        for node in kept:
            node.after = tuple(name for name in node.after if name in names)
