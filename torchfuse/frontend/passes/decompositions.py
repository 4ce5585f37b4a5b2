"""Ops that are split while AOTAutograd traces, rather than lowered whole by a rule.

Tracing a decomposition costs far more than a rule does, so there are four reasons only: the
partitioner must see inside the op to save less for backward; only a part of it can fuse; torch
traces it wrongly; or the op is rare and torch's own decomposition yields ops that we fuse.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor

from torchfuse.frontend.passes.dropout import dropout, dropout_backward
from torchfuse.frontend.passes.random import random_decompositions
from torchfuse.frontend.rules.validity import may_decompose
from torchfuse.frontend.sizes import is_strided
from torchfuse.ir.dtypes import HALVES, NAMES, math_dtype
from torchfuse.torch_private import (
    OpOverload,
    get_decompositions,
    suggested_format,
    written_arguments,
)

aten = torch.ops.aten

#: These take torch's own decomposition. `detach` is here to be removed: autograd puts one on each
#: result that it saves, and the partitioner would never recompute anything behind it.
BY_TORCH = """
    detach
    nll_loss_forward nll_loss2d_forward binary_cross_entropy_with_logits smooth_l1_loss
    smooth_l1_loss_backward huber_loss huber_loss_backward soft_margin_loss glu glu_backward
    logit_backward pixel_shuffle pixel_unshuffle channel_shuffle rot90
    cudnn_batch_norm_backward miopen_batch_norm_backward
""".split()
_NORMS = (
    aten.native_layer_norm.default,
    aten.native_group_norm.default,
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit.no_stats,
)


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """Backward can then work from the input and two numbers a row, and the result is not stored."""
    if not (x.dim() and x.numel()):
        return NotImplemented
    wide = x.to(math_dtype(x.dtype))
    shifted = wide - wide.amax(dim, keepdim=True)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return (result if half_to_float else result.to(x.dtype)).contiguous()


def _log_softmax_backward(grad: Tensor, y: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    grad, y = (each.to(math_dtype(each.dtype)) for each in (grad, y))
    return (grad - y.exp() * grad.sum(dim, keepdim=True)).to(input_dtype).contiguous()


def _nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    """Compares each class with the target, which fuses. Torch's own scatters into zeros."""
    dim = min(1, x.dim() - 1)
    counted = target != ignore_index
    if reduction == 1:
        grad = grad / total_weight
    if weight is not None:
        grad = grad * weight[torch.where(counted, target, 0).long().reshape(-1)].view_as(target)
    grad = torch.where(counted, -grad, 0)
    if x.dim() == 1:
        grad, target = grad.reshape(()), target.reshape(())
    classes = torch.arange(x.shape[dim], dtype=torch.int32, device=x.device)
    chosen = classes.view(-1, *[1] * (x.dim() - dim - 1)) == target.int().unsqueeze(dim)
    return torch.where(chosen, grad.unsqueeze(dim), 0).contiguous()


def _norm_in_float32(op: OpOverload, x: Tensor, *args: Any) -> Any:
    """For a 16-bit input with float32 parameters, eager on the CPU gives float32 statistics.

    Tracing says that they are 16-bit. Widening the input first makes the two agree.
    """
    mixed = x.dtype in HALVES and any(getattr(a, "dtype", None) == torch.float32 for a in args)
    if not (mixed and x.device.type == "cpu"):
        return NotImplemented
    y, *statistics = op(x.float(), *args)
    return y.to(x.dtype), *statistics


def _group_norm(x: Tensor, *args: Any) -> Any:
    """Eager on the CPU keeps channels last, but torch 2.14 traces the result as contiguous."""
    op, layout = aten.native_group_norm.default, suggested_format(x)
    if layout == torch.contiguous_format or x.device.type != "cpu" or x.is_contiguous():
        return _norm_in_float32(op, x, *args)
    y, *statistics = op(x.contiguous(), *args)
    return y.contiguous(memory_format=layout), *statistics


def _other_dimensions_sum(x: Tensor, dim: int) -> Tensor:
    others = [each for each in range(x.dim()) if each != dim]
    return x.sum(others, keepdim=True) if others else x


def _weight_norm(v: Tensor, gain: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    """Torch's own keeps a float16 norm, and is wrong for a vector."""
    wide = v.to(math_dtype(v.dtype))
    norms = _other_dimensions_sum(wide * wide, dim).sqrt()
    return (wide * (gain / norms)).to(v.dtype), norms


def _weight_norm_backward(
    grad: Tensor, v: Tensor, gain: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    grad, direction = grad.to(norms.dtype), v / norms
    along = _other_dimensions_sum(grad * direction, dim)
    return ((grad - direction * along) * (gain / norms)).to(v.dtype), along.to(gain.dtype)


def _where_fusible(op: OpOverload, decomposition: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(decomposition)
    def decompose(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        fusible = x.dtype in NAMES and x.device.type in ("cpu", "cuda") and is_strided(x)
        if fusible and may_decompose(op, (x, *args), kwargs):
            return decomposition(x, *args, **kwargs)
        return NotImplemented

    return decompose


@cache
def decompositions(fuse_random: bool = False) -> dict[OpOverload, Callable[..., Any]]:
    table: dict[Any, Any] = get_decompositions([getattr(aten, name) for name in BY_TORCH]) | {
        aten._log_softmax.default: _log_softmax,
        aten._log_softmax_backward_data.default: _log_softmax_backward,
        aten.nll_loss_backward.default: _nll_loss_backward,
        aten.nll_loss2d_backward.default: _nll_loss_backward,
        aten._weight_norm_interface.default: _weight_norm,
        aten._weight_norm_interface_backward.default: _weight_norm_backward,
    }
    table |= {op: partial(_norm_in_float32, op) for op in _NORMS}
    if torch.__version__ >= "2.14":
        table[aten.native_group_norm.default] = _group_norm
    # These check their own arguments: a trial of dropout would draw from the user's generator.
    split: dict[Any, Any] = {
        aten.native_dropout.default: dropout,
        aten.native_dropout_backward.default: dropout_backward,
    }
    split |= random_decompositions() if fuse_random else {}
    return split | {
        op: _where_fusible(op, decomposition)
        for op, decomposition in table.items()
        if isinstance(op, OpOverload) and not any(written_arguments(op))
    }
