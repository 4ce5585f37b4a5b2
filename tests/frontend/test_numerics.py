"""Eager's answers where fusion compilers tend to lose them."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, check, compiled, fresh, on_each_target, randn

from torchfuse.ir.dtypes import HALVES

INF, NAN = torch.inf, torch.nan
SPECIAL = torch.tensor([0.0, -0.0, 1, -1, 0.3, -2.5, 1e-40, 88, -104, 3e38, INF, -INF, NAN])


def same_bits(function, *inputs, target="cpu"):
    ours, theirs = fresh(inputs, target), fresh(inputs, target)
    got, want = check(function, *inputs, target=target)(*ours), function(*theirs)
    for a, b in zip(got, want, strict=True):
        assert torch.equal(a.isnan(), b.isnan())
        assert torch.equal(a.nan_to_num(0), b.nan_to_num(0))
        assert torch.equal(a.signbit() | a.isnan(), b.signbit() | b.isnan())


@on_each_target
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, *HALVES])
def test_arithmetic_has_eagers_bits_with_each_op_rounded(dtype, target):
    values = torch.cat([SPECIAL, randn(60)]).to(dtype)
    function = lambda a, b: (a * b + a, (a - b) / b, (a + b) - b, a * 0, -(a * a), (a * b).abs())
    same_bits(function, values[:, None], values, target=target)


def test_rounding_to_bfloat16_keeps_every_nan():
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    functions = (torch.exp, torch.tanh, torch.erf, torch.log, torch.sin, F.silu, F.gelu)
    results = compiled(lambda x: [f(x) * 3 for f in functions] + [x[:, None].softmax(1)])(every)
    assert all(result[every.isnan()].isnan().all() for result in results)
    wide = torch.tensor([0x7FFFFFFF, -1, 0x7F800001], dtype=torch.int32).view(torch.float32)
    assert compiled(lambda x: (x.abs().bfloat16(), (x * 2).bfloat16()))(wide)[0].isnan().all()


@on_each_target
@pytest.mark.parametrize("dtype", HALVES)
def test_a_recomputed_value_equals_its_stored_maximum(dtype, target):
    inputs = randn(9, 70, dtype=dtype, grad=True), randn(9, 70, dtype=dtype, grad=True)
    check(lambda x, y: (x * y).amax(1), *inputs, target=target)


@on_each_target
@pytest.mark.parametrize("length", [5, 100])
def test_masked_and_infinite_rows(length, target):
    x = randn(20, length)
    x[0], x[1], x[2, 1], x[3, 2] = torch.finfo(x.dtype).min, -INF, INF, NAN
    function = lambda x: ((x * 0.3).softmax(1), x.log_softmax(1), x.logsumexp(1), x.min(1))
    check(function, x, target=target)


@on_each_target
@pytest.mark.parametrize(
    ("length", "dim", "dtype"),
    [
        *((length, 1, torch.float32) for length in (1, 5, 300, 70_001)),
        (300, 0, torch.float32),
        (70_001, 1, torch.float64),
        (300, 1, torch.bfloat16),
    ],
)
def test_logsumexp_of_special_values(length, dim, dtype, target):
    """A row of 70,001 is too long for a GPU's registers, so its maximum and sum share a sweep."""
    special = [NAN, INF, -INF, torch.finfo(dtype).max, 0.5]
    ends = torch.cartesian_prod(*[torch.tensor(special, dtype=dtype)] * 2)
    x = randn(2, len(ends), length, dtype=dtype)
    x[1] = -INF
    x[..., 0], x[..., -1] = ends.unbind(1)
    x = x.flatten(0, 1).movedim(1, dim).contiguous()
    [ours] = fresh([x], target)
    got = check(lambda x: x.logsumexp(dim), x, target=target, kernels=1)(ours)
    # `check` scales its tolerance by the mean result, which the largest float makes useless.
    close = 1e-2 if dtype in HALVES else 1e-5
    torch.testing.assert_close(got, ours.logsumexp(dim), rtol=close, atol=close, equal_nan=True)


@on_each_target
def test_logsumexp_of_empty_rows(target):
    check(lambda x: (x.logsumexp(1), x.logsumexp(0)), randn(3, 0), target=target)


@on_each_target
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_integers_wrap_and_round_as_in_eager(dtype, target):
    info = torch.iinfo(dtype)
    a = torch.tensor([info.min, info.max, 0, 1, 7, 100]).to(dtype)[:, None]
    b = torch.tensor([1, 3, info.max, 250, 249]).to(dtype)
    function = lambda a, b: (a + b, a * b, a + 1 > a, -a, a.abs(), a // b, a % b, a << b, a.sum())
    check(function, a, b, target=target)


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((1 << 22,), 0), ((1 << 20, 4), 0), ((5, 1 << 19), 1), ((50000, 5, 9), (0, 2))],
)
def test_long_sums_do_not_drift(shape, dim):
    x = torch.full(shape, 0.1)
    error = compiled(lambda x: x.sum(dim))(x) / x.double().sum(dim) - 1
    assert error.abs().max() < 4e-6


@on_each_target
def test_variance_survives_a_large_mean(target):
    [x] = fresh([randn(4, 3000) + 1e4], target)
    got = compiled(lambda x: x.var(1), target)(x)
    torch.testing.assert_close(got.double(), x.double().var(1), rtol=1e-4, atol=0)


@on_each_target
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(7, 1000), (3, 70001)])
def test_equal_values_have_no_spread(shape, dtype, target):
    def function(x, columns):
        spreads = x.std(1), columns.var(0), torch.var_mean(x, 1)[1] - x[:, 0]
        norms = F.layer_norm(x, x.shape[1:]), F.group_norm(x[None], len(x))
        return spreads, norms

    x = (torch.rand(shape[0], 1, dtype=dtype) * 1e5).repeat(1, shape[1])
    check(function, x, x.t().contiguous(), target=target, scale=0)
    # Here eager's CPU kernel leaves a rounding error, which its GPU kernel does not.
    run = compiled(lambda x: F.batch_norm(x, None, None, training=True), target)
    assert not run(*fresh([x.t().contiguous()], target)).any()


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 1e-6), (torch.bfloat16, 8e-3)])
def test_the_deviation_of_huge_and_of_tiny_values(dtype, rtol, target):
    x = (randn(1000, 4) * torch.tensor([3e18, 1e37, 1e-30, 1])).to(dtype)
    run = check(lambda x: x.std(0), x, target=target, kernels=1)
    torch.testing.assert_close(run(x), x.std(0), rtol=rtol, atol=0)


@pytest.mark.parametrize("rows", [64, 127, 259])
def test_every_row_reaches_a_wide_column_sum(rows):
    x = torch.randint(9, (rows, 300)).float()
    check(lambda x: torch.cat([x, x * 2, -x], 1).sum(0), x, kernels=1, scale=0)


def test_the_bits_do_not_depend_on_the_number_of_threads():
    def function(x, w):
        return x.sum(), x.sum(0), (x * w).var(1), x.softmax(0), x.softmax(1)

    run, inputs, before = compiled(function), (randn(700, 333), randn(333)), torch.get_num_threads()
    try:
        results = []
        for threads in (1, 2, 3, 7):
            torch.set_num_threads(threads)
            results.append(run(*inputs))
    finally:
        torch.set_num_threads(before)
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])
    assert_same(results[0], function(*inputs), scale=4)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
@pytest.mark.parametrize(
    ("function", "wraps"),
    [
        (lambda x, i: x[i] + 1, True),
        (lambda x, i: F.embedding(i, x) + 1, False),
        (lambda x, i: x.index_select(1, i).sum(1), False),
        (lambda x, i: x[:3].gather(1, i[:, None]), False),
        (lambda x, i: torch.ones(5)[i], True),
    ],
    ids=["index", "embedding", "index_select", "gather", "constant"],
)
def test_a_bad_index_raises(function, wraps, target):
    x = randn(5, 5)
    run = check(function, x, torch.tensor([0, 4, -5 if wraps else 2]), target=target)
    for bad in (5, -6 if wraps else -1, 1 << 40):
        with pytest.raises(IndexError, match="index out of range"):
            run(x, torch.tensor([0, bad, 1]))


def test_integer_division_by_zero_raises_only_where_it_happens():
    run = check(lambda a, b: a // b, torch.arange(11), torch.arange(1, 12))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run(torch.arange(11), torch.arange(-10, 1))


ACTIVATIONS = [
    F.relu, F.gelu, lambda x: F.gelu(x, approximate="tanh"), F.silu, F.mish, F.elu, F.selu, F.celu,
    F.softplus, F.hardswish, F.hardsigmoid, F.hardtanh, F.leaky_relu, F.logsigmoid, F.softshrink,
    F.hardshrink, F.glu, F.softsign, torch.tanh, torch.sigmoid,
]  # fmt: skip


@on_each_target
def test_each_activation_and_its_gradient(target):
    inputs = [(randn(6, 50) * 3).requires_grad_() for _ in ACTIVATIONS]
    check(lambda *xs: [f(x) for f, x in zip(ACTIVATIONS, xs)], *inputs, target=target)  # noqa: B905


@on_each_target
def test_dot_norms_and_assignment_through_a_mask(target):
    def function(x, y):
        z = x * 2
        z[x > 0] = 3
        z[x[:, 0] < 0] = -1
        norms = torch._foreach_norm([x.bfloat16(), y], 2, dtype=torch.float32)
        return z, x[0].dot(y[1]), F.pairwise_distance(x, y), norms

    check(function, randn(5, 40), randn(5, 40), target=target, aten=["lift_fresh"])
