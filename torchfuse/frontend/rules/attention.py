"""Rules for the CPU's fused attention: products and row reductions, which fusion joins again.

Every tensor here is `[batch, key heads, group, ...]`. Keys and values have a group of 1, so the
query heads that share them read the same memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from torchfuse.frontend.rules.lazy import (
    Lazy,
    call,
    grouped,
    lift,
    region,
    replaced,
    ungrouped,
    where,
)
from torchfuse.frontend.rules.library import Dimensions, reason_for_library_attention
from torchfuse.frontend.rules.site import Site
from torchfuse.frontend.rules.table import Unsupported, rule
from torchfuse.ir.index import Index

_GROUP, _ROWS, _COLUMNS = 2, 3, 4


@rule("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    site: Site,
    query: Lazy,
    key: Lazy,
    value: Lazy,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Lazy | None = None,
    scale: float | None = None,
) -> tuple[Lazy, Lazy]:
    """A row that is masked out whole gives zeros, and a logsumexp of zero."""
    heads = query.shape[1]
    key, value = (_with_known_group(x, heads) for x in (key, value))
    q, k, v = (grouped(x.widened(), key.shape[1]) for x in (query, key, value))
    _require_generated(site, q, k)
    if site.dtypes[1] != q.dtype:  # Torch 2.11 does, for float64.
        raise Unsupported("torch traces its logsumexp with too few digits for the backward pass")
    scores = _dot(site, q, k) * _scale(q, scale)
    if is_causal:
        scores = where(_is_not_ahead(scores), scores, -math.inf)
    scores = site.intermediate(_biased(scores, attn_mask))
    top = site.reduce("peak", scores, [_COLUMNS], then=lambda x: where(x.eq(-math.inf), 0, x))
    weights = site.intermediate(call("exp_nonpositive", scores - top))
    total = site.reduce("sum", weights, [_COLUMNS], then=lambda x: where(x.eq(0), 1, x))
    share = site.intermediate(1 / total)
    output = _dot(site, weights, _transposed(v)) * share
    logsumexp = (top + call("log", total)).view(q.shape[:-1], lambda i: (*i, 0))
    return ungrouped(output, heads), ungrouped(logsumexp, heads)


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    site: Site,
    grad: Lazy,
    query: Lazy,
    key: Lazy,
    value: Lazy,
    output: Lazy,
    logsumexp: Lazy,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Lazy | None = None,
    scale: float | None = None,
) -> tuple[Lazy, ...]:
    heads, key_heads = query.shape[1], key.shape[1]
    key, value = (_with_known_group(x, heads) for x in (key, value))
    logsumexp = logsumexp.unsqueeze(-1)
    grad, q, k, v, output, logsumexp = (
        grouped(x.widened(), key.shape[1]) for x in (grad, query, key, value, output, logsumexp)
    )
    _require_generated(site, q, k)
    factor = _scale(q, scale)
    scores = site.intermediate(_biased(_dot(site, q, k) * factor, attn_mask))
    weights = call("exp_nonpositive", scores - logsumexp)
    if is_causal:  # After the exponential, so that a row of NaN leaves later keys alone.
        weights = where(_is_not_ahead(weights), weights, 0)
    weights = site.intermediate(weights)
    # This is the sum of weights times their gradients too, but it needs no pass over the keys.
    level = site.reduce("sum", grad * output, [_COLUMNS])
    grad_scores = site.intermediate(weights * (_dot(site, grad, v) - level))
    grad_query = _dot(site, grad_scores, _transposed(k)) * factor
    grad_key = _dot(site, _transposed(grad_scores), _transposed(q), also=[_GROUP]) * factor
    grad_value = _dot(site, _transposed(weights), _transposed(grad), also=[_GROUP])
    if key.shape[1] != key_heads:
        grad_key, grad_value = (
            site.reduce("sum", grouped(x, key_heads), [_GROUP], keepdim=False)
            for x in (grad_key, grad_value)
        )
    return ungrouped(grad_query, heads), grad_key, grad_value


def _require_generated(site: Site, q: Lazy, k: Lazy) -> None:
    batch, key_heads, group, queries, width = q.shape
    size = Dimensions(batch * key_heads, group * queries, k.shape[_ROWS], width)
    if reason := reason_for_library_attention(size, site.dtype, site.product_target):
        raise Unsupported(reason)


def _dot(site: Site, a: Lazy, b: Lazy, also: Sequence[int] = ()) -> Lazy:
    """`a @ b.mT`, and then the sum over the dimensions `also`."""
    a, b = a.unsqueeze(_COLUMNS), b.unsqueeze(_ROWS)
    return site.reduce("dot", a * b, [*also, a.rank - 1], keepdim=False)


def _scale(q: Lazy, given: float | None) -> Lazy:
    if given is not None:
        return lift(given, q.dtype)
    if isinstance(width := q.shape[-1], int):
        return lift(1 / math.sqrt(width), q.dtype)
    return (1 / call("sqrt", lift(width, torch.float64))).to(q.dtype)


def _is_not_ahead(scores: Lazy) -> Lazy:
    """The first query sees the first key, whichever of them are more."""
    return region(scores.shape, lambda i: i[_ROWS] - i[_COLUMNS])


def _biased(scores: Lazy, mask: Lazy | None) -> Lazy:
    if mask is None:
        return scores
    if mask.rank > 2:
        mask = grouped(mask, 1 if mask.shape[1] == 1 else scores.shape[1])
    return scores + mask.to(scores.dtype)


def _transposed(x: Lazy) -> Lazy:
    return x.view((*x.shape[:-2], x.shape[-1], x.shape[-2]), lambda i: (*i[:-2], i[-1], i[-2]))


def _with_known_group(x: Lazy, heads: Index) -> Lazy:
    """Fusion cannot split the heads by a symbolic group, so each then gets a view of its own."""
    if x.shape[1] == heads or isinstance(group := heads // x.shape[1], int) or x.shape[1] == 1:
        return x
    return x.view(replaced(x.shape, 1, heads), lambda i: replaced(i, 1, i[1] // group))
