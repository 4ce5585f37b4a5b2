"""Arithmetic has the bits of eager on the same device."""

import pytest
import torch
import torch.nn.functional as F
from fake_gpu import on_fake_gpu
from harness import HAS_GPU, check, fresh, on_each_target

from torchfuse.ir.dtypes import HALVES

aten = torch.ops.aten
FLOATS = [torch.float32, torch.float64, *HALVES]
SPECIAL = [0.0, -0.0, 1, -1, 0.3, -0.3, -2.5, 88, -104, 6e4, torch.inf, -torch.inf, torch.nan, 3]


def operands(dtype):
    """Whole vectors of them, since eager's CPU kernels round otherwise in a loop's tail."""
    special = torch.tensor([*SPECIAL, 0.5, 7]).double()
    a, b = torch.randn(2, 768).double() * 10.0 ** torch.randint(-1, 3, (2, 768))
    a, b = torch.cat([a, special.repeat(16)]), torch.cat([b, special.repeat_interleave(16)])
    return a.to(dtype), b.to(dtype), torch.randn(1024).to(dtype), torch.tensor(0.37).double()


def assert_same_bits(got, want):
    for k, (a, b) in enumerate(zip(got, want, strict=True)):
        same = (a == b) & (a.signbit() == b.signbit()) | a.isnan() & b.isnan()
        assert a.dtype == b.dtype
        assert same.all(), f"result {k}: {a[~same][:3]} should be {b[~same][:3]}"


def check_bits(function, *inputs, target):
    run = check(function, *inputs, target=target)
    assert_same_bits(run(*fresh(inputs, target)), function(*fresh(inputs, target)))


def truncated(a, b):
    return torch.div(a, b, rounding_mode="trunc")


def sums_and_products(a, b, c, s):
    return (
        a + 0.3, 0.3 - a, a * 0.3, a + s, s - a, a * s, s * a, a.add(b, alpha=0.3),
        a.sub(b, alpha=0.3), a.addcmul(b, c), a.addcmul(b, c, value=0.3), a.addcdiv(b, c),
        aten.addcdiv(a, b, c, value=0.3), a.lerp(b, 0.8), a.lerp(b, c), a**2, a**3, a**-2,
    )  # fmt: skip


def quotients(a, b, c, s):
    return (
        a / 0.3, a / s, s / a, a // b, a // 0.3, a // s, s // a, a % b, a % 0.3, a.fmod(b),
        truncated(a, b), truncated(a, 0.3), truncated(a, s), truncated(s, a), truncated(a, b[:1]),
    )  # fmt: skip


@on_each_target
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("function", [sums_and_products, quotients])
def test_arithmetic_rounds_where_eager_does(function, dtype, target):
    check_bits(function, *operands(dtype), target=target)


@on_each_target
@pytest.mark.parametrize("dtype", FLOATS)
def test_ldexp_is_exact_at_any_exponent(dtype, target):
    exponents = torch.cat([torch.randint(-300, 300, (768,)), torch.randint(-3000, 3000, (256,))])
    check_bits(
        lambda x, n: [x.ldexp(n), x.ldexp(n.int())], operands(dtype)[0], exponents, target=target
    )


@on_each_target
def test_no_sum_is_negative_zero(target):
    function = lambda x: (x.sum(1), x.mean(1), x.nansum(1), x[0].dot(x[1].exp()), x.prod(1))
    check_bits(function, torch.full((4, 1), -0.0), target=target)


@on_each_target
@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_wrap_into_narrow_integers(dtype, target):
    x = torch.tensor([-1, -1.5, -200, 255, 256, 300, -4e4, 4e4, 0.5, -0.5]).to(dtype)
    narrow = torch.uint8, torch.int8, torch.int16
    check(lambda x: [(x.to(n), x.to(n).float()) for n in narrow], x, target=target)


@on_each_target
def test_a_large_float64_keeps_its_low_byte(target):
    check(lambda x: x.byte(), torch.tensor([7, -9]) + torch.tensor(3e9).double(), target=target)


def fused(a, b, c):
    """A float32 multiply-add that rounds once."""
    return (a.double() * b.double() + c.double()).float()


@pytest.mark.skipif(HAS_GPU, reason="the tests above compare with the GPU itself")
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_a_gpu_follows_eagers_gpu_kernels(dtype):
    def function(a, b, c, host, device):
        return (
            a + 0.3, 0.3 - a, host + a, a + device, host * a, a * device, a.add(b, alpha=0.3),
            a / 0.3, a / 7, a / host, a / device, truncated(a, 0.3), truncated(a, b), a**3,
            a.addcmul(b, c), a.addcmul(b, c, value=0.3), a.addcdiv(b, c, value=0.3),
            F.threshold(a, 0.3, 5), F.softshrink(c, 0.3) + 0,
        )  # fmt: skip

    *tensors, _ = operands(dtype)
    (a, b, c), s, k = (x.float() for x in tensors), torch.tensor(0.37), torch.tensor(0.3)
    rounded = lambda x: x.to(dtype).float()
    want = (
        a + k, k - a, s + a, a + rounded(s), s * a, a * rounded(s), fused(k, b, a),
        a * (1 / 0.3), a * (1 / 7), a * (1 / s), a / rounded(s), (a * (1 / k)).trunc(),
        rounded(a / b).trunc(), rounded(a * a) * a,
        fused(b, c, a), fused(k, b * c, a), fused(k, b / c, a),
        torch.where(a <= rounded(k), 5, a), F.softshrink(c, float(rounded(k))) + 0,
    )  # fmt: skip
    got = on_fake_gpu(function, *tensors, s, s, on_host=[3])
    assert_same_bits(got, [each.to(dtype) for each in want])
