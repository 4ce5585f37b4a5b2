"""`fuse`, and the module that it returns."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, fx, nn

from torchfuse.options import Options
from torchfuse.pipeline import toolchains, translate
from torchfuse.runtime.launcher import launchers
from torchfuse.torch_private import (
    call_with_hooks,
    is_fx_tracing,
    share_state,
    without_export_guards,
)
from torchfuse.transform.boundary import OWN_NAMES, Boundary
from torchfuse.transform.capture import capture
from torchfuse.transform.contents import Contents
from torchfuse.transform.dispatch import Dispatch
from torchfuse.transform.graph import GraphWriter
from torchfuse.transform.recipe import Recipe
from torchfuse.transform.state import copy_of


def fuse(
    module: Any,
    example_inputs: Any = (),
    example_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> fx.GraphModule:
    """A GraphModule that computes `module`, with one generated kernel for each partition.

    It shares the parameters and buffers of `module`, and leaves `module` unchanged. Its graph is
    the forward pass for inputs laid out like the examples. Any other call, and one that needs
    gradients, is compiled from `module` when it is first made.
    """
    resolved = Options.resolve(options)
    if not isinstance(example_kwargs, Mapping | None):
        raise TypeError(f"example_kwargs must be a mapping, not {type(example_kwargs).__name__}")
    if isinstance(module, torch.export.ExportedProgram):
        module = module.module()
    module = copy_of(module) if isinstance(module, nn.Module) else _Function(module)
    given = example_inputs if isinstance(example_inputs, (tuple, list)) else [example_inputs]
    named = dict(example_kwargs or {})
    return FusedModule(Recipe(module, tuple(given), named, resolved, _has_fixed_sizes(module)))


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        if not callable(function):
            raise TypeError(f"fuse takes a module or a function, not {type(function).__name__}")
        self.function = function
        # A builtin has no frame to compile, and a partial of one no signature to take over.
        with suppress(ValueError):
            if not inspect.isbuiltin(function) and inspect.signature(function):
                self.forward = function  # type: ignore[method-assign]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class FusedModule(fx.GraphModule):
    def __init__(self, recipe: Recipe) -> None:
        original, options = recipe.original, recipe.options
        examples = Contents(recipe.named(recipe.examples, recipe.example_kwargs))
        traced = capture(recipe, examples)
        translation = translate(traced.graph, options, donate=False)
        graph = fx.Graph()
        launch = launchers(translation.codes, toolchains(translation, options))
        writer = GraphWriter(graph, translation, launch, owner=original)
        boundary = Boundary(writer, examples)
        graph.output(boundary.result(traced.outcome, writer.write(boundary.inputs(original))))
        super().__init__(nn.Module(), fx.Graph(), "FusedModule")
        self.training, self.graph = original.training, graph
        share_state(self, original)
        for name, attribute in writer.attributes.items():
            setattr(self, name, attribute)
        constants = [x for x in writer.attributes.values() if isinstance(x, Tensor)]
        self._dispatch = Dispatch(recipe, examples, traced, constants, bool(translation.reused))

    def __setattr__(self, name: str, value: Any) -> None:
        """The original gets its mode, its settings and its children from here."""
        if name in OWN_NAMES:
            return object.__setattr__(self, name, value)  # Even if a child has the same name.
        if "_dispatch" in vars(self) and not name.startswith("_"):
            original = self._dispatch.recipe.original
            if name in vars(original) or name in dict(original.named_children()):
                setattr(original, name, value)
        return super().__setattr__(name, value)

    def recompile(self) -> Any:
        code = super().recompile()
        straight = type(self).forward

        @wraps(straight)
        def forward(self: FusedModule, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or is_fx_tracing():
                # A tracer cannot see into a kernel. Nor can it pass torch.export's own hooks.
                original = self._dispatch.recipe.original
                if isinstance(original, fx.GraphModule):
                    return original.forward(*args, **kwargs)
                return call_with_hooks(original, *args, **kwargs)
            return self._dispatch(partial(straight, self), args, kwargs)

        type(self).forward = forward  # type: ignore[method-assign]
        return code

    # Kernels belong to one process, so a copy is fused afresh, through the cache.

    def __copy__(self) -> FusedModule:
        return FusedModule(self._dispatch.recipe)

    def __deepcopy__(self, memo: dict[int, Any]) -> FusedModule:
        return FusedModule(copy.deepcopy(self._dispatch.recipe, memo))

    def __reduce__(self) -> Any:
        recipe = self._dispatch.recipe
        unguarded = without_export_guards(recipe.original)
        fixed_sizes = recipe.fixed_sizes or unguarded is not recipe.original
        settings = asdict(recipe.options), fixed_sizes
        return _restore, (unguarded, recipe.examples, *settings, recipe.example_kwargs)


def _restore(
    original: nn.Module,
    examples: tuple[Any, ...],
    options: dict[str, Any],
    fixed_sizes: bool,
    example_kwargs: dict[str, Any] | None = None,
) -> FusedModule:
    """Pickles name this function, `_Function` and `Layout`: all must stay where they are."""
    resolved = Options.resolve(options)
    return FusedModule(Recipe(original, examples, example_kwargs or {}, resolved, fixed_sizes))


def _has_fixed_sizes(module: nn.Module) -> bool:
    nodes = module.graph.find_nodes(op="placeholder") if isinstance(module, fx.GraphModule) else []
    traced = [value for node in nodes if isinstance(value := node.meta.get("val"), Tensor)]
    return bool(traced) and all(isinstance(n, int) for value in traced for n in value.shape)
