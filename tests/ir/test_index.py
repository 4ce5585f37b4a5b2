"""Index simplification against plain integers."""

import itertools
import operator
import random

import pytest

from torchfuse.ir.index import Axis, Symbol, at_most, bounds, clamp, evaluate, total
from torchfuse.ir.layout import contiguous_strides, index_at, offset_at

N = Symbol("n", 2, 3)
AXES = [Axis("i", 4), Axis("j", 6), Axis("k", N)]


def points():
    for n in (2, 3, 5):
        for i, j, k in itertools.product(range(4), range(6), range(n)):
            yield dict(zip([*AXES, N], (i, j, k, n), strict=True))


def random_index(rng, depth):
    """A simplified index, and a function that computes it as it was written."""
    if not depth:
        leaf = rng.choice([*AXES, *AXES, N, rng.randint(-7, 7)])
        return leaf, lambda point: point.get(leaf, leaf)
    left, plain_left = random_index(rng, depth - 1)
    op = rng.choice(["+", "+", "-", "*", "//", "%", "clamp"])
    if op in "+-":
        right, plain_right = random_index(rng, depth - 1)
        sign = 1 if op == "+" else -1
        return total([left, right * sign]), lambda p: plain_left(p) + sign * plain_right(p)
    size = rng.choice([1, 2, 3, 4, 6, 12, 24, N, N * 2, N * 6, N + 1])
    if op == "clamp":
        return clamp(left, size), lambda p: max(0, min(plain_left(p), evaluate(size, p)))
    function = {"*": operator.mul, "//": operator.floordiv, "%": operator.mod}[op]
    return function(left, size), lambda p: function(plain_left(p), evaluate(size, p))


@pytest.mark.parametrize("first", range(0, 600, 200))
def test_values_bounds_and_comparisons_hold_at_every_point(first):
    for seed in range(first, first + 200):
        rng = random.Random(seed)
        index, plain = random_index(rng, rng.randint(1, 4))
        ends, nonnegative = bounds(index), at_most(0, index)
        for point in rng.sample(list(points()), 40):
            value = plain(point)
            assert evaluate(index, point) == value, (seed, index, point)
            assert not ends or evaluate(ends[0], point) <= value <= evaluate(ends[1], point), seed
            assert value >= 0 or not nonnegative, seed


@pytest.mark.parametrize("shape", [(24, N), (2, 12, N), (N, 24), (6, N, 4), (3, 8, N)])
def test_a_reshape_and_its_inverse_leave_no_division(shape):
    flat, strides = offset_at(AXES, contiguous_strides((4, 6, N))), contiguous_strides(shape)
    assert offset_at(index_at(flat, shape, strides), strides) is flat
