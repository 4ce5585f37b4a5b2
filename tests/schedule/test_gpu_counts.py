"""What the loops, rows, columns and chains of a GPU waste, counted on NVRTC's own PTX."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, long, randn

from benchmarks import gpu_counts
from benchmarks.gpu_cases import CASES


@pytest.mark.parametrize(
    ("case", "dtype", "is_odd", "megabytes"),
    [
        ("kernel/add_layer_norm", "bfloat16", True, 0.5),
        ("kernel/short_row_softmax", "float32", True, 0.5),
        ("kernel/transposed_add", "bfloat16", False, 0.5),
        ("kernel/transposed_add", "float32", True, 0.5),
        long("kernel/middle_axis_softmax", "float32", True, 3),
        long("kernel/rotary_embedding", "bfloat16", True, 1),
        long("hard/transposed_row_sum", "bfloat16", True, 3),
        long("hard/transposed_add_norm", "float32", False, 2),
        long("hard/rgb_to_planes", "bfloat16", True, 1),
        long("hard/group_norm_last_64", "bfloat16", False, 2),
        long("hard/softmax_50257", "float32", True, 1),
        long("hard/rms_norm_train_16384", "float32", False, 1),
    ],
)
def test_nothing_is_wasted(nvrtc, case, dtype, is_odd, megabytes):
    torch.compiler.reset()
    summary, _ = gpu_counts.count(CASES[case], int(megabytes * 1e6), dtype, is_odd)
    assert [*summary.misses()] == []
    assert summary.widest_load == 16


@pytest.mark.parametrize(
    ("case", "dtype"), [long("chain/distances", "float32"), long("chain/nearest_3", "bfloat16")]
)
def test_points_come_in_whole_sectors(nvrtc, case, dtype):
    torch.compiler.reset()
    summary, _ = gpu_counts.count(CASES[case], 12_000_000, dtype, True)
    assert [*summary.misses()] == []


@pytest.mark.gpu
@pytest.mark.parametrize("length", [16_384, long(16_381)])
def test_partial_columns_in_shared_memory(length):
    inputs = randn(19, length, grad=True), randn(length, grad=True), randn(length, grad=True)
    check(lambda x, w, b: F.layer_norm(x, w.shape, w, b), *inputs, target="gpu", scale=8)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, long(torch.float32)])
@pytest.mark.parametrize(("channels", "groups"), [long(16, 4), (40, 8)])
def test_groups_of_a_few_channels(channels, groups, dtype):
    x = randn(8, 33, 33, channels, dtype=dtype).permute(0, 3, 1, 2)
    check(
        lambda x: F.group_norm(x, groups).contiguous(memory_format=torch.channels_last),
        x,
        target="gpu",
        scale=4,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dims", [long((0,)), long((1,)), (0, 1)])
@pytest.mark.parametrize("side", [long(520), 521])
def test_a_transposed_operand_of_a_sum(dims, side):
    x, y = (torch.randint(-3, 4, (side, side)).float() for _ in range(2))
    check(lambda x, y: (x * y.t()).sum(dims), x, y, target="gpu", kernels=1)
