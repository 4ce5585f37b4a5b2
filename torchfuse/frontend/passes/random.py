"""For `fuse_random`: splits a random op into drawing a seed, and arithmetic on Philox's words.

Each function gives NotImplemented for a call that stays with ATen, such as one that eager refuses.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from torchfuse.frontend.passes.dropout import FLOATS, scale_of
from torchfuse.frontend.rules.random import WORD, draw_seed, random_bits
from torchfuse.frontend.sizes import is_strided, memory_order
from torchfuse.ir.dtypes import FLOAT8, NAMES, convert, math_dtype, whole_numbers
from torchfuse.torch_private import assert_async, traced_value

aten = torch.ops.aten


class _Draw:
    """The numbers of one call, for a result that is laid out like `blank`."""

    def __init__(self, blank: Tensor) -> None:
        self._shape, self._order = list(blank.shape), memory_order(blank)
        self._seed, self._streams = draw_seed(blank.device), 0

    def words(self) -> Tensor:
        """Another 32 bits for each element."""
        self._streams += 1
        is_long = bool(math.prod(self._shape) > WORD)
        return random_bits(self._seed, self._shape, self._order, self._streams - 1, is_long)

    def unit(self, dtype: torch.dtype) -> Tensor:
        """Uniform in [0, 1), in float32 or float64, with all the bits that those hold near 1."""

        def digits(count: int, last: int) -> Tensor:
            return (self.words() & (1 << count) - 1).to(math_dtype(dtype)) * 2.0**-last

        return digits(26, 26) + digits(27, 53) if dtype == torch.float64 else digits(24, 24)

    def normal(self, dtype: torch.dtype) -> Tensor:
        """By Box and Muller's transform."""
        radius = ((1 - self.unit(dtype)).log() * -2).sqrt()
        return radius * (self.unit(dtype) * math.tau).cos()

    def chosen(self, p: float) -> Tensor:
        count = round(p * WORD)
        return self.words() <= WORD // 2 - 1 if count == WORD else self.words() < count - WORD // 2


def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if x.dtype not in FLOATS or train is False or not 0 < p < 1:
        return NotImplemented
    mask = _Draw(torch.empty_like(x)).chosen(1 - p)
    return x * mask * (scale_of(1 - p, x.dtype) if x.is_cpu else 1 / (1 - p)), mask


def _bernoulli(blank: Tensor, p: float | Tensor = 0.5) -> Any:
    if not isinstance(p, Tensor):
        return _Draw(blank).chosen(p).to(blank.dtype) if 0 <= p <= 1 else NotImplemented
    if not (_is_parameter(p, blank) and _broadcasts_to(p, blank)):
        return NotImplemented
    _require((p >= 0) & (p <= 1), "bernoulli expects all probabilities to be in [0, 1]")
    return (_Draw(blank).unit(p.dtype) < p).to(blank.dtype)


def _uniform(blank: Tensor, low: float = 0, high: float = 1) -> Any:
    dtype = blank.dtype
    largest = torch.finfo(dtype).max if dtype in FLOATS else -1
    if not (-largest <= low <= high <= largest and high - low <= largest):
        return NotImplemented
    unit = _Draw(blank).unit(dtype)
    if (low, high, dtype) == (0, 1, unit.dtype):
        return unit
    value = (unit * (high - low) + low).to(dtype)
    return torch.where(value < convert(high, dtype), value, low)  # Rounding may reach the end.


def _normal(blank: Tensor, mean: float | Tensor = 0, std: float | Tensor = 1) -> Any:
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    if blank.dtype not in FLOATS or not all(_is_parameter(each, blank) for each in tensors):
        return NotImplemented
    if isinstance(std, Tensor):
        _require(std >= 0, "normal expects all elements of std >= 0.0")
    elif not std >= 0:
        return NotImplemented
    return (_Draw(blank).normal(blank.dtype) * std + mean).to(blank.dtype)


def _exponential(blank: Tensor, rate: float = 1) -> Any:
    """It is never zero, because Gumbel noise takes its logarithm."""
    if blank.dtype not in FLOATS or not rate > 0:
        return NotImplemented
    unit = _Draw(blank).unit(blank.dtype)
    return ((-unit.clamp_min(torch.finfo(unit.dtype).eps / 2)).log1p() / -rate).to(blank.dtype)


def _randint(blank: Tensor, *bounds: int) -> Any:
    """With 53 bits for at most 2**31 values, their chances differ by under a millionth."""
    low, high = (0, *bounds)[-2:]
    least, most = whole_numbers(blank.dtype)
    if not (least <= low < high <= most + 1 and high - low <= WORD // 2):
        return NotImplemented
    steps = (_Draw(blank).unit(torch.float64) * (high - low)).int()
    return (steps.long() + low).to(blank.dtype)


def _is_parameter(x: Tensor, blank: Tensor) -> bool:
    return x.dtype in FLOATS and x.device == blank.device and is_strided(x)


def _broadcasts_to(x: Tensor, blank: Tensor) -> bool:
    sizes = zip(reversed(x.shape), reversed(blank.shape), strict=False)
    return x.dim() <= blank.dim() and all(n == 1 or n == size for n, size in sizes)


def _require(condition: Tensor, message: str) -> None:
    assert_async(condition.all(), message)


def _fill(sample: Callable[..., Any], blank: Tensor, *args: Any, generator: Any = None) -> Any:
    """An empty tensor draws nothing, and neither may one whose size depends on data."""
    is_plain = blank.device.type in ("cpu", "cuda") and is_strided(blank)
    is_computed = blank.dtype in NAMES and blank.dtype not in FLOAT8
    if generator is None and is_plain and is_computed and all(map(traced_value, blank.shape)):
        # A size may change between calls, but a float is built in.
        return sample(blank, *(float(x) if isinstance(x, torch.SymFloat) else x for x in args))
    return NotImplemented


def _like(
    sample: Callable[..., Any], x: Tensor, *args: Any, generator: Any = None, **settings: Any
) -> Any:
    if settings.get("pin_memory") or not is_strided(x):
        return NotImplemented
    return _fill(sample, torch.empty_like(x, **settings), *args, generator=generator)


def _new(sample: Callable[..., Any], *args: Any, generator: Any = None, **settings: Any) -> Any:
    """The last argument is the size."""
    if settings.get("pin_memory"):
        return NotImplemented
    if sample is _randint:
        settings["dtype"] = settings.get("dtype") or torch.int64
    return _fill(sample, torch.empty(args[-1], **settings), *args[:-1], generator=generator)


def _bernoulli_of(p: Tensor, generator: Any = None) -> Any:
    return _like(_bernoulli, p, p, generator=generator, memory_format=torch.contiguous_format)


def _normal_of(mean: Any, std: Any = 1, generator: Any = None) -> Any:
    tensors: Sequence[Tensor] = [each for each in (mean, std) if isinstance(each, Tensor)]
    if tensors[0].dtype != tensors[-1].dtype or not all(map(is_strided, tensors)):
        return NotImplemented
    blank = tensors[0].new_empty(torch.broadcast_shapes(*(each.shape for each in tensors)))
    return _fill(_normal, blank, mean, std, generator=generator)


def random_decompositions() -> dict[Any, Callable[..., Any]]:
    by_name: dict[str, Callable[..., Any]] = {
        "native_dropout.default": partial(_fill, _dropout),
        "bernoulli.default": _bernoulli_of,
        "bernoulli.p": partial(_like, _bernoulli, memory_format=torch.contiguous_format),
        "bernoulli.Tensor": partial(_like, _bernoulli),
        "exponential.default": partial(_like, _exponential),
        "rand.default rand.generator": partial(_new, _uniform),
        "rand_like.default rand_like.generator uniform.default": partial(_like, _uniform),
        "randn.default randn.generator normal.float_float": partial(_new, _normal),
        "randn_like.default randn_like.generator normal_functional.default": partial(
            _like, _normal
        ),
        "normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor": _normal_of,
        "randint.default randint.generator randint.low randint.low_generator": partial(
            _new, _randint
        ),
        "randint_like.default randint_like.low_dtype": partial(_like, _randint),
    }
    return {
        attrgetter(name)(aten): split for names, split in by_name.items() for name in names.split()
    }
