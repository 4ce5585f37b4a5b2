"""Sends a call to the fused graph if it is like the traced one, and else to torch.compile."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from torchfuse.backend import compile_graph
from torchfuse.errors import TorchfuseError
from torchfuse.options import Options
from torchfuse.torch_private import has_storage, in_forward_mode_ad, is_intercepted, pytree
from torchfuse.transform.capture import Layout, layout_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recipe:
    """All that a fused module is made from."""

    original: nn.Module
    #: With a `Layout` for each tensor.
    examples: tuple[Any, ...]
    options: Options
    #: Whether `original` is itself a trace, which may have the examples' sizes built in.
    fixed_sizes: bool


class Dispatch:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.signature = inspect.signature(recipe.original.forward)
        self.signature.bind(*recipe.examples)
        #: Whether the graph writes to its inputs, which must then not overlap.
        self.writes = False
        #: Tensors that the original closes over.
        self.constants: list[Tensor] = []
        self._traced = self._describe(recipe.examples, {})[0]
        backend = partial(compile_graph, options=asdict(recipe.options))
        self._general = torch.compile(recipe.original, backend=backend)

    def __call__(
        self, fused: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if in_forward_mode_ad():
            raise TorchfuseError("a fused module does not support forward-mode differentiation")
        if is_intercepted():
            return self._through_aten(args, kwargs, "a tracer or a dispatch mode must see its ops")
        if kwargs:
            bound = self.signature.bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        description, tensors = self._describe(args, kwargs)
        if description != self._traced:
            if self.recipe.fixed_sizes:
                self._require_traced_sizes(args)
            if not all(map(has_storage, tensors)):
                return self._through_aten(args, kwargs, "a tensor is batched or sparse")
        if (
            description != self._traced
            or (
                torch.is_grad_enabled()
                and any(each.requires_grad for each in tensors + self.constants)
            )
            or (
                self.writes
                and len({t.untyped_storage().data_ptr() for t in tensors}) < len(tensors)
            )
        ):
            return self._general(*args, **kwargs)
        if not any(description[-1]):
            return fused(*args)
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return fused(*args)  # The casts are already in the graph.

    def _through_aten(self, args: Sequence[Any], kwargs: dict[str, Any], reason: str) -> Any:
        if self.recipe.fixed_sizes and not torch.jit.is_tracing():  # jit.trace's sizes are tensors.
            self._require_traced_sizes(args)
        log.info("this call of a fused module runs its original: %s", reason)
        return self.recipe.original(*args, **kwargs)

    def _describe(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, list[Tensor]]:
        original = self.recipe.original
        leaves, structure = pytree.tree_flatten((tuple(args), kwargs))
        leaves += chain(original.parameters(), original.buffers())
        modes = [each.training for each in original.modules()]
        casts = [
            torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")
        ]
        # Numbers are compared by repr, which tells 1 from 1.0 and True, and 0.0 from -0.0.
        keys = [repr(x) if isinstance(x, (int, float)) else layout_of(x) for x in leaves]
        # A tensor that is not plain has no layout, and gets a key that equals no other.
        keys = [object() if isinstance(key, Tensor) else key for key in keys]
        return (structure, keys, modes, casts), [x for x in leaves if isinstance(x, Tensor)]

    def _require_traced_sizes(self, args: Sequence[Any]) -> None:
        pairs = zip(
            pytree.tree_leaves(self.recipe.examples), pytree.tree_leaves(args), strict=False
        )
        for example, given in pairs:
            if isinstance(example, Layout) and isinstance(given, Tensor):
                traced, found = (f"{x.dtype}{list(x.shape)}" for x in (example, given))
                if traced != found:
                    raise TorchfuseError(
                        f"this graph was traced for {traced} and got {found}; "
                        "trace and fuse it again, or fuse the module that it came from"
                    )
