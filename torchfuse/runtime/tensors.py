"""Makes tensors with exactly the strides that were traced."""

from __future__ import annotations

from typing import Any

import torch

from torchfuse.errors import TorchfuseError


def allocate(shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def conform(tensor: torch.Tensor, shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    """Kernels rely on traced layouts, and ATen's real kernels do not always give them."""
    if tensor.shape != shape:
        raise TorchfuseError(
            f"an op gave a tensor of shape {list(tensor.shape)} where tracing promised "
            f"{list(shape)}; if it is a custom op, correct its fake implementation"
        )
    steps = zip(shape, strides, tensor.stride(), strict=True)
    if tensor.dtype == dtype and (0 in shape or all(n == 1 or a == b for n, a, b in steps)):
        return tensor
    return strided_copy(tensor, strides, dtype)


def strided_copy(tensor: torch.Tensor, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    """A stride of 0 is kept, and that dimension is written once."""
    copy = allocate(tensor.shape, strides, dtype, tensor.device)
    once = tuple(slice(None if stride else 1) for stride in strides)
    copy[once] = tensor[once]
    return copy
