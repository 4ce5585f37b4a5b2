"""Random lines of tensor code, from which tests and benchmarks build their programs."""

import math
from collections.abc import Callable, Mapping
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

#: How eager rejects a line, as when shapes do not broadcast.
REFUSALS = (RuntimeError, IndexError, TypeError, ValueError)


def evaluate(source: str, values: Mapping[str, Tensor], most_elements: int) -> Tensor:
    """Refuses a result that is empty or too large, as eager refuses a bad line."""
    namespace = {"torch": torch, "F": F}
    # Sized without data first, since two long axes can meet in many gigabytes.
    count = eval(source, namespace, {name: x.to("meta") for name, x in values.items()}).numel()
    if not 0 < count <= most_elements:
        raise ValueError(f"{source} has {count} elements")
    return eval(source, namespace, values)


def function_of(source: str) -> Callable[..., Any]:
    """The function `f` that `source` defines."""
    namespace: dict[str, Any] = {"torch": torch, "F": F}
    exec(source, namespace)
    return namespace["f"]


def _divisors(size: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(size) + 1) if size % n == 0]
    return sorted({*small, *(size // n for n in small)})


def step(rng: Random, values: Mapping[str, Tensor]) -> str:
    """Source for one more value. It is exact if the values are small whole numbers."""
    name = rng.choice(list(values)[-3:] if rng.random() < 0.7 else list(values))
    x, other = values[name], rng.choice(list(values))
    dim = rng.randrange(max(x.dim(), 1))
    size = x.shape[dim] if x.dim() else 1
    dims = sorted(rng.sample(range(x.dim()), rng.randint(min(1, x.dim()), x.dim())))
    keep = rng.random() < 0.6
    factor = rng.choice(_divisors(size))
    start = rng.randrange(size)
    pointwise = [
        f"{name} + {other}",
        f"{name} - {other}",
        f"{name} * {other}",
        f"torch.maximum({name}, {other})",
        f"torch.where({name} > 0, {other}, {name} - 1)",
        f"{name} * 2 - 1",
        f"{name}.abs()",
        f"{name}.clamp(-2, 3).bfloat16().float()",
        f"{name} - {name}.amax({dims}, keepdim=True)",
        f"{name} + {name}.sum({dim}, keepdim=True)",
    ]
    reductions = [
        *[f"{name}.sum({dims}, keepdim={keep})"] * 3,
        f"{name}.amin({dims}, keepdim={keep})",
        f"{name}.argmax({dim}, keepdim={keep})",
        f"({name} > 2).any({dim}, keepdim={keep}).int()",
    ]
    views = [
        f"{name}.permute({rng.sample(range(x.dim()), x.dim())})",
        f"{name}.transpose({dim}, -1).contiguous()",
        f"{name}.unflatten({dim}, ({factor}, -1))",
        f"{name}.flatten({dim})",
        f"{name}.reshape(-1, {factor})",
        f"{name}.reshape({list(x.shape)[::-1]})",
        f"{name}.unsqueeze({dim})",
        f"{name}.narrow({dim}, {start}, {rng.randint(1, size - start)})",
        f"{name}.select({dim}, {start})",
        f"{name}[..., {start % 2}::2]",
        f"{name}.unsqueeze(-1).expand({[*x.shape, 3]})",
    ]
    moves = [
        f"torch.cat([{name}, {other}], {dim})",
        f"torch.cat([-{name}, {name}], {dim})",
        f"torch.stack([{name}, {other}], {dim})",
        f"F.pad({name}, {[rng.randint(-1, 2) for _ in range(2 * (x.dim() - dim))]}, value=2)",
        f"{name}.flip({dims})",
        f"{name}.roll({rng.randint(-3, 3)}, {dim})",
        f"{name}.repeat({[rng.choice([1, 1, 2]) for _ in x.shape]})",
        f"{name}.tril({rng.randint(-1, 1)})",
        f"{name}.gather({dim}, {name}.abs().long().clamp(max={size - 1}))",
        f"{name}.index_select({dim}, {other}.flatten()[:9].abs().long().clamp(max={size - 1}))",
    ]
    return rng.choice(rng.choices([pointwise, reductions, views, moves], [8, 3, 4, 2])[0])


def rounding_step(rng: Random, values: Mapping[str, Tensor]) -> str:
    """Source for a value whose last bits may differ from eager's, made from the newest one."""
    name, other = list(values)[-1], rng.choice(list(values))
    x = values[name]
    dim = rng.randrange(max(x.dim(), 1))
    function = rng.choice("tanh sigmoid sin cos erf atan asinh".split())
    return rng.choice(
        [
            f"{name}.{function}()",
            f"{name}.{function}() * {other}",
            f"F.{rng.choice(['gelu', 'silu', 'softplus', 'elu', 'mish'])}({name})",
            f"(-{name}.abs()).exp()",
            f"({name}.abs() + 1).{rng.choice(['log()', 'rsqrt()', 'pow(0.3)'])}",
            f"{name} / ({other}.abs() + 1)",
            f"{name}.softmax({dim})",
            f"{name}.log_softmax({dim})",
            f"{name}.logsumexp({dim})",
            f"{name}.mean({dim})",
            f"{name}.var({dim})",
            f"{name}.norm(dim={dim})",
            f"{name}.cumsum({dim})",
            f"F.normalize({name}, dim={dim})",
            f"F.layer_norm({name}, {list(x.shape[-1:])})",
        ]
    )
