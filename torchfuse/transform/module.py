"""`fuse`, and the module that it returns."""

from __future__ import annotations

import copy
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial, wraps
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx, nn

from torchfuse.backend import compile_graph
from torchfuse.options import Options
from torchfuse.pipeline import compile_kernels, translate
from torchfuse.torch_private import pytree, share_state
from torchfuse.transform.capture import Capture, Layout, capture, layout_of, state_of
from torchfuse.transform.graph import GraphWriter


def fuse(module: Any, example_inputs: Any, **options: Any) -> fx.GraphModule:
    """A GraphModule that computes `module`, with one generated kernel for each partition.

    It shares the parameters and buffers of `module`, and leaves `module` unchanged. Its graph is
    the forward pass for inputs laid out like `example_inputs`. Any other call, and one that needs
    gradients, is compiled from `module` when it is first made.
    """
    resolved = Options.resolve(options)
    if isinstance(module, torch.export.ExportedProgram):
        module = module.module()
    if isinstance(module, nn.Module):
        # A structure of our own, so that `train` or `to` on the result stays on the result.
        module = copy.deepcopy(module, {id(each): each for each in state_of(module).values()})
    else:
        module = _Function(module)
    given = example_inputs if isinstance(example_inputs, (tuple, list)) else [example_inputs]
    return FusedModule(module, pytree.tree_map(layout_of, tuple(given)), resolved)


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        if not callable(function):
            raise TypeError(f"fuse takes a module or a function, not {type(function).__name__}")
        self.forward = function


class FusedModule(fx.GraphModule):
    def __init__(self, original: nn.Module, examples: tuple[Any, ...], options: Options) -> None:
        dispatch = _Dispatch(original, examples, options)
        traced = capture(original, examples)
        translation = translate(traced.graph, options, donate=False)
        graph = fx.Graph()
        writer = GraphWriter(graph, translation, compile_kernels(translation, options))
        arguments = list(_arguments(graph, dispatch.signature, examples))
        inputs = [*map(graph.get_attr, state_of(original)), *arguments]
        graph.output(_result(writer, traced, writer.write(inputs, taken=original)))
        super().__init__(nn.Module(), fx.Graph(), "FusedModule")
        share_state(self, original)
        for name, attribute in writer.attributes.items():
            setattr(self, name, attribute)
        self.training = original.training
        dispatch.writes = bool(translation.reused)
        self._dispatch = dispatch
        self.graph = graph

    def recompile(self) -> Any:
        code = super().recompile()
        straight = type(self).forward

        @wraps(straight)
        def forward(self: FusedModule, *args: Any, **kwargs: Any) -> Any:
            self._dispatch.original.training = self.training
            return self._dispatch(partial(straight, self), args, kwargs)

        type(self).forward = forward  # type: ignore[method-assign]
        return code

    def __reduce__(self) -> Any:
        """Kernels belong to one process, so a copy is fused afresh, through the cache."""
        dispatch = self._dispatch
        dispatch.original.training = self.training
        return _restore, (dispatch.original, dispatch.examples, asdict(dispatch.options))

    def __deepcopy__(self, memo: dict[int, Any]) -> FusedModule:
        restore, arguments = self.__reduce__()
        return restore(*copy.deepcopy(arguments, memo))

    def __copy__(self) -> FusedModule:
        restore, arguments = self.__reduce__()
        return restore(*arguments)


def _restore(original: nn.Module, examples: tuple[Any, ...], options: dict[str, Any]) -> FusedModule:
    """Pickles name this function and `Layout`: both must stay where they are."""
    return FusedModule(original, examples, Options.resolve(options))


class _Dispatch:
    """Sends a call to the fused graph if it is like the traced one, and else to torch.compile."""

    def __init__(self, original: nn.Module, examples: tuple[Any, ...], options: Options) -> None:
        self.original = original
        self.examples = examples
        self.options = options
        self.signature = inspect.signature(original.forward)
        self.signature.bind(*examples)
        #: Whether the graph writes to its inputs, which must then not overlap.
        self.writes = False
        self._traced = self._describe(examples, {})[0]
        backend = partial(compile_graph, options=asdict(options))
        self._general = torch.compile(original, backend=backend)

    def _describe(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, list[Tensor]]:
        leaves, structure = pytree.tree_flatten((tuple(args), kwargs))
        leaves += chain(self.original.parameters(), self.original.buffers())
        modes = [each.training for each in self.original.modules()]
        modes += [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")]
        # By repr, 1 is not 1.0 or True, and 0.0 is not -0.0.
        keys = [repr(x) if isinstance(x, (int, float)) else layout_of(x) for x in leaves]
        keys = [object() if isinstance(key, Tensor) else key for key in keys]
        return (structure, keys, modes), [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def __call__(self, fused: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if kwargs:
            bound = self.signature.bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        description, tensors = self._describe(args, kwargs)
        if (
            description != self._traced
            or (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))
            or (self.writes and len({t.untyped_storage().data_ptr() for t in tensors}) < len(tensors))
        ):
            return self._general(*args, **kwargs)
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return fused(*args)


def _arguments(
    graph: fx.Graph, signature: inspect.Signature, examples: tuple[Any, ...]
) -> Iterator[fx.Node]:
    """Adds a placeholder for each example, and gives a node for each tensor inside them."""
    names = [p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL]
    names += [f"arg{k}" for k in range(len(names), len(examples))]
    placeholders = [graph.placeholder(name) for name in names[: len(examples)]]
    for placeholder, example in zip(placeholders, examples, strict=True):
        for path, leaf in pytree.tree_flatten_with_path(example)[0]:
            if isinstance(leaf, Layout):
                node = placeholder
                for key in path:
                    pick = getattr if isinstance(key, pytree.GetAttrKey) else operator.getitem
                    node = graph.call_function(pick, (node, *vars(key).values()))
                yield node


def _result(writer: GraphWriter, traced: Capture, outputs: list[fx.Node]) -> Any:
    tensors = iter(outputs)
    leaves = [next(tensors) if leaf is Tensor else leaf for leaf in traced.leaves]
    if _is_builtin(traced.structure):
        return pytree.tree_unflatten(leaves, traced.structure)
    structure = writer.graph.get_attr(writer.attribute("structure", traced.structure))
    return writer.graph.call_function(pytree.tree_unflatten, (leaves, structure))


def _is_builtin(structure: pytree.TreeSpec) -> bool:
    return structure.type in (None, tuple, list, dict) and all(map(_is_builtin, structure.children()))
