"""Rules for softmax and the normalisation layers, forward and backward."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from torchfuse.frontend.rules.lazy import (
    Lazy,
    Operand,
    call,
    grouped,
    lift,
    ungrouped,
    where,
)
from torchfuse.frontend.rules.reductions import mean_and_spread
from torchfuse.frontend.rules.site import Site, count, dimensions
from torchfuse.frontend.rules.table import rule
from torchfuse.ir.dtypes import math_dtype
from torchfuse.ir.index import Index

Dims = Sequence[int]
Results = tuple[Lazy | None, ...]


def _shifted_exponentials(site: Site, x: Lazy, dims: Dims, op: str = "peak") -> tuple[Lazy, Lazy]:
    top = site.reduce(op, x, dims)
    return top, call("exp_nonpositive", x - top)


@rule("_softmax")
def softmax(site: Site, x: Lazy, dim: int, half_to_float: bool = False) -> Lazy:
    dims = dimensions(x, dim)
    _, weights = _shifted_exponentials(site, x.widened(), dims)
    return weights * site.reduce("sum", weights, dims, then=lambda total: 1 / total)


@rule("_safe_softmax")
def safe_softmax(site: Site, x: Lazy, dim: int, dtype: Any = None) -> Lazy:
    """Gives zeros, not NaN, for a row that is masked out whole."""
    dims = dimensions(x, dim)
    top, weights = _shifted_exponentials(site, x.to(site.dtype).widened(), dims, "max")
    scale = site.reduce("sum", weights, dims, then=lambda total: 1 / total)
    return where(top.eq(-math.inf), 0, weights * scale)


@rule("_log_softmax")
def log_softmax(site: Site, x: Lazy, dim: int, half_to_float: bool) -> Lazy:
    x, dims = x.widened(), dimensions(x, dim)
    top, weights = _shifted_exponentials(site, x, dims)
    return x - top - site.reduce("sum", weights, dims, then=lambda total: call("log", total))


@rule("_softmax_backward_data")
def softmax_backward(site: Site, grad: Lazy, y: Lazy, dim: int, input_dtype: Any) -> Lazy:
    grad, y = grad.widened(), y.widened()
    return y * (grad - site.reduce("sum", grad * y, dimensions(y, dim)))


def _inverse_deviation(n: Index, eps: Operand, squares: Lazy) -> Lazy:
    return 1 / call("sqrt", squares / n + lift(eps, squares.dtype))


def _standardise(site: Site, x: Lazy, dims: Dims, eps: Operand) -> tuple[Lazy, Lazy, Lazy]:
    """Also gives the mean and the inverse of the deviation."""
    finish = partial(_inverse_deviation, count(x, dims), eps)
    mean, scale = mean_and_spread(site, x, dims, math_dtype(x.dtype), finish)
    return (x.widened() - mean) * scale, mean, scale


def _affine(x: Lazy, weight: Lazy | None, bias: Lazy | None = None) -> Lazy:
    if weight is not None and bias is not None:
        return call("fma", x, weight.to(x.dtype), bias.to(x.dtype))
    x = x if weight is None else x * weight.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)


def _standardise_backward(
    site: Site, grad: Lazy, standard: Lazy, dims: Dims, centred: bool = True
) -> Lazy:
    """The gradient of standardising along `dims`, without the factor 1 / deviation."""
    along = standard * site.mean(grad * standard, dims)
    return grad - site.mean(grad, dims) - along if centred else grad - along


def _affine_backward(site: Site, grad: Lazy, standard: Lazy, dims: Dims) -> tuple[Lazy, Lazy]:
    weight = site.reduce("sum", grad * standard, dims, keepdim=False)
    return weight, site.reduce("sum", grad, dims, keepdim=False)


def _leading_and_trailing(x: Lazy, trailing_shape: Sequence[Index]) -> tuple[Dims, Dims]:
    split = x.rank - len(trailing_shape)
    return range(split), range(split, x.rank)


@rule("native_layer_norm")
def layer_norm(
    site: Site, x: Lazy, shape: Any, weight: Lazy | None, bias: Lazy | None, eps: Operand
) -> Results:
    standard, mean, scale = _standardise(site, x, _leading_and_trailing(x, shape)[1], eps)
    return _affine(standard, weight, bias), mean, scale


@rule("native_layer_norm_backward")
def layer_norm_backward(
    site: Site, grad: Lazy, x: Lazy, shape: Any, mean: Lazy, scale: Lazy, weight: Any, *_: Any
) -> Results:
    x, (rows, dims) = x.widened(), _leading_and_trailing(x, shape)
    grad, scale = grad.to(x.dtype), scale.to(x.dtype)
    standard = (x - mean.to(x.dtype)) * scale
    grad_x = _standardise_backward(site, _affine(grad, weight), standard, dims) * scale
    return grad_x, *_affine_backward(site, grad, standard, rows)


@rule("_fused_rms_norm")
def rms_norm(site: Site, x: Lazy, shape: Any, weight: Lazy | None, eps: Any) -> Results:
    x, (_, dims) = x.widened(), _leading_and_trailing(x, shape)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    scale = site.reduce("sum", x * x, dims, then=partial(_inverse_deviation, count(x, dims), eps))
    return _affine(x * scale, weight), scale


@rule("_fused_rms_norm_backward")
def rms_norm_backward(
    site: Site, grad: Lazy, x: Lazy, shape: Any, scale: Lazy, weight: Lazy | None, wanted: Any
) -> Results:
    x, (rows, dims) = x.widened(), _leading_and_trailing(x, shape)
    grad, scale = grad.to(x.dtype), scale.to(x.dtype)
    grad_x = _standardise_backward(site, _affine(grad, weight), x * scale, dims, centred=False)
    return grad_x * scale, _affine_backward(site, grad, x * scale, rows)[0]


def _per_group_channel(vector: Lazy | None, x: Lazy) -> Lazy | None:
    return vector and vector.reshape((*x.shape[1:3], *[1] * (x.rank - 3)))


@rule("native_group_norm")
def group_norm(site: Site, x: Lazy, weight: Lazy | None, bias: Lazy | None, *rest: Any) -> Results:
    _, channels, _, groups, eps = rest
    x = grouped(x, groups)
    standard, mean, scale = _standardise(site, x, range(2, x.rank), eps)
    y = _affine(standard, _per_group_channel(weight, x), _per_group_channel(bias, x))
    return ungrouped(y, channels), mean.reshape(x.shape[:2]), scale.reshape(x.shape[:2])


@rule("native_group_norm_backward")
def group_norm_backward(
    site: Site, grad: Lazy, x: Lazy, mean: Lazy, scale: Lazy, weight: Lazy | None, *rest: Any
) -> Results:
    _, channels, _, groups, _ = rest
    grad, x = grouped(grad.widened(), groups), grouped(x.widened(), groups)
    per_group = (*x.shape[:2], *[1] * (x.rank - 2))
    mean, scale = (each.to(x.dtype).reshape(per_group) for each in (mean, scale))
    standard = (x - mean) * scale
    weighted = _affine(grad, _per_group_channel(weight, x))
    grad_x = _standardise_backward(site, weighted, standard, range(2, x.rank)) * scale
    sums = _affine_backward(site, grad, standard, [0, *range(3, x.rank)])
    return ungrouped(grad_x, channels), *(each.reshape([channels]) for each in sums)


def _per_channel(x: Lazy, *vectors: Any) -> list[Any]:
    return [vector and vector.to(x.dtype).along(1, x.rank) for vector in vectors]


@rule("_native_batch_norm_legit_functional")
def batch_norm(site: Site, x: Lazy, *rest: Any) -> Results:
    *vectors, training, momentum, eps = rest
    narrow, x, dims = x, x.widened(), [0, *range(2, x.rank)]
    weight, bias, running_mean, running_variance = _per_channel(x, *vectors)
    mean, variance = running_mean, running_variance
    if training:
        mean, variance = mean_and_spread(
            site, narrow, dims, x.dtype, lambda squares: squares / count(x, dims)
        )
    if training and running_mean is not None:
        momentum, n = lift(momentum, x.dtype), lift(count(x, dims), x.dtype)
        running_mean = momentum * mean + (1 - momentum) * running_mean
        running_variance = momentum * (variance * n / (n - 1)) + (1 - momentum) * running_variance
    scale = site.intermediate(1 / call("sqrt", variance + lift(eps, x.dtype)))
    y = _affine(x - mean, _affine(scale, weight), bias)
    statistics = (mean, scale, running_mean, running_variance)
    return y, *(each and each.reshape([x.shape[1]]) for each in statistics)


@rule("_native_batch_norm_legit_no_training")
def batch_norm_inference(site: Site, *args: Any) -> Results:
    return batch_norm(site, *args[:5], False, *args[5:])[:3]


@rule("_native_batch_norm_legit.no_stats")
def batch_norm_untracked(site: Site, *args: Any) -> Results:
    return batch_norm(site, *args[:3], None, None, *args[3:])[:3]


@rule("native_batch_norm_backward")
def batch_norm_backward(site: Site, grad: Lazy, x: Lazy, weight: Any, *rest: Any) -> Results:
    running_mean, running_variance, mean, scale, training, eps, _ = rest
    x, dims = x.widened(), [0, *range(2, x.rank)]
    if not training:
        mean = running_mean
        scale = site.intermediate(
            1 / call("sqrt", running_variance.to(x.dtype) + lift(eps, x.dtype))
        )
    grad, (weight, mean, scale) = grad.to(x.dtype), _per_channel(x, weight, mean, scale)
    standard = (x - mean) * scale
    grad_weight, grad_bias = _affine_backward(site, grad, standard, dims)
    if training:
        share = 1 / lift(count(x, dims), x.dtype)
        along, level = (each * share for each in _per_channel(x, grad_weight, grad_bias))
        grad = grad - level - standard * along
    return grad * _affine(scale, weight), grad_weight, grad_bias
