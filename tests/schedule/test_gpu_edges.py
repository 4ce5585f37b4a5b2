"""Rows that start or end within a pack, on a GPU."""

import pytest
import torch
import torch.nn.functional as F
from harness import HAS_GPU, check, compiled, kernels_in, long, randn
from middle import GPU, elements_written, schedule_of, statements

from torchfuse.schedule.statements import MovePack, Relay, RunCopy, Shift


def norm(x, weight):
    return F.layer_norm(x, weight.shape, weight, weight)


def looked_up(x, weight):
    rows = (x[:, 0].abs() * 3).long() % len(x)
    return (x[rows] * weight).softmax(-1)


PROGRAMS = {
    "loop": lambda x, weight: F.gelu(x + weight),
    "norm": norm,
    "columns": lambda x, weight: (x.sum(0) * weight, x.argmax(0)),
    "long": lambda x, weight: (x * x).mean(),
    "runs": lambda x, weight: x.view(2, -1, x.size(1)).transpose(0, 1).var((1, 2)),
    "slices": lambda x, weight: (x[:, 1:] - x[:, :-1] * weight[1:]).logsumexp(-1),
    "pieces": lambda x, weight: torch.cat([x[:, 1:], x * weight], -1),
    "lookup": looked_up,
    "scans": lambda x, weight: (x.cumsum(-1), (x * weight).flip(-1).cummax(-1).values),
    "division": lambda x, weight: (x * 99).int() // ((weight.abs() * 9).int() + 1),
    "bytes": lambda x, weight: torch.where(x > weight, x, 0).to(torch.int8) + 1,
}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, long(torch.bfloat16), long(torch.float64)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_odd_rows_give_eagers_answers(name, dtype):
    trains = name in ("loop", "norm")
    inputs = randn(38, 1031, dtype=dtype, grad=trains), randn(1031, dtype=dtype, grad=trains)
    check(PROGRAMS[name], *inputs, target="gpu", scale=8)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [each if each == "norm" else long(each) for each in PROGRAMS])
def test_one_program_takes_every_length_and_address(name):
    run, trains = None, name in ("loop", "norm")
    for length, offset in (1030, 0), (1031, 0), (1029, 0), (1031, 1), (1032, 0):
        x = randn(6 * length + offset)[offset:].view(6, length).requires_grad_(trains)
        inputs = x, randn(length, grad=trains)
        run = check(PROGRAMS[name], *inputs, target="gpu", scale=8, dynamic=True, run=run)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [513, 514, long(515)])
def test_a_scan_from_the_end_turns_the_lanes_at_each_length(length):
    check(lambda x: x.cumsum(-1), randn(5, length, grad=True), target="gpu", scale=8)


def test_a_write_in_place_leaves_the_neighbours_of_each_row():
    def function(x):
        x[:, 3:-2].mul_(2)

    check(function, randn(9, 1031), target="gpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_data_is_aligned_and_only_the_weight_is_shifted(dtype):
    scheduled = schedule_of(norm, (5, 1031), (1031,), target=GPU, dtype=dtype)
    moves = statements(scheduled, MovePack)
    assert all(each.aligned for each in moves)
    shifted = {each.source.name for each in statements(scheduled, Shift)}
    assert len({each.buffer for each in moves if each.pack.name in shifted}) == 1
    assert elements_written(scheduled)["out0"] == dict.fromkeys(range(5 * 1031), 1)


def in_place(x, weight):
    x.copy_((x * weight).softmax(-1))


SHORT_ROWS = {
    "loop": lambda x, weight: x * weight,
    "norm": lambda x, weight: (norm(x, weight), x.amax(-1)),
    "in place": in_place,
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", [long("loop"), "norm", "in place"])
@pytest.mark.parametrize(
    ("length", "dtype"),
    [(3, torch.bfloat16), long(3, torch.float32), long(25, torch.float64), (197, torch.float32)],
)
def test_many_short_rows_move_as_one_run(name, length, dtype):
    shapes = (70_001 // length, length), (length,)
    check(SHORT_ROWS[name], *(randn(*each, dtype=dtype) for each in shapes), target="gpu", scale=8)
    assert statements(schedule_of(SHORT_ROWS["norm"], *shapes, target=GPU, dtype=dtype), RunCopy)


def test_a_run_is_stored_once_and_not_past_its_end():
    scheduled = schedule_of(torch.mul, (2701, 25), (25,), target=GPU)
    assert statements(scheduled, RunCopy)
    assert elements_written(scheduled)["out0"] == dict.fromkeys(range(2701 * 25), 1)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [70_001, long(1 << 17)])
def test_few_columns_are_summed_in_whole_packs(rows):
    def function(x):
        return x.sum(0), x.amin(0)

    check(function, torch.randint(1, 5, (rows, 3)).float(), target="gpu")
    moves = statements(schedule_of(function, (rows, 3), target=GPU), MovePack)
    assert {each.pack.at[-1].extent for each in moves} == {4}


def into_a_slice(x, y):
    x[:, 3:-2] += y.t()[:, 3:-2]


ODD_PITCH = {
    "transposed load": lambda x, y: x + y.t(),
    "transposed store": lambda x, y: (
        x + 1,
        x * 2,
        (x > 0).t().contiguous(),
        (-x).t().contiguous(),
    ),
    "transposed slice": into_a_slice,
    "widened": lambda x, y: x.float() * y.t(),
    "columns": lambda x, y: x[:90].softmax(0),
    "columns in place": lambda x, y: x[:20].sub_(x[:20].amax(0)),
    "columns beside their sums": lambda x, y: (x[:50].sum(0), x[:50] * y[:, 0]),
    "transposed sum": lambda x, y: ((x * y.t()).sum(1), y.amax(0)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, long(torch.float32), long(torch.float64)])
@pytest.mark.parametrize("name", ODD_PITCH)
def test_tiles_and_columns_of_odd_pitch(name, dtype):
    shape = (515, 529) if name == "transposed sum" else (133, 275)
    x, y = (torch.randint(-4, 5, each).to(dtype) for each in (shape, shape[::-1]))
    check(ODD_PITCH[name], x, y, target="gpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*map(long, ODD_PITCH)])
def test_one_program_takes_every_pitch(name):
    run = None
    for rows, columns, offset in (
        (515, 529, 0),
        (514, 531, 0),
        (520, 528, 0),
        (515, 529, 1),
        (99, 67, 0),
    ):
        x, y = (torch.randint(-4, 5, (rows * columns + offset,)).float()[offset:] for _ in range(2))
        inputs = x.view(rows, columns), y.view(columns, rows)
        run = check(ODD_PITCH[name], *inputs, target="gpu", dynamic=True, run=run)


@pytest.mark.parametrize("name", ["transposed load", "columns"])
def test_a_relay_stores_each_element_once(name):
    scheduled = schedule_of(ODD_PITCH[name], (37, 251), (251, 37), target=GPU)
    assert statements(scheduled, Relay)
    assert elements_written(scheduled)["out0"] == dict.fromkeys(range(37 * 251), 1)


@pytest.mark.gpu
def test_a_tile_reaches_past_32_bits():
    stride, device = 80_000_001, "cuda" if HAS_GPU else "cpu"
    memory = torch.empty(32 * stride, dtype=torch.uint8, device=device)  # Few pages are touched.
    x = memory.as_strided((32, 64), (stride, 1)).copy_(torch.randint(200, (32, 64)))
    run = compiled(lambda x: x.t().contiguous() + 1, "gpu")
    assert torch.equal(run(x), x.t() + 1)
    assert kernels_in(lambda: run(x)) == 1
