"""Sends a call to the fused graph if it is like the traced one, and else to torch.compile."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from torchfuse.backend import compile_graph
from torchfuse.errors import TorchfuseError
from torchfuse.reuse import global_settings
from torchfuse.torch_private import has_storage, in_forward_mode_ad, is_intercepted, pytree
from torchfuse.transform.capture import Capture
from torchfuse.transform.contents import Contents, Entry, Holder, Layout, build, layout_of
from torchfuse.transform.recipe import Recipe

log = logging.getLogger(__name__)


class Dispatch:
    def __init__(
        self,
        recipe: Recipe,
        examples: Contents,
        traced: Capture,
        constants: list[Tensor],
        writes: bool,
    ) -> None:
        """The original closes over `constants`. If the graph `writes`, no tensors may overlap."""
        # A copy of the examples, which keeps no tensor alive and which later calls do not change.
        layouts = {n: examples.entries[n] for n in examples.numbers_of(Layout)}
        self._examples = build(examples.entries, 0, layouts | traced.settings)
        args, kwargs = recipe.split(self._examples)
        self.recipe = replace(recipe, examples=args, example_kwargs=kwargs)
        self._constants, self._writes = constants, writes
        self._attributes, self._moving = traced.attributes, traced.moving
        self._entries, self._state = examples.entries, self._state_now()[0]
        #: The traced code may have told these from others that hold the same.
        self._unique = {
            n: x for n, x in traced.settings.items() if x.__class__.__eq__ is object.__eq__
        }
        # Dynamo shares a graph between modules of one class only if their backends are equal.
        options = asdict(recipe.options)
        self._general = torch.compile(recipe.original, backend=compile_graph, options=options)

    def __call__(
        self, fused: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if in_forward_mode_ad():
            raise TorchfuseError("a fused module does not support forward-mode differentiation")
        named = self.recipe.named(args, kwargs)
        if list(named) == list(self._examples):
            args, kwargs = self.recipe.split(named)  # A module from torch.export insists on it.
        if is_intercepted():
            if not torch.jit.is_tracing():  # Its sizes are tensors.
                self._require_traced_sizes(named)
            return self._through_aten(args, kwargs, "a tracer or a dispatch mode must see its ops")
        try:
            contents = Contents(named)
        except TorchfuseError as error:
            return self._compiled(args, kwargs, str(error))
        state, tensors = self._state_now()
        tensors += (each for each in contents.things if isinstance(each, Tensor))
        if difference := self._difference(contents, state):
            self._require_traced_sizes(named)
            if not all(map(has_storage, tensors)):
                return self._through_aten(args, kwargs, "a tensor is batched or sparse")
            return self._compiled(args, kwargs, f"{difference} is not as it was traced")
        if self._moving:
            return self._compiled(args, kwargs, f"it changes {self._moving} for the next one")
        if torch.is_grad_enabled() and any(t.requires_grad for t in tensors):
            return self._compiled(args, kwargs, "it needs gradients")
        if self._writes and _overlap(tensors):
            return self._compiled(args, kwargs, "its tensors share memory")
        if not any(state[-1]):
            return fused(*named.values())
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return fused(*named.values())  # The casts are already in the graph.

    def _compiled(self, args: Sequence[Any], kwargs: dict[str, Any], reason: str) -> Any:
        log.info("this call of a fused module goes through torch.compile: %s", reason)
        return self._general(*args, **kwargs)

    def _through_aten(self, args: Sequence[Any], kwargs: dict[str, Any], reason: str) -> Any:
        log.info("this call of a fused module runs its original: %s", reason)
        return self.recipe.original(*args, **kwargs)

    def _state_now(self) -> tuple[Any, list[Tensor]]:
        """What a trace depends on besides the arguments, and the module's tensors."""
        original = self.recipe.original
        tensors: list[Tensor] = [*original.parameters(), *original.buffers(), *self._constants]
        casts = [
            torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")
        ]
        return ([*map(layout_of, tensors)], global_settings(), casts), tensors

    def _difference(self, contents: Contents, state: Any) -> str | None:
        if contents.entries != self._entries:
            for n, (given, traced) in enumerate(zip(contents.entries, self._entries, strict=False)):
                if _without_parts(given) != _without_parts(traced):
                    return contents.name(n) if n else "the list of arguments"
            return "what the arguments share"
        for n, thing in self._unique.items():
            if contents.things[n] is not thing:
                return contents.name(n)
        if name := self._attributes.changed():
            return f"the attribute {name}"
        return "the module's state, autocast or a torch setting" if state != self._state else None

    def _require_traced_sizes(self, named: dict[str, Any]) -> None:
        if not self.recipe.fixed_sizes:
            return
        pairs = zip(pytree.tree_leaves(self._examples), pytree.tree_leaves(named), strict=False)
        for example, given in pairs:
            if isinstance(example, Layout) and isinstance(given, Tensor):
                traced, found = (f"{x.dtype}{list(x.shape)}" for x in (example, given))
                if traced != found:
                    raise TorchfuseError(
                        f"this graph was traced for {traced} and got {found}; "
                        "trace and fuse it again, or fuse the module that it came from"
                    )


def _without_parts(entry: Entry) -> Entry:
    """The numbers of a holder's parts shift if one of them grows, which is then the difference."""
    return replace(entry, parts=()) if isinstance(entry, Holder) else entry


def _overlap(tensors: list[Tensor]) -> bool:
    addresses = [each.untyped_storage().data_ptr() for each in tensors if each.numel()]
    return len(set(addresses)) < len(addresses)
