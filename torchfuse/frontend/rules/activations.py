"""Rules for activations and their gradients."""

from __future__ import annotations

import math

import torch

from torchfuse.frontend.rules.lazy import Lazy, Operand, call, lift, where
from torchfuse.frontend.rules.pointwise import clamp, pointwise
from torchfuse.frontend.rules.site import Site, known
from torchfuse.frontend.rules.table import rule
from torchfuse.ir.dtypes import convert

# 0.5 * (1 + tanh(u)) is sigmoid(2u), which is cheaper; 2u = x * (LINEAR + CUBIC * x * x).
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715
#: Eager uses this float32 constant for float64 too.
_SIXTH = convert(1 / 6, torch.float32)


def _sigmoid(x: Lazy) -> Lazy:
    return call("sigmoid", x)


def _softplus(x: Lazy) -> Lazy:
    return call("log1p", call("exp", x))


def _gelu_gate(x: Lazy, approximate: str) -> Lazy:
    if approximate == "tanh":
        return _sigmoid(x * call("fma", x * x, _GELU_CUBIC, _GELU_LINEAR))
    return call("normal_cdf", x)


@pointwise("gelu_backward")
def gelu_backward(grad: Lazy, x: Lazy, approximate: str = "none") -> Lazy:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = gate * (1 - gate) * call("fma", x * x, 3 * _GELU_CUBIC, _GELU_LINEAR)
    else:
        slope = call("exp_nonpositive", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * call("fma", x, slope, gate)


pointwise("gelu")(lambda x, approximate="none": x * _gelu_gate(x, approximate))
pointwise("relu")(lambda x: where(x < 0, 0, x))
pointwise("silu")(lambda x: x * _sigmoid(x))
pointwise("silu_backward")(lambda g, x: g * _sigmoid(x) * (1 + x * (1 - _sigmoid(x))))
pointwise("sigmoid_backward")(lambda g, y: g * (1 - y) * y)
pointwise("tanh_backward")(lambda g, y: g * call("fma", -y, y, 1))
pointwise("threshold", rounded_on_gpu=[1])(lambda x, limit, value: where(x <= limit, value, x))
pointwise("threshold_backward", rounded_on_gpu=[2])(lambda g, x, limit: where(x <= limit, 0, g))
pointwise("hardtanh")(lambda x, low=-1, high=1: clamp(x, low, high))
pointwise("hardtanh_backward")(lambda g, x, low, high: where((x <= low) | (x >= high), 0, g))
pointwise("hardsigmoid")(lambda x: clamp(x + 3, 0, 6) / 6)
pointwise("hardsigmoid_backward")(lambda g, x: where(abs(x) < 3, g * _SIXTH, 0))
pointwise("hardswish")(lambda x: x * clamp(x + 3, 0, 6) / 6)
pointwise("hardswish_backward")(lambda g, x: where(x <= -3, 0, where(x < 3, g * (x / 3 + 0.5), g)))
pointwise("hardshrink", rounded=[1])(lambda x, limit=0.5: where(abs(x) <= limit, 0, x))
pointwise("softshrink", rounded_on_gpu=[1])(
    lambda x, by=0.5: where(x > by, x - by, where(x < -by, x + by, x * 0))
)
pointwise("hardshrink_backward softshrink_backward", rounded=[2])(
    lambda g, x, limit: where(abs(x) <= limit, 0, g)
)
pointwise("leaky_relu _prelu_kernel")(lambda x, slope=0.01: where(x > 0, x, x * slope))
pointwise("leaky_relu_backward")(lambda g, x, slope, is_result: where(x > 0, g, g * slope))
pointwise("_prelu_kernel_backward")(
    lambda g, x, slope: (where(x > 0, g, g * slope), where(x > 0, 0, x * g))
)
pointwise("mish")(lambda x: x * call("tanh", _softplus(x)))
pointwise("celu")(lambda x, alpha=1.0: where(x > 0, x, alpha * call("expm1", x / alpha)))


@pointwise("mish_backward")
def mish_backward(grad: Lazy, x: Lazy) -> Lazy:
    gate = call("tanh", _softplus(x))
    return grad * (gate + x * _sigmoid(x) * (1 - gate * gate))


@pointwise("elu")
def elu(x: Lazy, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Lazy:
    return where(x > 0, x, call("expm1", x * input_scale) * alpha) * scale


@pointwise("elu_backward")
def elu_backward(
    grad: Lazy, alpha: Lazy, scale: Lazy, input_scale: Lazy, is_result: Lazy, x: Lazy
) -> Lazy:
    depth = alpha * scale
    below = x + depth if known(is_result, "mode") else depth * call("exp", x * input_scale)
    return grad * where(x <= 0, input_scale * below, scale)


@pointwise("softplus")
def softplus(x: Lazy, beta: Operand = 1, limit: Operand = 20) -> Lazy:
    return where(x * beta > limit, x, _softplus(x * beta) / beta)


pointwise("softplus_backward")(
    lambda g, x, beta, limit: where(x * beta > limit, g, g * _sigmoid(x * beta))
)


@pointwise("log_sigmoid_forward")
def log_sigmoid(x: Lazy) -> tuple[Lazy, Lazy]:
    tail = call("exp_nonpositive", -abs(x))
    return call("minimum", x, 0) - call("log1p", tail), tail


@rule("log_sigmoid_backward")
def log_sigmoid_backward(site: Site, grad: Lazy, x: Lazy, tail: Lazy) -> Lazy:
    return grad.widened() * _sigmoid(-x.widened())


@rule("native_dropout_backward")
def dropout_backward(site: Site, grad: Lazy, mask: Lazy, scale: Operand) -> Lazy:
    grad = grad.widened()
    return grad * mask.to(grad.dtype) * lift(scale, grad.dtype)
