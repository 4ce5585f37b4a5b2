"""Writes a plan as straight-line Python that allocates, launches, calls and frees."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx

from torchfuse import torch_private
from torchfuse.codegen.unit import Code
from torchfuse.frontend.builder import whole
from torchfuse.frontend.memory import is_aten
from torchfuse.frontend.passes import streams
from torchfuse.fusion.plan import FusionPlan, Partition
from torchfuse.ir.graph import Call, External, Graph, Value, View
from torchfuse.ir.layout import Shape
from torchfuse.kernel.build import Kernel
from torchfuse.runtime.launcher import Toolchain, launchers
from torchfuse.runtime.tensors import allocate, conform, materialize
from torchfuse.runtime.unfused import Unfused
from torchfuse.runtime.verify import Verifier
from torchfuse.torch_private import expression_of

_VARIABLE = re.compile(r"\bv\d+_\w+")


@dataclass(frozen=True)
class KernelCall:
    kernel: Kernel
    #: The value for each of the kernel's parameters.
    arguments: Sequence[str]
    verifier: Verifier | None = None


@dataclass(frozen=True)
class Program:
    source: str
    #: What the source names. Each `Kernel` among them stands for its launcher.
    constants: dict[str, Any]
    codes: dict[Kernel, Code]
    toolchains: dict[torch.device, Toolchain]
    #: For a backward graph, whose inputs may turn out not to be plain memory.
    unfused: Unfused | None = None

    def load(self) -> Callable[[list[Any]], Any]:
        """It takes one list of inputs, and empties it so that each is freed after its last use."""
        launch = launchers(self.codes, self.toolchains)
        namespace = {
            n: launch[c] if isinstance(c, Kernel) else c for n, c in self.constants.items()
        }
        namespace |= {"torch": torch, "math": math, "conform": conform, "empty": allocate}
        namespace |= {
            "materialize": materialize,
            "view": torch_private.reinterpret,
            "empty_cpu": torch_private.empty_strided_cpu,
        }
        exec(compile(self.source, "<torchfuse program>", "exec"), namespace)
        run = self.unfused.guard(namespace["run"]) if self.unfused else namespace["run"]
        if any(each is streams.enter_stream for each in self.constants.values()):
            run = streams.leaving_streams(run)
        return torch_private.boxed(run)


def write_program(
    plan: FusionPlan, calls: Mapping[Partition, KernelCall], reused: Mapping[str, str]
) -> tuple[str, dict[str, Any]]:
    """A program's source and constants."""
    writer = _Writer(plan, calls, reused)
    return writer.source(), writer.constants


def _doubtful(graph: Graph) -> set[fx.Node]:
    """The calls whose results need not be plain memory, although they were traced as such."""
    found: set[fx.Node] = set()
    for call in graph.nodes:
        if isinstance(call, Call):
            node = call.origin
            makers = [graph.values[name].origin for name in call.reads]
            tensors = [n for n in node.all_input_nodes if isinstance(n.meta.get("val"), Tensor)]
            if (
                not is_aten(node)
                or "zerotensor" in str(node.target)
                or len(tensors) > len(call.arguments)
                or not found.isdisjoint(makers)
            ):
                found.add(node)
    return found


def _tuple(items: Iterable[object]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


class _Writer:
    """No text of the user's enters the source: what is not a number is bound as a constant."""

    def __init__(
        self, plan: FusionPlan, calls: Mapping[Partition, KernelCall], reused: Mapping[str, str]
    ) -> None:
        self.plan = plan
        self.graph = plan.graph
        self.calls = calls
        self.reused = reused
        self.constants: dict[str, Any] = {}
        self.lines: list[str] = []
        self.values: dict[str, str] = {}
        self.nodes: dict[fx.Node, str] = {}
        #: Under `verify`, copies of the values whose memory has gone to others.
        self.before_reuse: dict[str, str] = {}
        self.doubtful = _doubtful(self.graph)
        self.made_by: dict[str, list[External]] = {}
        for value in self.graph.values.values():
            if isinstance(value, External) and value.call:
                self.made_by.setdefault(value.call, []).append(value)
        self.addressed = {name for partition in plan.partitions for name in partition.operands}
        views = [
            v for unit in plan.units if isinstance(unit, Call) for v in unit.arguments.values()
        ]
        self.addressed.update(view.base for view in views if not self._is_whole(view))
        self.addressed.update(view.base for view in self.graph.outputs.values())

    def source(self) -> str:
        self._inputs()
        for unit in self.plan.units:
            if isinstance(unit, Call):
                self._call(unit)
            elif verifier := self.calls[unit].verifier:
                self._verified_launch(unit, verifier)
            else:
                self._launch(unit)
        self._outputs()
        return "\n    ".join(["def run(inputs):", *self._with_frees()])

    def _with_frees(self) -> Iterable[str]:
        last_use = {
            name: k for k, line in enumerate(self.lines) for name in _VARIABLE.findall(line)
        }
        dying: dict[int, list[str]] = {}
        for name, k in last_use.items():
            dying.setdefault(k, []).append(name)
        for k, line in enumerate(self.lines):
            yield line
            if k in dying and k + 1 < len(self.lines):
                yield f"del {', '.join(dying[k])}"

    def _constant(self, thing: object, hint: str = "") -> str:
        name = f"c{len(self.constants)}_{re.sub(r'[^A-Za-z0-9]', '_', hint)}".rstrip("_")
        self.constants[name] = thing
        return name

    def _assign(self, hint: str, expression: str) -> str:
        name = f"v{len(self.lines)}_{re.sub(r'[^A-Za-z0-9]', '_', hint)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def _inputs(self) -> None:
        graph = self.graph
        placeholders = graph.module.graph.find_nodes(op="placeholder")
        self.nodes.update((node, f"v{k}_input") for k, node in enumerate(placeholders))
        self.lines += f"{_tuple(self.nodes.values())} = inputs", "inputs.clear()"
        for symbol, (node, method, dim) in graph.bindings.items():
            self.lines.append(f"{symbol} = {self.nodes[node]}" + f".{method}{dim}" * bool(method))
        for name, size in graph.symbols.items():
            self.lines.append(f"{name} = {torch_private.python_source(size)}")
        for node in graph.module.graph.find_nodes(op="get_attr"):
            self.nodes[node] = self._constant(attrgetter(node.target)(graph.module))
        # Dynamo guards a forward graph's inputs. A hook may give a saved tensor any layout.
        is_backward = graph.is_backward
        for value in graph.values.values():
            if isinstance(value, External) and not value.call:
                self.values[value.name] = self._argument(value.origin, {})
                if is_backward and value.origin.op == "placeholder":
                    self._conform(value)
                elif torch_private.is_synthetic_base(value.origin):
                    narrowed = self._viewed(value.name, value.shape, value.strides)
                    self.values[value.name] = self._assign(value.name, narrowed)

    def _is_whole(self, view: View) -> bool:
        return view == whole(self.graph.values[view.base])

    def _value(self, name: str) -> str:
        if name not in self.values:  # No kernel makes a tensor that has no elements.
            assert 0 in self.graph.values[name].shape, name
            self._allocate(self.graph.values[name])
        return self.values[name]

    def _viewed(self, name: str, shape: Shape, strides: Shape, offset: object = 0) -> str:
        return f"view({self._value(name)}, {_tuple(shape)}, {_tuple(strides)}, {offset})"

    def _tensor(self, view: View) -> str:
        if self._is_whole(view):
            return self._value(view.base)
        return self._viewed(view.base, view.shape, view.strides, view.offset)

    def _argument(self, argument: Any, views: Mapping[fx.Node, View]) -> str:
        spell = partial(self._argument, views=views)
        match argument:
            case fx.Node() if argument in views:
                return self._tensor(views[argument])
            case fx.Node() if argument in self.nodes:
                return self.nodes[argument]
            case fx.Node():
                return spell(argument.meta["val"])
            case torch.Tensor() if torch_private.is_fake(argument):  # Only its shape is used.
                settings = {"dtype": argument.dtype, "device": argument.device}
                return f"torch.zeros({spell(tuple(argument.shape))}, **{spell(settings)})"
            case torch.SymInt() | torch.SymFloat() | torch.SymBool():
                return f"({torch_private.python_source(expression_of(argument))})"
            case _ if argument is None or type(argument) in (bool, int):
                return repr(argument)
            case list():
                return f"[{', '.join(map(spell, argument))}]"
            case tuple():
                return _tuple(map(spell, argument))
            case dict():
                items = (f"{self._constant(key)}: {spell(each)}" for key, each in argument.items())
                return f"{{{', '.join(items)}}}"
            case slice():
                return f"slice{spell((argument.start, argument.stop, argument.step))}"
        return self._constant(argument)

    def _allocate(self, value: Value) -> None:
        layout = f"{_tuple(value.shape)}, {_tuple(value.strides)}, {value.dtype}"
        if value.device.type == "cpu":
            self.values[value.name] = self._assign(value.name, f"empty_cpu({layout})")
        else:
            device = self._constant(value.device, "device")
            self.values[value.name] = self._assign(value.name, f"empty({layout}, {device})")

    def _conform(self, value: Value) -> None:
        if value.name in self.addressed and not getattr(value, "by_value", False):
            name, shape, strides = (
                self.values[value.name],
                _tuple(value.shape),
                _tuple(value.strides),
            )
            traced = {".stride() !=": strides, ".shape !=": shape, ".dtype is not": value.dtype}
            differs = " or ".join(f"{name}{test} {wanted}" for test, wanted in traced.items())
            conformed = f"conform({name}, {shape}, {strides}, {value.dtype})"
            self.lines.append(f"{name} = {conformed} if {differs} else {name}")

    def _call(self, call: Call) -> None:
        node = call.origin
        arguments = [self._argument(each, call.arguments) for each in node.args]
        if node.kwargs:
            arguments.append(f"**{self._argument(dict(node.kwargs), call.arguments)}")
        target = self._constant(node.target, node.name)
        result = self.nodes[node] = self._assign(node.name, f"{target}({', '.join(arguments)})")
        for value in self.made_by.get(call.name, ()):
            if value.overwrites:
                self.values[value.name] = self._value(value.overwrites)
                continue
            picked = "".join(f"[{k}]" for k in value.position)
            self.values[value.name] = (
                self._assign(value.name, result + picked) if picked else result
            )
            if node in self.doubtful and value.name in self.addressed:
                plain = f"materialize({self.values[value.name]})"
                self.values[value.name] = self._assign(value.name, plain)
            self._conform(value)

    def _verified_launch(self, partition: Partition, verifier: Verifier) -> None:
        inputs, outputs = verifier.subgraph.inputs, verifier.subgraph.outputs
        views = {node: view for node, view in inputs.items() if view}
        checker = self._constant(verifier, "verifier")
        # An op that is spread over kernels is checked whole in each, perhaps from a reused buffer.
        live, self.values = self.values, self.values | self.before_reuse
        kept = self._assign("kept", f"{checker}.keep{self._argument(tuple(inputs), views)}")
        self.values |= live
        for old in (self.reused[name] for name in partition.results if name in self.reused):
            self.before_reuse[old] = self._assign(old, f"{checker}.keep({self._value(old)})[0]")
        self._launch(partition)
        results = _tuple([kept, *(self._tensor(view) for _, view in outputs)])
        self.lines.append(f"{checker}.compare{results}")

    def _launch(self, partition: Partition) -> None:
        for name in partition.results:
            value = self.graph.computed(name)
            if name not in self.reused:
                self._allocate(value)
                continue
            old = self.graph.values[self.reused[name]]
            self.values[name] = self._value(old.name)
            if (old.shape, old.strides) != (value.shape, value.strides):
                self.values[name] = self._assign(
                    name, self._viewed(name, value.shape, value.strides)
                )
        call = self.calls[partition]
        arguments = [*map(self._value, call.arguments), *map(str, call.kernel.symbols)]
        self.lines.append(f"{self._constant(call.kernel, 'kernel')}({', '.join(arguments)})")

    def _outputs(self) -> None:
        returned: set[str] = set()
        for node, view in self.graph.outputs.items():
            tensor = self._tensor(view)
            if tensor in returned and node.op != "placeholder":
                # Two results that eager gives as two tensors must not be one object.
                tensor = self._viewed(view.base, view.shape, view.strides, view.offset)
            returned.add(tensor)
            self.nodes[node] = tensor if tensor.isidentifier() else self._assign(node.name, tensor)
        [output] = self.graph.module.graph.find_nodes(op="output")
        self.lines.append(f"return {self._argument(output.args[0], {})}")
