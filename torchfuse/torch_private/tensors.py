"""Real tensors and their memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_guards = torch._C._dynamo.guards
#: `as_strided` with an offset relative to the tensor's own, and no dispatcher.
reinterpret: Callable[..., torch.Tensor] = _guards._reinterpret_tensor  # type: ignore[attr-defined]
empty_strided_cpu: Callable[..., torch.Tensor] = _guards._empty_strided_cpu  # type: ignore[attr-defined]
#: A number that is equal for two tensors, real or fake, only if they share a storage.
storage_id: Callable[[torch.Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]
#: The address of the first byte of a tensor's storage; 0 if it has none.
storage_address: Callable[[torch.Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]
copy_each = torch._foreach_copy_
_PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))


def has_storage(thing: Any) -> bool:
    return isinstance(thing, torch.Tensor) and torch._C._has_storage(thing)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def storage_at(storage: torch.UntypedStorage) -> Any:
    """Another storage for the same bytes, which does not own them."""
    place = storage.data_ptr(), storage.device, storage.nbytes()
    return torch._C._construct_storage_from_data_pointer(*place)


def has_other_users(tensor: torch.Tensor) -> bool:
    """Whether another tensor shares its storage. The storage's Python object counts as one user."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Autograd's zeros that have no memory."""
    return tensor._is_zerotensor()


def is_wrapped(tensor: torch.Tensor) -> bool:
    """Whether only the dispatcher knows its values: it is batched, sparse or of such a subclass."""
    return (
        not has_storage(tensor)
        or tensor.is_nested
        or torch._is_functional_tensor(tensor)
        or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    )


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory simply holds its values: no subclass, lazy negation or vmap wrapper."""
    return type(tensor) in _PLAIN_TYPES and not (
        is_wrapped(tensor) or tensor.is_neg() or tensor.is_conj() or is_zero_tensor(tensor)
    )


def are_simply_plain(tensors: list[torch.Tensor]) -> bool:
    """A quick test for every call. It also says no to empty tensors and harmless subclasses."""
    try:
        return (
            _PLAIN_TYPES.issuperset(map(type, tensors))
            and all(map(storage_address, tensors))
            and not any(map(torch.Tensor.is_neg, tensors))
        )
    except RuntimeError:  # One has no storage to ask about.
        return False
