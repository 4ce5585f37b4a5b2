"""What a module holds: its tensors, and the attributes that a trace builds into its graph."""

from __future__ import annotations

import copy
import operator
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from torchfuse.torch_private import pytree, tensor_tables
from torchfuse.transform.contents import LITERALS, fill

_ABSENT = object()


def state_of(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(), *module.named_buffers()])


def copy_of(module: nn.Module) -> nn.Module:
    """A copy with a mode and settings of its own, and the same parameters and buffers.

    It also shares what cannot be copied, such as a lock, or the weight that pruning computes.
    """
    shared: dict[int, Any] = {id(each): each for each in state_of(module).values()}
    with suppress(RuntimeError, TypeError):
        return copy.deepcopy(module, dict(shared))
    met = shared | {id(each): each for each in module.modules()}
    for value in (value for each in module.modules() for value in vars(each).values()):
        try:
            copy.deepcopy(value, dict(met))
        except (RuntimeError, TypeError):
            shared[id(value)] = value
    return copy.deepcopy(module, shared)


@dataclass
class _Table:
    """A module's attributes, or a list or a dictionary among them."""

    #: For a module's attributes, what goes before their names.
    name: str
    live: Any
    old: Any
    is_attributes: bool
    #: The attributes that the call itself assigns.
    assigned: set[str] = field(default_factory=set)

    def changed_keys(self) -> list[Any]:
        live, old = (
            x if isinstance(x, dict) else dict(enumerate(x)) for x in (self.live, self.old)
        )
        return [k for k in live | old if not _same(live.get(k, _ABSENT), old.get(k, _ABSENT))]


class Attributes:
    """The settings, children and hooks of modules, as they were before a trace."""

    def __init__(self, module: nn.Module) -> None:
        self._paths: dict[nn.Module, str] = {}
        self._tables: list[_Table] = []
        #: For a quick test on each call: a live view of each table, and all that they last held.
        self._views: list[Iterable[Any]] = []
        self._held: list[Any] = []
        self._thread = threading.get_ident()
        #: The graph looks these tensors up on each call, so they may change.
        self._looked_up = {id(table) for each in module.modules() for table in tensor_tables(each)}
        for path, each in module.named_modules():
            self._add(each, f"{path}.".lstrip("."))
        if isinstance(owner := getattr(module.forward, "__self__", None), nn.Module):
            self._add_called(owner, ())

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Adds the other modules that are called inside it, and undoes all changes at its end."""
        try:
            with register_module_forward_pre_hook(self._add_called), warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".* when there are global hooks")  # This one.
                yield
        finally:
            self.restore()

    def restore(self) -> None:
        for table in self._tables:
            if keys := table.changed_keys():
                table.assigned.update(keys if table.is_attributes else ())
                fill(table.live, [*table.old], [*_values(table.old)])

    def changed(self) -> str | None:
        """The name of an attribute that has changed, other than those that the call assigns."""
        now = [*chain.from_iterable(self._views)]
        if len(now) == len(self._held) and all(map(operator.is_, now, self._held)):
            return None
        for table in self._tables:
            for key in () if id(table.live) in self._looked_up else table.changed_keys():
                # Libraries add private marks, as torch.compile does.
                is_mark = table.is_attributes and key.startswith("_") and key not in table.old
                if key not in table.assigned and not is_mark:
                    return table.name + key if table.is_attributes else table.name
        self._held = now
        return None

    def holder_of(self, is_wanted: Callable[[Any], bool]) -> str | None:
        """The name of an attribute that holds such a thing."""
        for module, path in self._paths.items():
            held = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
            for name, value in (*held, *vars(module).items()):
                if any(map(is_wanted, pytree.tree_leaves(value))):
                    return path + name
        return None

    def _add_called(self, module: nn.Module, _: Any) -> None:
        # The hook is global, and another thread's modules are not ours to restore.
        if torch.compiler.is_dynamo_compiling() or threading.get_ident() != self._thread:
            return
        if module not in self._paths:
            for path, each in module.named_modules(prefix=type(module).__name__):
                if each not in self._paths:
                    self._add(each, f"{path}.")

    def _add(self, module: nn.Module, path: str) -> None:
        self._paths[module] = path
        for name, table in {"": vars(module), **vars(module)}.items():
            if type(table) in (dict, OrderedDict, list):
                self._tables.append(_Table(path + name, table, table.copy(), not name))
                self._views.append(_values(table))
                self._held += _values(table)


def _values(table: Any) -> Iterable[Any]:
    return table.values() if isinstance(table, dict) else table


def _same(first: Any, second: Any) -> bool:
    kind = type(first)
    return first is second or (kind is type(second) and kind in LITERALS and first == second)
