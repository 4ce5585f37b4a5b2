"""Traces a module to one functional ATen graph, without running it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch import Tensor, fx

from torchfuse.errors import TorchfuseError
from torchfuse.frontend.passes.decompositions import decompositions
from torchfuse.frontend.passes.resampling import whole_resampling
from torchfuse.torch_private import (
    DATA_DEPENDENT,
    FakeTensorMode,
    aot_function,
    as_compiling,
    is_fake,
    is_plain,
)
from torchfuse.transform.causes import Causes
from torchfuse.transform.contents import Contents, Holder, Layout, build, is_object, layout_of
from torchfuse.transform.outcome import Outcome
from torchfuse.transform.recipe import Recipe
from torchfuse.transform.state import Attributes, state_of


@dataclass(frozen=True)
class Capture:
    #: Takes the module's state and then the tensors among the arguments, and gives tensors.
    graph: fx.GraphModule
    outcome: Outcome
    #: By their entries, the objects that hold no tensor and that the call leaves as they are.
    settings: dict[int, Any]
    attributes: Attributes
    #: An attribute that the call changes, if the next call then computes something else.
    moving: str | None


def capture(recipe: Recipe, examples: Contents) -> Capture:
    call = _Call(recipe, examples)
    attributes = call.attributes
    # Parts that are compiled already must give up their ops. "force_eager" would break `cond`.
    plainly = torch.compiler.set_stance(force_backend="eager")
    with plainly, torch.no_grad(), whole_resampling(), as_compiling():
        with attributes.watching():
            # AOTAutograd runs the code twice, so this is the graph of a second call.
            graph = call.trace(as_first=False)
            if any(map(is_fake, _constants(graph))):
                raise TorchfuseError(_keeps_a_tensor(attributes))
            changed = attributes.changed()
        if changed:
            with attributes.watching():
                first = call.trace(as_first=True)
            changed = changed if _text(first) != _text(graph) else None
    outcome = call.outcome
    if len(graph.graph.output_node().args[0]) != len(outcome.computed):  # type: ignore[arg-type]
        raise TorchfuseError("fuse cannot change an input's shape in place; use torch.compile")
    kept = (n for n, inside in call.tensorless.items() if inside.isdisjoint(outcome.changes))
    return Capture(graph, outcome, {n: examples.things[n] for n in kept}, attributes, changed)


def _keeps_a_tensor(attributes: Attributes) -> str:
    return (
        f"fuse cannot keep a tensor in {attributes.holder_of(is_fake) or 'a variable'} for a later "
        "call; update it in place, or call the module once first if it is made only once, or use "
        "torch.compile"
    )


class _TracedError(Exception):
    """Stops AOTAutograd once it has the graph, before it can run it."""


class _Call:
    """The original on its examples, as a function of its state and of their tensors."""

    outcome: Outcome

    def __init__(self, recipe: Recipe, examples: Contents) -> None:
        self._recipe, self._examples = recipe, examples
        self._state, self._numbers = state_of(recipe.original), examples.numbers_of(Layout)
        given = {examples.name(n): x for n, x in enumerate(examples.things) if torch.is_tensor(x)}
        for name, tensor in (self._state | given).items():
            if not is_plain(tensor):
                raise TorchfuseError(
                    f"fuse takes only plain, dense tensors, and {name} is not one; "
                    "use torch.compile"
                )
        #: The trace gets these themselves, since its code may ask `mode is FAST`.
        self.tensorless = _tensorless_objects(examples)
        self.attributes = Attributes(recipe.original)

    def trace(self, as_first: bool) -> fx.GraphModule:
        def stop(graph: fx.GraphModule, _: Any) -> NoReturn:
            raise _TracedError(graph)

        trace = aot_function(
            partial(self._run, as_first),
            stop,
            decompositions=decompositions(self._recipe.options.fuse_random),
            keep_inference_input_mutations=True,
        )
        try:
            trace(*self._fakes(FakeTensorMode(allow_non_fake_inputs=True)))
        except _TracedError as traced:
            return traced.args[0]
        except TorchfuseError:
            raise
        except (RuntimeError, AssertionError) as error:
            if cause := self._cause_of(error):
                raise TorchfuseError(cause) from error
            raise
        raise AssertionError("AOTAutograd compiled no graph")

    def _fakes(self, mode: FakeTensorMode) -> list[Tensor]:
        layouts: list[Any] = [*map(layout_of, self._state.values())]
        layouts += (self._examples.entries[n] for n in self._numbers)
        with mode:
            return [
                torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=x.device)
                for x in layouts
            ]

    def _run(self, as_first: bool, *tensors: Tensor) -> list[Tensor]:
        recipe, examples = self._recipe, self._examples
        if as_first:
            self.attributes.restore()
        weights = dict(zip(self._state, tensors, strict=False))
        made = {k: examples.things[k] for inside in self.tensorless.values() for k in inside}
        made |= zip(self._numbers, tensors[len(weights) :], strict=True)
        arguments = build(examples.entries, 0, made)
        contents = Contents(arguments)
        try:
            result = torch.func.functional_call(recipe.original, weights, *recipe.split(arguments))
            self.outcome = Outcome.of(contents, result)
        finally:
            contents.undo_changes(len(examples.entries))
        for name, tensor in zip(self._state, tensors, strict=False):
            if weights[name] is not tensor:
                raise TorchfuseError(
                    f"fuse cannot assign to {name}; update it in place, or use torch.compile"
                )
        return [contents.things[k] for k in self.outcome.computed]

    def _cause_of(self, error: Exception) -> str | None:
        if "in tensor_tracker" in str(error):  # Torch 2.11 stops where later ones make a constant.
            return _keeps_a_tensor(self.attributes)
        if torch.__version__ < "2.12" and "Guard failed on the same frame" in str(error):
            return "on torch 2.11, fuse cannot trace a part that is compiled; give it the original"
        fakes = self._fakes(mode := FakeTensorMode(allow_non_fake_inputs=True))
        names = map(self._examples.name, self._numbers)
        causes = Causes(dict(zip(names, fakes[len(self._state) :], strict=True)))
        with suppress(Exception), mode, causes:  # The caller gets `error` in any case.
            self._run(True, *fakes)
        if causes.written is not None:
            name = self.attributes.holder_of(lambda each: each is causes.written)
            return (
                f"fuse cannot write to {name or 'a tensor from outside the call'}; make it an "
                "argument or a buffer of the module that is fused, or use torch.compile"
            )
        if isinstance(error, DATA_DEPENDENT):
            where = f" in {origins}" if (origins := causes.last_arguments()) else ""
            return (
                f"fuse cannot trace past {error}, whose result depends on data{where}; "
                "use torch.compile"
            )
        return None


def _constants(graph: fx.GraphModule) -> list[Any]:
    return [attrgetter(node.target)(graph) for node in graph.graph.find_nodes(op="get_attr")]


def _text(graph: fx.GraphModule) -> str:
    """Equal for two graphs that compute the same, whatever their nodes are named."""
    numbers: Any = {node: (k,) for k, node in enumerate(graph.graph.nodes)}
    nodes = [(n.target, fx.map_arg((n.args, n.kwargs), numbers.get)) for n in numbers]
    return str((nodes, _constants(graph)))


def _tensorless_objects(examples: Contents) -> dict[int, set[int]]:
    """The outermost objects that hold no tensor, each with the entries inside it."""
    objects: dict[int, set[int]] = {}
    for n in examples.numbers_of(Holder):
        if is_object(examples.things[n]) and not any(n in each for each in objects.values()):
            objects[n] = examples.inside(n)
    tensors = examples.numbers_of(Layout)
    return {n: inside for n, inside in objects.items() if inside.isdisjoint(tensors)}
