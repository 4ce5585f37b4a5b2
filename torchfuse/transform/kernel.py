"""The module that stands for one kernel in a fused graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from torchfuse.codegen.unit import Code
from torchfuse.errors import TorchfuseError
from torchfuse.frontend.builder import whole
from torchfuse.fusion.subgraph import Subgraph
from torchfuse.host.steps import Launch
from torchfuse.ir.graph import Graph, Value, View, Write
from torchfuse.runtime.tensors import allocate, conform, materialize
from torchfuse.runtime.verify import snapshot
from torchfuse.torch_private import are_simply_plain, is_intercepted, reinterpret


def strided_view(base: Tensor, shape: Any, strides: Any, offset: int) -> Tensor:
    """`as_strided`, with an offset from the start of `base`."""
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def _viewed(graph: fx.Graph, base: fx.Node, value: Value, view: View) -> fx.Node:
    if view == whole(value):
        return base
    arguments: Any = base, view.shape, view.strides, view.offset
    return graph.call_function(strided_view, arguments)


class FusedKernel(nn.Module):
    """One partition. `subgraph` takes the same arguments, and `source` compiles alone.

    A user may call it directly, so it checks its operands and allocates its results itself.
    """

    def __init__(
        self, graph: Graph, step: Launch, code: Code, run: Callable[..., None], subgraph: Subgraph
    ) -> None:
        super().__init__()
        partition = step.partition
        self.source, self.name = code.source, code.name
        self._arguments, self._verifier = list(step.arguments), step.verifier
        self._run = run
        self._reference = subgraph
        self._results = [graph.values[name] for name in partition.results]
        self._made = {name: graph.made_with([name]) for name in partition.results}
        needed = [*partition.operands, *(view.base for view in subgraph.inputs.values() if view)]
        needed += [value.overwrites for value in self._results if value.overwrites]
        self.operands = {name: graph.values[name] for name in needed}
        self.subgraph = self._over_operands(graph)

    def _over_operands(self, graph: Graph) -> fx.GraphModule:
        """The partition's ATen ops, as a module that takes the same arguments as `forward`."""
        copy = fx.Graph()
        bases = {name: copy.placeholder(name.replace(".", "_")) for name in self.operands}
        module, inputs = self._reference.module, self._reference.inputs
        copies = {}
        for placeholder, (node, view) in zip(module.graph.nodes, inputs.items(), strict=False):
            if view:
                copies[placeholder] = _viewed(copy, bases[view.base], graph.values[view.base], view)
            elif isinstance(fake := node.meta["val"], Tensor):
                settings: Any = {"dtype": fake.dtype, "device": fake.device}
                copies[placeholder] = copy.call_function(torch.zeros, ([*fake.shape],), settings)
            else:
                copies[placeholder] = bases.get(f"{node.name}.number", node.meta["val"])
        results: Any = copy.graph_copy(module.graph, copies)
        # An op that writes through a view gives that view, and the kernel gives the whole tensor.
        wholes = {v.origin: bases[v.overwrites] for v in self._results if isinstance(v, Write)}
        origins = (origin for origin, _ in self._reference.outputs)
        results = tuple(map(wholes.get, origins, results))
        copy.output(results[0] if len(results) == len(self._results) == 1 else results)
        return fx.GraphModule(nn.Module(), copy)

    def forward(self, *operands: Any) -> Any:
        if is_intercepted():
            raise TorchfuseError(
                f"a tracer or dispatch mode cannot see into kernel {self.name}; "
                "trace its `subgraph`, or the module that was fused"
            )
        values = dict(zip(self.operands, operands, strict=True))
        for name, value in self.operands.items():
            if isinstance(given := values[name], Tensor):
                self._check(given, value)
                plain = given if are_simply_plain([given]) else materialize(given)
                values[name] = conform(plain, value.shape, value.strides, value.dtype)
        for value in self._results:
            if value.overwrites:
                values |= dict.fromkeys(self._made[value.name], values[value.overwrites])
                torch.autograd.graph.increment_version(values[value.name])
            else:
                values[value.name] = allocate(value.shape, value.strides, value.dtype, value.device)
        self._launch(values)
        results = tuple(values[value.name] for value in self._results)
        return results[0] if len(results) == 1 else results

    def _check(self, given: Tensor, value: Value) -> None:
        if (given.shape, given.dtype, given.device) != (value.shape, value.dtype, value.device):
            raise TorchfuseError(
                f"kernel {self.name} was made for {value.signature()} on {value.device}, and got "
                f"{given.dtype}{list(given.shape)} on {given.device}"
            )

    def _launch(self, values: Mapping[str, Any]) -> None:
        def tensor(view: View) -> Tensor:
            return reinterpret(values[view.base], view.shape, view.strides, view.offset)

        def operand(node: fx.Node, view: View | None) -> Any:
            if view:
                return tensor(view)
            if isinstance(fake := node.meta["val"], Tensor):  # Only its shape is used.
                return torch.zeros(fake.shape, dtype=fake.dtype, device=fake.device)
            return values.get(f"{node.name}.number", fake)

        verifier, inputs = self._verifier, self._reference.inputs
        before = [snapshot(operand(*each)) for each in inputs.items()] if verifier else []
        self._run(*(values[name] for name in self._arguments))
        if verifier:
            verifier.compare(before, [tensor(view) for _, view in self._reference.outputs])

    def extra_repr(self) -> str:
        return self.name
