"""Walks an ATen graph, and makes of each node a view, formulas, or a call that stays with ATen."""

from __future__ import annotations

import operator
import re
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from torchfuse.frontend import memory as aliasing
from torchfuse.frontend.builder import Builder, whole
from torchfuse.frontend.passes import streams
from torchfuse.frontend.rules.lazy import Lazy
from torchfuse.frontend.rules.table import RULES, Rule, Site, Unsupported
from torchfuse.frontend.rules.validity import Validity
from torchfuse.frontend.sizes import SYMBOLIC, Sizes, is_strided
from torchfuse.ir.dtypes import NAMES
from torchfuse.ir.graph import Call, Computed, External, Graph, View
from torchfuse.ir.layout import contiguous_strides, coordinates, is_dense, is_injective, offset_at
from torchfuse.ir.scalar import Load, const
from torchfuse.torch_private import OpOverload

aten = torch.ops.aten

MAX_RANK = 16
#: Dynamo and AOTAutograd put these in graphs; other prims differ from their ATen namesakes.
_PRIMS = ("convert_element_type", "fma")
_LIBRARY_OPS = re.compile("mm$|convolution|attention")
_NUMBERS = (bool, int, float, *SYMBOLIC)
_ALLOCATIONS = """
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided
""".split()


def lower(module: fx.GraphModule, devices: Collection[torch.device]) -> Graph:
    """`devices` are those that we generate kernels for. The module's graph may be changed."""
    aliasing.scatter_in_place(module.graph)
    streams.make_explicit(module)
    lowering = _Lowering(Graph(module), devices)
    for node in module.graph.nodes:
        lowering.visit(node)
    lowering.builder.remove_dead_values()
    lowering.graph.nodes[:0] = lowering.validity.assertions()
    faults = list(lowering.graph.faults())
    assert not faults, faults
    return lowering.graph


def find_rule(name: str, overload: str) -> Rule | None:
    return RULES.get(f"{name}.{overload}") or RULES.get(name)


def _traced(argument: Any) -> Any:
    return fx.map_arg(argument, lambda node: node.meta.get("val"))


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (list, tuple)) else [result]


class _Lowering:
    def __init__(self, graph: Graph, devices: Collection[torch.device]) -> None:
        self.graph = graph
        self.devices = devices
        self.builder = Builder(graph)
        self.sizes = Sizes(graph)
        self.validity = Validity()
        self.aliasing = aliasing.Aliasing(graph.module.graph)
        # These ops can tell where in its storage a tensor starts.
        self.storage_shows = any("as_strided" in str(n.target) for n in graph.module.graph.nodes)
        self.barriers = {
            node
            for node in graph.module.graph.nodes
            if streams.is_barrier(node) or self.aliasing.writes_unseen(node)
        }
        #: Calls with several results.
        self.tuples: dict[fx.Node, str] = {}

    def visit(self, node: fx.Node) -> None:
        lowered, result = self.graph.lowered, node.meta.get("val")
        whole_tuple: Any = next(iter(node.all_input_nodes), None)
        if node.op == "output":
            self.graph.outputs.update(self._views_of(node))
        elif node.op in ("placeholder", "get_attr"):
            self.graph.shared_memory.add(node.name)
            lowered[node] = self._external(node, result, node.name, None)
        elif node.target is operator.getitem and isinstance(lowered.get(whole_tuple), list):
            lowered[node] = lowered[whole_tuple][node.args[1]]
            if lowered[node] is None and whole_tuple in self.tuples:
                self._call(node, None)
        elif isinstance(result, _NUMBERS) and self.sizes.knows(result):
            return  # It follows from the sizes of the inputs.
        else:
            try:
                lowered[node] = self._lower(node, result)
            except Unsupported as refusal:
                self._call(node, None if _moves_no_data(node) else str(refusal))

    def _lower(self, node: fx.Node, result: Any) -> Any:
        op = node.target
        if not (isinstance(op, OpOverload) and aliasing.is_aten(node)):
            raise Unsupported("it is a custom or higher-order op")
        if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.__name__:
            raise Unsupported("random numbers come from eager's generator")
        if aliasing.is_view(node):
            views: list[View | None] = [self._view(node, each) for each in _as_list(result)]
            return views if isinstance(result, (list, tuple)) else views[0]
        if op is aten.copy_.default:
            return self._copy_in_place(node)
        name, overload = op.__name__.split(".")
        if aliasing.written(node):
            raise Unsupported("it writes in place")
        if name.startswith("_foreach_"):
            return self._for_each(node, name.removeprefix("_foreach_"), result)
        rule = find_rule(name, overload)
        if rule is None or (op.namespace == "prims") != (name in _PRIMS):
            is_library = _LIBRARY_OPS.search(name)
            raise Unsupported(
                "it has a tuned library kernel" if is_library else "there is no rule for it"
            )
        views = self._apply(node, name, rule, node.args, _as_list(result))
        return views if isinstance(result, (list, tuple)) else views[0]

    def _fault_of(self, tensor: Any) -> str | None:
        if not isinstance(tensor, Tensor):
            return "it works on something other than tensors"
        if not is_strided(tensor) or tensor.is_neg():
            return "a tensor is sparse, nested or lazily negated"
        if tensor.dtype not in NAMES:
            return f"a tensor is of {tensor.dtype}"
        if not self.sizes.knows(*tensor.shape, *tensor.stride()):
            return "a shape depends on data"
        if tensor.dim() > MAX_RANK:
            return f"a tensor has more than {MAX_RANK} dimensions"
        return None

    def _require(self, tensor: Any) -> None:
        if fault := self._fault_of(tensor):
            raise Unsupported(fault)

    def _require_device(self, result: Tensor) -> None:
        if result.device not in self.devices:
            raise Unsupported(f"it runs on {result.device}, which is not the target")
        if result.device.type == "cpu" and not result.dim() and len(self.devices) > 1:
            raise Unsupported("it is arithmetic on a host scalar")

    def _view_of(self, node: Any) -> View:
        view = self.graph.lowered.get(node)
        if not isinstance(view, View):
            raise Unsupported(self._fault_of(_traced(node)) or "an operand is opaque")
        return self.builder.current(view)

    def _views_of(self, node: fx.Node) -> dict[fx.Node, View]:
        lowered = self.graph.lowered
        known = [each for each in node.all_input_nodes if isinstance(lowered.get(each), View)]
        return {each: self._view_of(each) for each in known}

    def _view(self, node: fx.Node, result: Any) -> View:
        """Every view op is the same to us: new strides and a new offset into the same value."""
        source, traced = self._view_of(node.args[0]), _traced(node.args[0])
        self._require(result)
        distance = self.sizes.distance(traced, result)
        base = self.graph.values[source.base]
        fresh = isinstance(base, Computed) and base.overwrites is None
        absolute = node.target is aten.as_strided.default and len(node.args) > 3
        if distance is None or result.dtype != traced.dtype or (absolute and not fresh):
            raise Unsupported("it views storage rather than elements")
        return View(source.base, *self.sizes.layout(result), source.offset + distance)

    def _operand(self, device: torch.device, node: fx.Node) -> Any:
        traced = node.meta.get("val")
        if isinstance(traced, _NUMBERS):
            if not isinstance(traced, SYMBOLIC):
                return traced
            if isinstance(traced, torch.SymInt) and self.sizes.knows(traced):
                return self.sizes.size(traced)
            if isinstance(traced, torch.SymInt):
                raise Unsupported("a size depends on data")
            return self.builder.read(self._number(node, traced))
        view = self._view_of(node)
        base = self.graph.values[view.base]
        host_scalar = base.device.type == "cpu" and isinstance(base, External) and not base.shape
        if base.device != device and not host_scalar:
            raise Unsupported("it moves data between devices")
        return self.builder.read(view)

    def _number(self, node: fx.Node, traced: Any) -> View:
        name = f"{node.name}.number"
        if name not in self.graph.values:
            is_call = node.op == "call_function" and not self.sizes.knows(traced)
            self.graph.values[name] = External(
                name=name,
                dtype=torch.float64 if isinstance(traced, torch.SymFloat) else torch.bool,
                device=torch.device("cpu"),
                shape=(),
                strides=(),
                origin=node,
                memory=name,
                call=node.name + ".call" if is_call else None,
                by_value=True,
            )
        return whole(self.graph.values[name])

    def _apply(
        self, node: fx.Node, name: str, rule: Rule, args: Any, results: list[Any]
    ) -> list[View | None]:
        wanted = [result for result in results if result is not None]
        for result in wanted:
            self._require(result)
            self._require_device(result)
            self._require_own_layout(result)
        if node.kwargs.get("pin_memory") or not wanted:
            raise Unsupported("its result is pinned, or is nothing")
        first, device = wanted[0], wanted[0].device
        operands, named = fx.map_arg((args, node.kwargs), partial(self._operand, device))
        assumed = self.validity.require(node, name, _traced(args), first)

        def keep(x: Lazy) -> Lazy:
            value = self.builder.compute(node, x, contiguous_strides(x.shape), device)
            return self.builder.read(whole(value))

        formulas: list[Any] = [None] * len(results)
        if any(0 not in self.sizes.layout(result)[0] for result in wanted):
            site = Site(self.sizes.layout(first)[0], first.dtype, device, _traced(args), keep)
            formulas = _as_list(rule(site, *operands, **named))
        self.validity.assumed.update(assumed)
        return [
            None if result is None else self._result(node, formula, result)
            for formula, result in zip(formulas, results, strict=True)
        ]

    def _require_own_layout(self, result: Tensor) -> None:
        layout = self.sizes.layout(result)
        if 0 in layout[0]:
            return
        plain = is_dense(*layout) and str(result.storage_offset()) == "0"
        if not (plain or (is_injective(*layout) and not self.storage_shows)):
            raise Unsupported("its result keeps the gaps or overlaps of its input")

    def _result(self, node: fx.Node, formula: Lazy | None, traced: Tensor) -> View:
        shape, strides = self.sizes.layout(traced)
        if 0 in shape or formula is None:
            assert 0 in shape, node
            formula = Lazy(shape, const(0, traced.dtype))
        formula = formula.to(traced.dtype).expand(shape)
        body = formula.body
        if isinstance(body, Load) and body.offset == offset_at(coordinates(shape), strides):
            source = self.graph.values[body.buffer]
            if source.device == traced.device and self._may_share(node, source, shape):
                return View(source.name, shape, strides)
        return whole(self.builder.compute(node, formula, strides, traced.device))

    def _may_share(self, node: fx.Node, source: Any, shape: Any) -> bool:
        """Whether a copy of `source` can be `source` itself."""
        if source.origin is node:
            same_size = [n for n in source.shape if n != 1] == [n for n in shape if n != 1]
            return isinstance(source, Computed) and same_size
        return (
            isinstance(node.meta["val"], Tensor)
            and self.aliasing.is_private(node)
            and self.aliasing.owner[source.origin] not in self.aliasing.written
            and not (source.overwrites or getattr(source, "by_value", False))
            and not self.storage_shows
            and not self.barriers  # Past one, the source may have been written.
        )

    def _for_each(self, node: fx.Node, name: str, results: Any) -> list[View | None]:
        """A `_foreach` op is its plain op once for each tensor; horizontal fusion rejoins them."""
        overload = str(node.target).rpartition(".")[2]
        if name in ("addcmul", "addcdiv") and overload == "Tensor":
            raise Unsupported("its scalars are packed in a tensor")
        by_number = overload in ("Scalar", "ScalarList")
        plain = {"pow": "Tensor_Scalar" if by_number else "Tensor_Tensor", "max": "default"}
        name = {"norm": "linalg_vector_norm"}.get(name, name)
        rule = find_rule(name, plain.get(name, ""))
        if rule is None or not isinstance(results, (list, tuple)):
            raise Unsupported("there is no rule for it")
        views = []
        for k, result in enumerate(results):
            args = tuple(arg[k] if isinstance(arg, (list, tuple)) else arg for arg in node.args)
            # A norm's third argument is its dtype here, which the result shows anyway.
            views += self._apply(
                node, name, rule, args[:2] if name.endswith("norm") else args, [result]
            )
        return views

    def _copy_in_place(self, node: fx.Node) -> View:
        target, source = self._view_of(node.args[0]), self._view_of(node.args[1])
        old, new = self.graph.values[target.base], self.graph.values[source.base]
        self._require_device(_traced(node.args[0]))
        if 0 in target.shape:
            return target
        if node in self.barriers:
            raise Unsupported("a custom or higher-order op may have returned what it writes to")
        is_input = old.origin.op == "placeholder" or old.overwrites is not None
        if not (is_input and target == whole(old) and new.device == old.device):
            raise Unsupported("it writes to part of a tensor, or between devices")
        if not is_injective(old.shape, old.strides):
            raise Unsupported("it writes to a tensor that may overlap itself")
        if (
            isinstance(new, Computed)
            and self.builder.read(source).body is Load(new.name, new.offset, new.dtype)
            and source.shape == new.shape
            and self.aliasing.is_private(node.args[1])  # type: ignore[arg-type]
            and not self._may_be_held(new)
            and self.builder.can_overwrite(new, old)
        ):
            self.builder.overwrite(new, old)
            return whole(new)
        return whole(self.builder.copy_into(node, old, source))

    def _may_be_held(self, value: Computed) -> bool:
        origin = value.origin
        makers = [origin] if isinstance(origin.meta["val"], Tensor) else list(origin.users)
        return value.memory in self.graph.shared_memory or any(
            not self.aliasing.is_private(maker)
            for maker in makers
            if getattr(self.graph.lowered.get(maker), "base", None) == value.name
        )

    def _memory_of(self, node: fx.Node) -> str:
        while node not in self.graph.lowered or not isinstance(self.graph.lowered[node], View):
            if (source := aliasing.aliased(node)) is None:
                return node.name
            node = source
        return self.graph.values[self._view_of(node).base].memory

    def _call(self, node: fx.Node, reason: str | None) -> None:
        call = Call(
            name=node.name + ".call", origin=node, arguments=self._views_of(node), reason=reason
        )
        memories = [self._memory_of(each) for each in node.all_input_nodes]
        self.builder.append(call, memories)
        if node in self.barriers:
            self.builder.make_barrier(call)
        source = aliasing.aliased(node)
        if source or not aliasing.is_aten(node):
            self.graph.shared_memory.update(memories)
        for each in aliasing.written(node):
            self.builder.record_write(call, self._memory_of(each))
            if each in call.arguments and call.arguments[each] == self._view_of(each):
                self.builder.written_by(call, self.graph.values[call.arguments[each].base])
        result, memory = node.meta.get("val"), self._memory_of(source) if source else None
        if isinstance(result, (list, tuple)):
            self.tuples[node] = call.name
            self.graph.lowered[node] = [
                self._external(node, each, memory, call, (k,)) for k, each in enumerate(result)
            ]
        else:
            self.graph.lowered[node] = self._external(node, result, memory, call)

    def _external(
        self,
        node: fx.Node,
        traced: Any,
        memory: str | None,
        call: Call | None,
        position: tuple[int, ...] = (),
    ) -> View | None:
        if self._fault_of(traced):
            return None
        name = self.builder.fresh_name(node)
        shape, strides = self.sizes.layout(traced)
        if not aliasing.is_aten(node):
            self.graph.shared_memory.add(memory or name)
        return self.builder.add_external(
            External(
                name=name,
                dtype=traced.dtype,
                device=traced.device,
                shape=shape,
                strides=strides,
                origin=node,
                memory=memory or name,
                call=call.name if call else None,
                position=position,
            )
        )


def _moves_no_data(node: fx.Node) -> bool:
    """Views, allocations, assertions, waits and arithmetic on sizes are not worth reporting."""
    if streams.is_barrier(node):
        return True
    if not isinstance(node.target, OpOverload):
        return node.target is operator.getitem or isinstance(node.meta.get("val"), _NUMBERS)
    name = node.target.overloadpacket.__name__
    return aliasing.is_view(node) or name in _ALLOCATIONS or name.startswith(("sym_", "_assert"))
