"""Writes a plan as an FX graph, with one module for each partition."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from torchfuse.errors import TorchfuseError
from torchfuse.frontend.builder import whole
from torchfuse.fusion.plan import Partition
from torchfuse.fusion.subgraph import Subgraph, subgraphs
from torchfuse.ir.graph import Call, External, Graph, Value, View
from torchfuse.kernel.build import Kernel
from torchfuse.pipeline import Translation
from torchfuse.runtime.tensors import allocate, conform, materialize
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
    """One partition. `subgraph` takes the same arguments, and `source` compiles alone."""

    def __init__(
        self,
        translation: Translation,
        partition: Partition,
        launch: Callable[..., None],
        subgraph: Subgraph,
    ) -> None:
        super().__init__()
        graph = translation.plan.graph
        call = translation.calls[partition]
        code = translation.codes[call.kernel]
        self.source, self.name = code.source, code.name
        self._call = call
        self._run = launch
        self._reference = subgraph
        self._results = [graph.values[name] for name in partition.results]
        needed = [*partition.operands, *(view.base for view in subgraph.inputs.values() if view)]
        needed += [value.overwrites for value in self._results if value.overwrites]
        self.operands = {name: graph.values[name] for name in needed}
        self.subgraph = self._over_operands(graph)

    def _over_operands(self, graph: Graph) -> fx.GraphModule:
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
                values[value.name] = values[value.overwrites]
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

        verifier, inputs = self._call.verifier, self._reference.inputs
        kept = verifier.keep(*map(operand, inputs, inputs.values())) if verifier else []
        self._run(*(values[name] for name in self._call.arguments))
        if verifier:
            verifier.compare(kept, *(tensor(view) for _, view in self._reference.outputs))

    def extra_repr(self) -> str:
        return self.name


class GraphWriter:
    def __init__(
        self,
        graph: fx.Graph,
        translation: Translation,
        launchers: Mapping[Kernel, Callable[..., None]],
    ) -> None:
        self.graph = graph
        self.translation = translation
        self.launchers = launchers
        self.ir = translation.plan.graph
        #: Kernels and constants, by the names that the graph uses for them.
        self.attributes: dict[str, Any] = {}
        self._nodes: dict[fx.Node, Any] = {}
        self._values: dict[str, fx.Node] = {}

    def write(self, inputs: Sequence[fx.Node], taken: Any) -> list[fx.Node]:
        """Gives the outputs. New attributes avoid the names that `taken` has."""
        self._taken = taken
        source = self.ir.module.graph
        self._nodes.update(zip(source.find_nodes(op="placeholder"), inputs, strict=True))
        for node in source.find_nodes(op="get_attr"):
            constant = operator.attrgetter(node.target)(self.ir.module)
            self._nodes[node] = self.graph.get_attr(self.attribute("constant", constant))
        references = subgraphs(self.translation.plan)
        for unit in self.translation.plan.units:
            if isinstance(unit, Call):
                args, kwargs = self._mapped((unit.origin.args, unit.origin.kwargs), unit.arguments)
                node = self.graph.create_node("call_function", unit.origin.target, args, kwargs)
                self._nodes[unit.origin] = node
            else:
                self._launch(unit, references[unit])
        return list(self._mapped(source.find_nodes(op="output")[0].args[0], self.ir.outputs))

    def attribute(self, stem: str, thing: Any) -> str:
        name = f"{stem}_{len(self.attributes)}"
        while hasattr(self._taken, name):
            name += "_"
        self.attributes[name] = thing
        return name

    def _mapped(self, arguments: Any, views: Mapping[fx.Node, View]) -> Any:
        def mapped(node: fx.Node) -> Any:
            if node not in views:
                return self._nodes.get(node, node.meta.get("val"))
            base = self.ir.values[views[node].base]
            return _viewed(self.graph, self._value(base), base, views[node])

        return fx.map_arg(arguments, mapped)

    def _value(self, value: Value) -> fx.Node:
        if value.name not in self._values:
            layout: Any = value.shape, value.strides, value.dtype
            if value.overwrites:
                node = self._value(self.ir.values[value.overwrites])
            elif isinstance(value, External):
                node = self._nodes[value.origin]
                for k in value.position:
                    node = self.graph.call_function(operator.getitem, (node, k))
                if value.call and len(value.shape) > 1:
                    node = self.graph.call_function(conform, (node, *layout))
            else:
                node = self.graph.call_function(allocate, (*layout, value.device))
            self._values[value.name] = node
        return self._values[value.name]

    def _launch(self, partition: Partition, subgraph: Subgraph) -> None:
        launch = self.launchers[self.translation.calls[partition].kernel]
        kernel = FusedKernel(self.translation, partition, launch, subgraph)
        operands = tuple(map(self._value, kernel.operands.values()))
        node = self.graph.create_node("call_module", self.attribute("fused", kernel), operands)
        for k, name in enumerate(partition.results):
            several = len(partition.results) > 1
            self._values[name] = (
                self.graph.call_function(operator.getitem, (node, k)) if several else node
            )
