"""Writes `flex_attention` out as ordinary ATen nodes, which the rules lower and fusion rejoins.

As in eager, a block mask counts by its `mask_mod` alone. Its lists of blocks are not read.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from torchfuse.frontend.passes.inlining import inline
from torchfuse.frontend.sizes import memory_order
from torchfuse.ir.dtypes import math_dtype
from torchfuse.targets import CpuTarget, Target
from torchfuse.torch_private import is_flex_attention, traced, traced_value


def write_out(module: fx.GraphModule, product_targets: Mapping[torch.device, Target]) -> None:
    for node in list(filter(is_flex_attention, module.graph.nodes)):
        arguments: Any = node.args
        q, k, v, score_mod, (*_, mask_mod), scale, _, *captured = arguments
        is_on_cpu = isinstance(product_targets.get(traced(q).device), CpuTarget)
        if is_on_cpu and _fit_together(*traced((q, k, v))):
            score_mod, mask_mod = (module.get_submodule(x.target) for x in (score_mod, mask_mod))
            function = partial(_attention, score_mod, mask_mod, memory_order(traced(node)[0]))
            inline(module, node, function, (q, k, v, scale, *captured))


def _fit_together(*operands: Tensor) -> bool:
    """Tracing does not check this. If they do not, the op stays, and raises as it does in eager.

    It also stays for a size that is zero or depends on data.
    """
    q, k, v = ([*map(traced_value, x.shape)] for x in operands)
    return all((*q, *k, *v)) and {k[0], v[0]} <= {q[0], 1} and k[1:3] == v[1:3]


def _attention(
    score_mod: Callable[..., Tensor],
    mask_mod: Callable[..., Tensor],
    order: Sequence[int],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    for_scores: Sequence[Any] = (),
    for_mask: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each row's logsumexp and maximum, which the op gives in base 2."""
    wide = math_dtype(q.dtype)
    scores = _by_key_head(q.to(wide), k.to(wide).mT) * scale
    indices = [torch.arange(size, device=q.device) for size in scores.shape]
    # Torch has taken the writes in place out of `score_mod`, but not out of `mask_mod`.
    mask = _at_each_index(lambda *at: mask_mod(*at, *for_mask), operands=0)
    is_kept = torch.func.functionalize(mask)(*indices)
    scores = _at_each_index(lambda *at: score_mod(*at, *for_scores), operands=1)(scores, *indices)
    scores = torch.where(is_kept, scores.to(wide), -math.inf)
    top = scores.amax(-1, keepdim=True)
    is_masked_whole = top == -math.inf
    weights = (scores - top.masked_fill(is_masked_whole, 0)).exp()
    total = weights.sum(-1, keepdim=True)
    output = _by_key_head(weights, v.to(wide)) * total.masked_fill(is_masked_whole, 1).reciprocal()
    output = output.to(q.dtype).permute(*order).contiguous()
    logsumexp = torch.where(top.isinf(), top, top + total.log())
    statistics = ((each.squeeze(-1) / math.log(2)).float() for each in (logsumexp, top))
    return output.permute(*map(order.index, range(4))), next(statistics), next(statistics)


def _by_key_head(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, where neighbouring heads of `a` share one of `b`, and so count as more rows."""
    (batch, heads, rows, depth), (_, key_heads, _, columns) = a.shape, b.shape
    a = a.reshape(batch * key_heads, heads // key_heads * rows, depth)
    b = b.expand(batch, -1, -1, -1).reshape(batch * key_heads, depth, columns)
    return torch.bmm(a, b).view(batch, heads, rows, columns)


def _at_each_index(function: Callable[..., Tensor], operands: int) -> Callable[..., Tensor]:
    """`function` takes an element of each operand, and then its four indices."""
    for dim in reversed(range(4)):
        along = [0 if each == dim else None for each in range(4)]
        function = torch.vmap(function, in_dims=(*[0] * operands, *along))
    return function
