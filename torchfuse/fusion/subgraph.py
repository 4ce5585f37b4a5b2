"""The ATen ops behind a partition, as an FX graph that eager can run."""

from __future__ import annotations

import operator
from dataclasses import dataclass

import torch
from torch import fx

from torchfuse.fusion.plan import FusionPlan, Partition
from torchfuse.ir.graph import Call, View


@dataclass(frozen=True)
class Subgraph:
    """An op that is spread over several kernels stands whole in the subgraph of each."""

    module: fx.GraphModule
    #: The node behind each placeholder, and where that is in memory. It is nowhere if it is a
    #: number, or a later result of which only the shape is used, as by `zeros_like`.
    inputs: dict[fx.Node, View | None]
    #: For each output, the op and the result of the partition that should equal it.
    outputs: list[tuple[fx.Node, View]]


def subgraphs(plan: FusionPlan) -> dict[Partition, Subgraph]:
    graph = plan.graph
    in_memory = {value.name for value in graph.inputs}
    in_memory.update(name for name, value in graph.values.items() if 0 in value.shape)
    called = {unit.origin for unit in plan.units if isinstance(unit, Call)}
    order = {node: k for k, node in enumerate(graph.module.graph.nodes)}
    found = {}
    for partition in plan.units:
        if isinstance(partition, Call):
            in_memory.update(value.name for value in graph.results_of(partition))
            continue
        roots = list(dict.fromkeys(graph.values[name].origin for name in partition.results))
        inputs: dict[fx.Node, View | None] = {}
        ops, stack = set(roots), list(roots)
        while stack:
            for node in stack.pop().all_input_nodes:
                view = graph.lowered.get(node)
                if isinstance(view, View) and view.base in in_memory:
                    inputs[node] = view
                elif view is None or node in called:
                    inputs[node] = None
                elif node not in ops:
                    ops.add(node)
                    stack.append(node)
        inputs = {node: inputs[node] for node in sorted(inputs.keys() - ops, key=order.__getitem__)}
        found[partition] = _copied(plan, partition, inputs, sorted(ops, key=order.__getitem__))
        in_memory.update(graph.made_with(partition.results))
    return found


def _copied(
    plan: FusionPlan, partition: Partition, inputs: dict[fx.Node, View | None], ops: list[fx.Node]
) -> Subgraph:
    copy = fx.Graph()
    copies = {node: copy.placeholder(node.name) for node in inputs}
    for node in ops:
        copies[node] = copy.node_copy(node, copies.__getitem__)
        copies[node].meta = {}  # Fake tensors can be neither copied nor pickled.
    outputs, returned = [], []
    for name in partition.results:
        origin = plan.graph.values[name].origin
        lowered = plan.graph.lowered[origin]
        for k, view in enumerate(lowered if isinstance(lowered, list) else [lowered]):
            if view and view.base in plan.graph.made_with([name]):
                outputs.append((origin, view))
                returned.append(copies[origin])
                if isinstance(lowered, list):
                    returned[-1] = copy.call_function(operator.getitem, (returned[-1], k))
                break
    copy.output(tuple(returned))
    return Subgraph(fx.GraphModule(torch.nn.Module(), copy), inputs, outputs)
