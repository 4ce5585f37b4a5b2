"""Rules for nearest, linear and cubic `interpolate`, forward and backward."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, partial
from typing import Any

import torch

from torchfuse.frontend.rules.lazy import Lazy, call, lift, where
from torchfuse.frontend.rules.site import Site, known
from torchfuse.frontend.rules.spans import Covers, Meeting
from torchfuse.frontend.rules.table import Unsupported, rule
from torchfuse.ir.dtypes import math_dtype
from torchfuse.ir.index import Index, at_most, ceil_div, clamp
from torchfuse.ir.layout import coordinates
from torchfuse.ir.scalar import Scalar, checked, index_value
from torchfuse.ir.window import in_lowest_terms

#: The taps of each mode, from the element at or before a result's source position.
_TAPS = {"nearest": (0,), "nearest-exact": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}
#: In a longer dimension, float32 misplaces a source by more than the margin of our gradient.
_LONGEST = 1 << 21
_CUBIC = -0.75


def _number(index: Index, dtype: torch.dtype) -> Lazy:
    return Lazy((), index_value(index, torch.int32)).to(dtype)


@dataclass(frozen=True)
class _Resampled:
    """One dimension. Formulas here are for one position, and so have no shape."""

    mode: str
    length: Index
    count: Index
    aligns_corners: bool
    factor: float | None
    dtype: torch.dtype

    @cached_property
    def ratio(self) -> tuple[Index, Index]:
        """Results for each element, as a fraction."""
        count, length = self.count - self.aligns_corners, self.length - self.aligns_corners
        if self.factor and not self.aligns_corners:
            return Fraction(self.factor).limit_denominator(1 << 16).as_integer_ratio()
        return in_lowest_terms(count, length) or (count, length)

    @property
    def is_exact(self) -> bool:
        """Whether eager's arithmetic rounds nothing, so that whole numbers can stand for it."""
        up, down = self.ratio
        if not (isinstance(up, int) and isinstance(down, int) and up and down):
            return False
        is_as_given = self.aligns_corners or self.factor in (None, up / down)
        return is_as_given and up & (up - 1) == 0 and up * down <= 64

    @property
    def _halves(self) -> tuple[int, int]:
        """How many halves are added to a position before it is scaled, and taken off after."""
        if self.aligns_corners or self.mode == "nearest":
            return 0, 0
        return 1, int(self.mode != "nearest-exact")

    def sources(self, position: Index) -> list[tuple[Index, Lazy, Lazy]]:
        """For each tap: its index, the same as a value, and its weight."""
        last, (before, after), (up, down) = self.length - 1, self._halves, self.ratio
        if self.mode == "linear" and self.is_exact and up == down:
            # Eager takes the element twice, so an infinity leaves its neighbours alone.
            value = _number(position, torch.int32)
            return [(position, value, lift(weight, self.dtype)) for weight in (1, 0)]
        if self.is_exact:
            doubled = (2 * position + before) * down - after * up
            places = [clamp(doubled // (2 * up) + k, last) for k in _TAPS[self.mode]]
            values = [_number(each, torch.int32) for each in places]
            fraction = _number(doubled % (2 * up), self.dtype) / (2 * up)
        else:
            source = self._source(position)
            start = call("minimum", call("floor", source), _number(last, self.dtype))
            fraction = call("minimum", source - start, 1)
            values = [
                call(
                    "minimum",
                    call("maximum", start.to(torch.int32) + k, 0),
                    _number(last, torch.int32),
                )
                for k in _TAPS[self.mode]
            ]
            places = [checked(each.body, self.length) for each in values]
        return [*zip(places, values, self._weights(fraction), strict=True)]

    def _source(self, position: Index) -> Lazy:
        count, length = self.count - self.aligns_corners, self.length - self.aligns_corners
        if self.factor and not self.aligns_corners:
            scale = lift(1 / self.factor, self.dtype)
        else:
            divisor = call("maximum", _number(count, self.dtype), 1)
            scale = _number(length, self.dtype) / divisor
        before, after = self._halves
        at = _number(position, self.dtype)
        if not after:
            return scale * (at + 0.5 if before else at)
        source = call("fma", scale, at + 0.5, -0.5)
        return source if self.mode == "cubic" else call("maximum", source, 0)

    def _weights(self, t: Lazy) -> list[Lazy]:
        def near(x: Lazy) -> Lazy:
            return ((_CUBIC + 2) * x - (_CUBIC + 3)) * x * x + 1

        def far(x: Lazy) -> Lazy:
            return ((_CUBIC * x - 5 * _CUBIC) * x + 8 * _CUBIC) * x - 4 * _CUBIC

        if self.mode == "cubic":
            return [far(t + 1), near(t), near(1 - t), far(1 - t + 1)]
        return [1 - t, t] if self.mode == "linear" else [lift(1, self.dtype)]

    # For the gradient it is a `Span`, whose windows are the results.

    @property
    def taps(self) -> Index:
        return len(_TAPS[self.mode])

    @property
    def covers(self) -> Index:
        up, down = self.ratio
        if 0 in (up, down):
            return self.count
        return ceil_div(self.taps * up, down) + 2 * (not self.is_exact)

    def cover(self, position: Index, number: Index) -> Meeting:
        (up, down), (before, after) = self.ratio, self._halves
        if 0 in (up, down):
            return Meeting(number, 0)
        lowest = 2 * (position - _TAPS[self.mode][-1]) + after
        first = ceil_div(lowest * up - before * down, 2 * down) - (not self.is_exact)
        return Meeting(first + number, 0)


def _dimensions(
    mode: str, site: Site, elements: Sequence[Index], results: Sequence[Index], rest: Sequence[Any]
) -> list[_Resampled]:
    if not site.dtype.is_floating_point:
        raise Unsupported("eager resamples bytes by arithmetic of their own")
    aligns_corners, *factors = (False, *rest) if len(_TAPS[mode]) == 1 else rest
    factors += [None] * (len(elements) - len(factors))
    # Eager finds the nearest element in float32, whatever the data are.
    dtype = torch.float32 if len(_TAPS[mode]) == 1 else math_dtype(site.dtype)
    found = []
    for length, count, given in zip(elements, results, factors, strict=True):
        factor = given if given is not None and known(given, "scale") > 0 else None
        each = _Resampled(mode, length, count, aligns_corners, factor, dtype)
        if at_most(_LONGEST, length + count):
            raise Unsupported("a dimension is too long for float32 to place its elements")
        if factor and not aligns_corners and not _is_usual(each):
            raise Unsupported("with this scale, eager's own kernels disagree")
        if dtype != math_dtype(site.dtype) and not each.is_exact:
            raise Unsupported("in float64, eager's own kernels disagree about the nearest element")
        found.append(each)
    return found


def _is_usual(each: _Resampled) -> bool:
    """Some kernels pass over the scale where the size stays or doubles, and some do not."""
    (up, down), length, count = each.ratio, each.length, each.count
    fits = at_most(count * down, length * up)
    differs = (at_most(count + 1, k * length) or at_most(k * length + 1, count) for k in (1, 2))
    return count * down == length * up or (fits and all(differs))


def _resample(mode: str, site: Site, x: Lazy, size: Any, *rest: Any) -> Lazy:
    dims = _dimensions(mode, site, x.shape[2:], site.shape[2:], rest)
    i = coordinates(site.shape)
    sources = [each.sources(at) for each, at in zip(dims, i[2:], strict=True)]
    is_nearest = len(_TAPS[mode]) == 1
    x = x if is_nearest else x.widened()

    def blend(index: Sequence[Index]) -> Lazy:
        if len(index) == x.rank:
            return Lazy((), x.at(index))
        (place, _, weight), *others = sources[len(index) - 2]
        total = blend((*index, place))
        total = total if is_nearest else total * weight
        for place, _, weight in others:
            total = call("multiply_add", blend((*index, place)), weight, total)
        return total

    return Lazy(site.shape, blend(i[:2]).body)


def _resample_backward(mode: str, site: Site, grad: Lazy, _: Any, __: Any, *rest: Any) -> Lazy:
    dims = _dimensions(mode, site, site.shape[2:], grad.shape[2:], rest)
    if not all(isinstance(each.covers, int) for each in dims):
        raise Unsupported("its scale changes between calls")
    covers = Covers(site.shape, dims)  # type: ignore[arg-type]
    grad = covers.of(grad.widened())
    for each, position, window in zip(dims, covers.at, covers.windows, strict=True):
        if each.is_exact and each.taps == 1 and each.ratio[1] == 1:
            continue  # Each of those results is a copy of the element.
        is_tap, weight = lift(False, torch.bool), lift(0, grad.dtype)
        for _, place, share in each.sources(window):
            is_here = place.eq(_number(position, torch.int32))
            is_tap, weight = is_tap | is_here, weight + where(is_here, share.to(grad.dtype), 0)
        grad = where(_shaped(is_tap.body, grad), grad * _shaped(weight.body, grad), 0)
    return covers.total(site, grad)


def _shaped(body: Scalar, like: Lazy) -> Lazy:
    return Lazy(like.shape, body)


#: The ops, with the mode of each.
MODES = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)},
    **{f"upsample_{name}": "linear" for name in ("linear1d", "bilinear2d", "trilinear3d")},
    "upsample_bicubic2d": "cubic",
}
for _name, _mode in MODES.items():
    rule(f"{_name}.default")(partial(_resample, _mode))
    rule(f"{_name}_backward.default")(partial(_resample_backward, _mode))
