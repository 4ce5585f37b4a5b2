"""Finds the argument or attribute that a trace failed on, by running the call again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchfuse.torch_private import (
    TorchDispatchMode,
    has_storage,
    is_fake,
    pytree,
    returns_alias,
    written_arguments,
)


class Causes(TorchDispatchMode):
    """Follows each storage of a call on fake tensors back to where it comes from."""

    def __init__(self, arguments: Mapping[str, Tensor]) -> None:
        super().__init__()
        #: A real tensor that the call wrote to, and so one that was no input of the trace.
        self.written: Tensor | None = None
        self._names = {x.untyped_storage(): {name} for name, x in arguments.items()}
        self._last: set[str] = set()
        self._viewed: dict[Any, Tensor] = {}

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._last = {name for s in _storages((args, kwargs)) for name in self._names.get(s, ())}
        for k, name in written_arguments(op):
            for real in self._real_behind(args[k] if k < len(args) else kwargs.get(name)):
                self.written = real
                raise RuntimeError("stopped, since the write would be real")
        result = op(*args, **kwargs)
        self._names |= dict.fromkeys(_storages(result), self._last)
        if returns_alias(op) and op is not torch.ops.aten.lift_fresh.default:
            for real in self._real_behind(args[0]):
                self._viewed |= dict.fromkeys(_storages(result), real)
        return result

    def last_arguments(self) -> str:
        """Those whose data reached the last op."""
        names = sorted(self._last, key=lambda name: (len(name), name))
        return ", ".join(names[:4]) + ", ..." * (len(names) > 4)

    def _real_behind(self, tree: Any) -> list[Tensor]:
        tensors = filter(has_storage, pytree.tree_leaves(tree))
        found = (self._viewed.get(x.untyped_storage(), x) for x in tensors)
        return [x for x in found if not is_fake(x)]


def _storages(tree: Any) -> list[Any]:
    return [x.untyped_storage() for x in pytree.tree_leaves(tree) if has_storage(x)]
