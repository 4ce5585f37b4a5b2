"""ATen ops: their schemas, and the kernels that tracing runs for them."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any
from unittest import mock

import torch
from torch._higher_order_ops import auto_functionalize
from torch._higher_order_ops.auto_functionalize import try_use_slice
from torch._ops import OpOverload
from torch.fx.operator_schemas import get_signature_for_torch_op

if torch.version.hip:
    # On ROCm `F.batch_norm` is `miopen_batch_norm`, which only this import makes a native one.
    importlib.import_module("torch._inductor.decomposition")
#: The op that raises a `RuntimeError` with a message unless a condition holds.
assert_scalar = torch.ops.aten._assert_scalar.default
#: The same for a tensor of one element. On a GPU it asserts, and does not wait.
assert_async = torch.ops.aten._assert_async.msg


@cache
def parameter_names(op: OpOverload) -> list[str]:
    """As Python knows them, so the first tensor is "input" where the schema says "self"."""
    return [name for each in get_signature_for_torch_op(op) or () for name in each.parameters]


def argument_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def written_arguments(op: OpOverload) -> Iterable[tuple[int, str]]:
    """The position and name of each argument that `op` changes."""
    for position, argument in enumerate(op._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield position, argument.name


def returns_alias(op: OpOverload) -> bool:
    return any(result.alias_info is not None for result in op._schema.returns)


def is_composite(op: OpOverload) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


@contextmanager
def python_kernels(changes: Mapping[OpOverload, Mapping[str, Any]]) -> Iterator[None]:
    """Inside it, tracing runs those kernels for those ops and dispatch keys. None removes one."""
    before = {op: dict(op.py_kernels) for op in changes}

    def install(op: OpOverload, kernels: Mapping[Any, Any]) -> None:
        op.py_kernels.clear()
        op.py_kernels.update({key: each for key, each in kernels.items() if each is not None})
        op._dispatch_cache.clear()

    try:
        for op, named in changes.items():
            install(op, before[op] | {getattr(torch.DispatchKey, k): f for k, f in named.items()})
        yield
    finally:
        for op, kernels in before.items():
            install(op, kernels)


def exact_slices() -> AbstractContextManager[Any]:
    """For tracing a custom op that writes to a slice. Torch counts the slice's start from that of
    the storage, and then applies it to the base, which may itself start later.
    """

    def from_its_base(base: torch.Tensor, view: torch.Tensor) -> tuple[int, Any, Any] | None:
        if (found := try_use_slice(base, view)) is None:
            return None
        dim = found[0]
        start = (view.storage_offset() - base.storage_offset()) // view.stride(dim)
        return dim, start, start + view.size(dim)

    return mock.patch.object(auto_functionalize, "try_use_slice", from_its_base)
