"""Each form's schedule, as statements."""

import math

import pytest
import torch
from middle import CPU, GPU, elements_written, schedule_of, statements

from torchfuse.codegen.cross_thread import lower_thread_reductions
from torchfuse.ir.index import at_most
from torchfuse.ir.scalar import Apply
from torchfuse.ir.term import find
from torchfuse.schedule.statements import (
    Binding,
    Declare,
    For,
    HelperCall,
    LaneReduce,
    Method,
    MovePack,
    Prefetch,
    SharedSlots,
    ThreadReduce,
    Transpose,
    Vector,
    Write,
    every,
)
from torchfuse.targets import CPU_TARGETS


def softmax(x):
    return x.softmax(1)


def row_sum(x):
    return x.sum(1)


def column_sum(x):
    return x.sum(0)


def both_sums(x):
    return x.sum(0), x.sum(1)


def transposed(x):
    return x.t().contiguous()


@pytest.mark.parametrize("target", [CPU, GPU], ids=str)
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (torch.neg, (4099,)),
        (lambda x: x + x[0], (700, 13)),
        (transposed, (70, 45)),
        (lambda x: (x + 1, x.t().contiguous()), (67, 40)),
        (softmax, (37, 5)),
        (softmax, (3, 2100)),
        (lambda x: (x + 1, x.sum(1)), (2, 33_003)),
        (lambda x: x.softmax(0), (9, 300)),
        (lambda x: (x + 1, x.sum(0)), (259, 70)),
        (lambda x: (x + 1, *both_sums(x)), (21, 36)),
    ],
)
def test_every_element_of_every_result_is_written_once(function, shape, target):
    results = function(torch.empty(shape))
    sizes = [each.numel() for each in (results if isinstance(results, tuple) else [results])]
    written = elements_written(schedule_of(function, shape, target=target))
    assert [written[f"out{k}"] for k in range(len(written))] == [
        dict.fromkeys(range(size), 1) for size in sizes
    ]


def on_cpu(function, *shape, **settings):
    return schedule_of(function, shape, target=CPU, **settings)


def tasks(scheduled, stage=0):
    [count] = [
        s.axis.extent for s in statements(scheduled, For, stage) if s.binding is Binding.TASKS
    ]
    return count


@pytest.mark.parametrize(
    ("function", "shape", "counts"),
    [
        (torch.neg, (10, 4096), [10]),
        (transposed, (128, 192), [24]),
        (row_sum, (50, 1000), [50]),
        (row_sum, (2, 1 << 16), [8, 2]),
        (row_sum, (640, 6), [10]),
        (column_sum, (100, 2048), [2]),
        (column_sum, (640, 100), [10, 1]),
        (both_sums, (640, 100), [10, 1]),
    ],
)
def test_cpu_tasks_in_each_stage(function, shape, counts):
    scheduled = on_cpu(function, *shape)
    assert [tasks(scheduled, k) for k in range(len(scheduled.stages))] == counts


@pytest.mark.parametrize(
    ("instructions", "dtype", "length", "side"),
    [
        ("AVX2", torch.float32, 512, 32),
        ("AVX2", torch.float32, 2048, 64),
        ("AVX2", torch.float64, 2048, 32),
        ("AVX512", torch.float32, 2048, 32),
        ("AVX512", torch.bfloat16, 512, 64),
    ],
)
def test_the_side_of_a_cpu_tile(instructions, dtype, length, side):
    target = CPU_TARGETS[instructions]
    scheduled = schedule_of(transposed, (length, length), target=target, dtype=dtype)
    assert [each.capacity for each in statements(scheduled, Transpose)] == [(side,) * 3]


@pytest.mark.parametrize(("size", "threaded"), [(30_000, False), (300_000, True)])
def test_the_cpu_wakes_threads_only_where_eager_would(size, threaded):
    [stage] = on_cpu(torch.lgamma, size).stages
    assert all(at_most(each.index + 1, each.limit) for each in stage.worth_threads) == threaded


@pytest.mark.parametrize(("dtype", "lanes"), [(torch.int16, 8), (torch.float64, 4)])
def test_the_widest_type_sets_the_lanes(dtype, lanes):
    [function] = on_cpu(torch.neg, 64, dtype=dtype).stages[0].functions
    assert function.lanes.extent == lanes


def test_only_the_tail_of_a_row_is_masked():
    vectors = statements(on_cpu(torch.neg, 21), Vector)
    assert [(each.start == 16, each.count) for each in vectors] == [(False, None), (True, 5)]


def test_a_large_row_sum_has_four_accumulators_and_a_small_one_has_one():
    counts = [len(statements(on_cpu(row_sum, rows, 512), Declare)) for rows in (64, 2)]
    assert counts == [4, 1]


def test_short_rows_lie_across_the_lanes():
    short, longer = on_cpu(softmax, 100, 6), on_cpu(softmax, 100, 60)
    assert [each.is_store for each in statements(short, Transpose)] == [False, True]
    assert statements(short, LaneReduce) == []
    assert [each.reducer for each in statements(longer, LaneReduce)] == ["peak", "sum"]


def test_the_next_row_is_prefetched_only_where_rows_are_swept_again():
    ahead = statements(on_cpu(softmax, 512, 512), Prefetch)
    assert {each.load.buffer.name for each in ahead} == {"in0", "out0"}
    assert statements(on_cpu(row_sum, 512, 512), Prefetch) == []


def test_a_large_loop_prefetches_only_what_it_will_come_to():
    def prefetched(function, *shape):
        return {each.load.buffer.name for each in statements(on_cpu(function, *shape), Prefetch)}

    assert prefetched(torch.exp, 512, 512) == {"in0", "out0"}
    assert prefetched(lambda x: x[:, :256].exp(), 1024, 4096) == {"out0"}
    assert prefetched(torch.exp, 64, 64) == set()
    taps = statements(on_cpu(lambda x: x[2:] + x[1:-1] + x[:-2], 1 << 18), Prefetch)
    assert len({each.load for each in taps}) == 2


@pytest.mark.parametrize(("function", "op"), [(torch.exp, "round_clean_bf16"), (torch.tan, "cast")])
def test_rounding_looks_for_a_nan_only_where_one_may_have_low_bits(function, op):
    [write] = statements(on_cpu(function, 64, dtype=torch.bfloat16), Write)
    assert [each.op for each in find(Apply, write.stores) if each.dtype == torch.bfloat16] == [op]


def on_gpu(function, *shape, **settings):
    return schedule_of(function, shape, target=GPU, **settings)


@pytest.mark.parametrize(
    ("function", "shape", "teams", "method"),
    [
        (row_sum, (9000, 32), (8, 1), Method.WARP),
        (row_sum, (9000, 1024), (64, 1), Method.BLOCK),
        (column_sum, (96, 9000), (8, 32), Method.DISCRETE),
        (column_sum, (3, 9000), (1, 256), None),
        (both_sums, (9000, 1024), (128, 1), Method.BLOCK),
    ],
)
def test_a_team_and_the_helper_that_joins_it(function, shape, teams, method):
    scheduled = on_gpu(function, *shape)
    assert [(s.threads, s.stride) for s in statements(scheduled, ThreadReduce)] == [teams]
    [function] = scheduled.stages[0].functions
    lowered = list(every(lower_thread_reductions(function, GPU.warp_size).body))
    assert not any(isinstance(each, ThreadReduce) for each in lowered)
    assert [s.method for s in lowered if isinstance(s, HelperCall)] == [method] * bool(method)
    assert isinstance(lowered[0], SharedSlots) == (method in (Method.BLOCK, Method.DISCRETE))


@pytest.mark.parametrize(
    ("length", "loads", "reducers"),
    [(4096, 1, ["peak", "sum"]), (40_000, 1, ["peak", "sum"]), (60_000, 2, ["softmax"])],
)
def test_a_row_is_loaded_once_if_it_fits_and_else_twice(length, loads, reducers):
    scheduled = on_gpu(softmax, 512, length)
    moves = statements(scheduled, MovePack)
    assert sum(each.buffer.name == "in0" for each in moves) == loads
    assert [each.reducer for each in statements(scheduled, ThreadReduce)] == reducers
    assert scheduled.bytes_moved == (loads + 1) * 512 * length * 4


@pytest.mark.parametrize(
    ("dtype", "length", "width"),
    [(torch.float32, 64, 4), (torch.bfloat16, 64, 8), (torch.float32, 66, 4)],
)
def test_packs_are_as_wide_as_the_rows_allow(dtype, length, width):
    moves = statements(on_gpu(softmax, 9, length, dtype=dtype), MovePack)
    assert {(move.pack.at[-1].extent, move.aligned) for move in moves} == {(width, True)}


def test_few_long_rows_are_split_over_blocks():
    first, second = on_gpu(row_sum, 2, 1 << 22).stages
    assert first.functions[0].blocks >= GPU.multiprocessors
    assert second.functions[0].blocks <= 2


def test_a_shared_tile_has_an_odd_pitch():
    [copy] = statements(on_gpu(transposed, 100, 100), Transpose)
    assert math.gcd(copy.capacity[2], 32) == 1


def test_the_tiles_of_one_launch_fit_in_shared_memory():
    def function(*inputs):
        return [x.t().contiguous() for x in inputs]

    scheduled = schedule_of(function, *[(40 + k, 60 + k) for k in range(16)], target=GPU)
    tiles = statements(scheduled, Transpose)
    assert 1 < len(tiles) <= GPU.shared_bytes // (32 * 33 * 4)


@pytest.mark.parametrize(("rows", "dtype"), [(1 << 15, torch.int32), (1 << 17, torch.int64)])
def test_the_width_of_indices(rows, dtype):
    scheduled = schedule_of(torch.add, (rows, 1), (1 << 15,), target=GPU)
    assert scheduled.index_dtype == dtype
