"""Chains on a GPU: sweeps over pairs of points, in linear memory."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from harness import HAS_GPU, assert_same, compiled, fresh, kernels_in, long, randn, with_gradients
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree

import torchfuse
from torchfuse.runtime.emulator import reversed_threads
from torchfuse.runtime.rtc import compile_gpu
from torchfuse.targets import parse_target

#: Few multiprocessors, so that sizes which an emulator can run give a thread several rows.
SMALL_CARD = "hip:gfx1103"


def squared(x, y):
    return (x[..., None, :] - y[..., None, :, :]).square().sum(-1)


def nearest(x, y):
    return squared(x, y).min(-1)


def kernel_sums(x, y, weights):
    return (-squared(x, y) / 8).exp() @ weights


def sinkhorn(x, y, g):
    cost = squared(x, y)
    f = -(g - cost).logsumexp(1)
    return f, -(f[:, None] - cost).logsumexp(0)


def discrepancy(x, y):
    return (-torch.cdist(x, y, 1)).exp().mean()


def causal_attention(q, k, v):
    hidden = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT / 2).masked_fill(hidden, -math.inf).softmax(-1) @ v


def contrastive(a, b):
    logits, own = a @ b.T, torch.arange(len(a), device=a.device)
    return F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)


def masked_with_prologue(x, y, mask, scale):
    return (squared(x.tanh(), y * scale).masked_fill(mask, -1).amax(1) + 1).log()


def inputs_of(*shapes, dtype=torch.float32, grad=False):
    return [randn(*shape, dtype=dtype, grad=grad) for shape in shapes]


def off_by_one(x):
    """The same values, at an address that allows no wide load."""
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def report_on(function, *shapes, dtype=torch.float32, grad=False, target="cuda:sm_90"):
    with FakeTensorMode(allow_non_fake_inputs=True):
        inputs = [torch.empty(shape, dtype=dtype, requires_grad=grad) for shape in shapes]
        return torchfuse.explain(function, target=target)(*inputs)


def check_sweeps(function, *inputs, target="gpu", run=None, scale=4):
    """Against float64, and the same bits whichever thread runs first."""
    run = run or compiled(function, target)
    wide = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
            for x in inputs]  # fmt: skip
    inputs = fresh(inputs, target)
    got = with_gradients(run)(*inputs)
    flat = pytree.tree_leaves
    for ours, exact in zip(flat(got), flat(with_gradients(function)(*wide)), strict=True):
        assert_same(ours.cpu().contiguous(), exact.to(ours.dtype).contiguous(), scale)
    with reversed_threads():
        assert_same(with_gradients(run)(*inputs), got, scale=0)
    assert kernels_in(lambda: run(*inputs))
    return run


def sweeping(function, *inputs, target="cuda:sm_90"):
    """The text of its kernels, which must all be sweeps."""
    report = torchfuse.explain(function, target=target)(*inputs)
    assert not report.fallbacks
    assert all("shared_tile" in kernel.body for kernel in report.kernels)
    return "".join(kernel.body for kernel in report.kernels)


TRAINED = {
    "kernel sums": (kernel_sums, [(2, 150, 3), (2, 301, 3), (2, 301, 2)]),
    "sinkhorn": (sinkhorn, [(170, 2), (261, 2), (261,)]),
    "discrepancy": (discrepancy, [(190, 5), (131, 5)]),
    "attention": (causal_attention, [(2, 141, 4)] * 3),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", TRAINED)
def test_both_passes_agree_with_float64(name):
    function, shapes = TRAINED[name]
    inputs = inputs_of(*shapes, grad=True)
    sweeping(function, *inputs)
    check_sweeps(function, *inputs)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (kernel_sums, [(64,), (64,), (12,)]),
        (sinkhorn, [(3,), (3,), ()]),
        (causal_attention, [(16,)] * 3),
        (contrastive, [(16,)] * 2),
    ],
)
def test_no_square_is_stored_in_training(function, shapes):
    n = 20_000
    report = report_on(function, *((n, *shape) for shape in shapes), grad=True)
    assert not report.fallbacks
    assert sum(kernel.bytes_moved for kernel in report.kernels) < n * n // 2


@pytest.mark.gpu
def test_masks_prologues_and_an_epilogue():
    inputs = [*inputs_of((75, 6), (270, 6)), torch.rand(75, 270) < 0.7, randn(6)]
    assert sweeping(masked_with_prologue, *inputs).count("tanh(") == 6
    check_sweeps(masked_with_prologue, *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes(dtype):
    inputs = [x.abs() / 4 for x in inputs_of((40, 8), (300, 8), (300, 4), dtype=dtype)]
    sweeping(kernel_sums, *inputs)
    check_sweeps(kernel_sums, *inputs, scale=1)


@pytest.mark.parametrize(
    ("target", "rows", "columns", "reached"),
    [("hip:gfx942", 19, 25_000, "work_i64"), (SMALL_CARD, 3100, 1100, "row1")],
)
def test_ties_nans_and_infinities_pick_the_column_that_eager_does(target, rows, columns, reached):
    x, y = (torch.randint(-4, 5, (2, n, 2)).float() for n in (rows, columns))
    x[0, 1, 0], x[0, 2, 1] = math.nan, math.inf
    y[1, 700, 0] = y[1, 1030, 1] = math.nan
    assert reached in sweeping(nearest, x, y, target=target)
    check_sweeps(nearest, x, y, target=target, scale=0)


def test_a_long_row_sums_as_closely_as_eager():
    x, y, weights = randn(16, 2), randn(300_000, 2), torch.rand(300_000)
    exact = kernel_sums(x.double(), y.double(), weights.double())
    sweeping(kernel_sums, x, y, weights, target=SMALL_CARD)
    got = compiled(kernel_sums, SMALL_CARD)(x, y, weights)
    assert ((got - exact) / exact).abs().max() < 4e-7


@pytest.mark.gpu
def test_a_symbolic_depth_is_unrolled_if_it_turns_out_short():
    def shaped(rows, columns, depth):
        return [x / depth**0.5 for x in inputs_of((rows, depth), (columns, depth), (columns,))]

    run = check_sweeps(kernel_sums, *shaped(70, 90, 3), run=compiled(kernel_sums, "gpu", True))
    with torch.compiler.set_stance("fail_on_recompile"):
        for sizes in [(100, 257, 3), (2, 3, 5), (30, 40, 65)]:
            check_sweeps(kernel_sums, *shaped(*sizes), run=run)
    inputs = shaped(70, 90, 5)
    for x in inputs:
        torch._dynamo.maybe_mark_dynamic(x, list(range(x.dim())))
    sweeping(kernel_sums, *inputs)


def test_a_square_that_is_a_result_is_written_once():
    def weights(x, y):
        return (-squared(x, y)).softmax(-1)

    inputs = inputs_of((700, 2), (1030, 2))
    assert "row1" in sweeping(weights, *inputs, target=SMALL_CARD)
    check_sweeps(weights, *inputs, target=SMALL_CARD)


@pytest.mark.parametrize(
    ("columns", "depth", "dtype"),
    [
        (1027, 3, torch.bfloat16),
        long(1024, 4, torch.float32),
        long(1029, 16, torch.float32),
        long(1026, 6, torch.float16),
    ],
)
def test_a_square_is_stored_in_packs_whatever_its_pitch(columns, depth, dtype):
    def distances(x, y):
        return (x[:, :, None] - y[:, None]).abs().sum(-1)

    x, y = (torch.randint(-4, 5, (2, n, depth)).to(dtype) for n in (333, columns))
    assert "result0[1]" in sweeping(distances, x, y, target=SMALL_CARD)
    run = check_sweeps(distances, x, y, target=SMALL_CARD, scale=0)
    assert torch.equal(run(*map(off_by_one, (x, y))), distances(x, y))


@pytest.mark.parametrize("depth", [16, long(2), long(30), long(64)])
def test_points_at_any_address(depth):
    """At a depth of 16 or more, the points are laid down where their tile will be."""
    inputs = [x / depth**0.5 for x in inputs_of((70, depth), (1300, depth), (1300,))]
    run = check_sweeps(kernel_sums, *inputs, target=SMALL_CARD)
    assert torch.equal(run(*map(off_by_one, inputs)), run(*inputs))


@pytest.mark.gpu
def test_a_shallow_product_updates_its_result_in_place():
    def update(total, a, b):
        return total.add_(a @ b)

    inputs = [torch.randint(-4, 5, s).float() for s in [(2, 130, 21), (2, 130, 16), (2, 16, 21)]]
    sweeping(update, *fresh(inputs))
    got = compiled(update, "gpu")(*fresh(inputs, "gpu"))
    assert torch.equal(got.cpu(), update(*inputs))


@pytest.mark.parametrize(
    ("rows", "depth", "is_generated"), [(999, 16, True), (999, 17, False), (16, 16, False)]
)
def test_only_shallow_products_leave_the_library(rows, depth, is_generated):
    assert bool(report_on(F.linear, (rows, depth), (999, depth)).fallbacks) != is_generated


@pytest.mark.parametrize(
    ("columns", "depth", "dtype"),
    [(9000, 65, torch.float32), (9000, 48, torch.float64), (12, 3, torch.float32)],
)
def test_a_chain_is_refused_if_it_is_deep_or_narrow(columns, depth, dtype):
    report = report_on(nearest, (9000, depth), (columns, depth), dtype=dtype)
    assert "chain" not in {kernel.kind for kernel in report.kernels}
    assert "chain_is_slower" in {refusal.code for refusal in report.refusals}


@pytest.mark.skipif(HAS_GPU, reason="the op that torch picks depends on the card")
def test_fused_attention_stays_with_the_vendor():
    report = report_on(F.scaled_dot_product_attention, *[(2, 4, 999, 8)] * 3, grad=True)
    assert not report.kernels
    assert ["fused kernels" in each.reason for each in report.fallbacks] == [True, True]


def deepest_kernels(target):
    n = 100_000
    report = report_on(kernel_sums, (n, 64), (n, 64), (n, 4), grad=True, target=target)
    assert [kernel.kind for kernel in report.kernels] == ["chain", "chain"]
    return [compile_gpu(kernel.source, parse_target(target)) for kernel in report.kernels]


def test_nvrtc_reads_the_tile_16_bytes_at_a_time_and_spills_nothing(nvrtc):
    for binary in deepest_kernels("cuda:sm_90"):
        assert set(re.findall(r"(\d+) bytes (?:spill|stack)", binary.log)) == {"0"}
        assert "warning" not in binary.log
        until_a_team_is_joined = binary.ptx.partition("st.shared.f32")[0]
        widths = re.findall(r"ld\.shared\.(v\d)?", until_a_team_is_joined)
        assert len(widths) >= 16
        assert {*widths} == {"v4"}


def test_hiprtc_spills_nothing(hiprtc):
    for binary in deepest_kernels("hip:gfx942"):
        assert set(re.findall(r"(?:bytes/lane\]|VGPRs Spill): (\d+)", binary.log)) == {"0"}
