"""The insides of `nn.Module`, and of a module from `torch.export`."""

from __future__ import annotations

import copy
from typing import Any

import torch


def share_state(module: torch.nn.Module, owner: torch.nn.Module) -> None:
    """Make the parameters, buffers and children of `owner` those of `module` too, for good."""
    for table in ("_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(module)[table] = getattr(owner, table)
    module._modules.update(owner._modules)


def tensor_tables(module: torch.nn.Module) -> tuple[Any, ...]:
    return module._parameters, module._buffers


def call_with_hooks(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """`module(...)`, which FX's tracer allows only for a submodule of what it traces."""
    return module._call_impl(*args, **kwargs)


def without_export_guards(module: torch.nn.Module) -> torch.nn.Module:
    """The input checks of a module from torch.export are closures, which do not pickle."""
    if not (isinstance(module, torch.fx.GraphModule) and hasattr(module, "_guards_fn")):
        return module
    graph = copy.deepcopy(module.graph)
    graph._tracer_cls = None  # Unpickling would try to make one, with no arguments.
    for node in graph.find_nodes(op="call_module", target="_guards_fn"):
        graph.erase_node(node)
    return torch.fx.GraphModule(module, graph)
