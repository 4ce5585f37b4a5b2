"""Grouping, sweeps and size classes, on their data."""

import pytest
import torch
import torch.nn.functional as F
from middle import extents, kernel_of, section_of

from torchfuse.ir.form import Columns, Loop, Mixed, Rows
from torchfuse.ir.index import Clamp, Quotient, Residue, Symbol
from torchfuse.ir.term import find
from torchfuse.kernel.memory import Role
from torchfuse.kernel.pairing import pair_reductions
from torchfuse.kernel.size_class import SizeClass
from torchfuse.kernel.sweeps import carry_between, is_single_sweep, plan_sweeps


@pytest.mark.parametrize(
    ("function", "form", "axes", "reduced"),
    [
        (lambda x: x + 1, Loop, [120], []),
        (lambda x: x + x[0, 0], Loop, [20, 6], []),
        (lambda x: x.sum((1, 2)), Rows, [4, 30], [30]),
        (lambda x: x.sum((0, 2)), Rows, [4, 5, 6], [4, 6]),
        (lambda x: x.transpose(0, 2).sum(2), Columns, [4, 5, 6], [4]),
        (lambda x: (x.sum(2), x.sum((0, 1))), Mixed, [20, 6], [6]),
    ],
)
def test_axes_are_ordered_and_merged(function, form, axes, reduced):
    section = section_of(function, (4, 5, 6))
    assert type(section.form) is form
    assert (extents(section.axes), extents(section.form.reduced)) == (axes, reduced)


def test_a_reshape_splits_axes_so_that_no_division_is_left():
    section = section_of(lambda x: x.t().reshape(-1) + 1, (4, 6))
    assert sorted(extents(section.axes)) == [4, 6]
    assert not find(Quotient, section.stores) + find(Residue, section.stores)


def test_each_piece_of_a_cat_has_its_own_loops():
    sections = kernel_of(lambda x, y: torch.cat([x, y], 1), (4, 3), (4, 5)).sections
    assert [extents(each.axes) for each in sections] == [[4, 3], [4, 5]]
    assert not find(Clamp, [store for each in sections for store in each.stores])


def test_buffers_know_their_role():
    kernel = kernel_of(lambda x, y: (x + y).half(), (4,), (4,))
    assert [(each.role, each.dtype) for each in kernel.parameters] == [
        (Role.INPUT, torch.float32),
        (Role.INPUT, torch.float32),
        (Role.OUTPUT, torch.float16),
    ]


def outline(sweeps):
    return [([r.op for r in s.reductions], len(s.columns), len(s.stores)) for s in sweeps]


@pytest.mark.parametrize(
    ("function", "expected", "afterwards", "single"),
    [
        (lambda x: (x.sum(1), x.amax(1)), [(["sum", "max"], 0, 0)], 2, True),
        (lambda x: (x.sum(1), x + 1), [(["sum"], 0, 1)], 1, True),
        (lambda x: x.softmax(1), [(["peak"], 0, 0), (["sum"], 0, 0), ([], 0, 1)], 0, False),
        (lambda x: (x.sum(1), x.amax(0)), [(["sum"], 1, 0)], 1, False),
    ],
)
def test_work_goes_into_the_first_sweep_that_can_do_it(function, expected, afterwards, single):
    section = section_of(function, (8, 40))
    sweeps, last_stores = plan_sweeps(section)
    assert (outline(sweeps), len(last_stores)) == (expected, afterwards)
    assert is_single_sweep(section) == single


@pytest.mark.parametrize(
    ("function", "room", "carried"),
    [
        (lambda x: x.softmax(1), 4, [[], ["exp_nonpositive"], []]),
        (lambda x: x.softmax(1), 0, [[], [], []]),
        (lambda x: (x + 1) / (x + 1).sum(1, keepdim=True), 4, [[], []]),
    ],
)
def test_only_costly_values_are_carried_between_sweeps(function, room, carried):
    section = section_of(function, (8, 40))
    sweeps, _ = plan_sweeps(section)
    carry_between(sweeps, lambda term: section.axes[-1] in term.axes, room, load_cost=2)
    assert [[term.op for term in sweep.carried] for sweep in sweeps] == carried


@pytest.mark.parametrize(
    ("function", "paired"),
    [
        (lambda x: x.softmax(1), "softmax"),
        (lambda x: x.logsumexp(1), "softmax"),
        (lambda x: F.layer_norm(x, (40,)), "variance"),
        (lambda x: x.argmin(1), "argmin"),
    ],
)
def test_pairing_saves_a_sweep(function, paired):
    section = section_of(function, (8, 40))
    before, after = (plan_sweeps(each)[0] for each in (section, pair_reductions(section)))
    assert len(after) == len(before) - 1
    assert paired in [each.op for each in after[0].reductions]


N = Symbol("n", 2, 99)


@pytest.mark.parametrize(
    "ask",
    [
        lambda sizes: sizes.at_most(N * 3, 100),
        lambda sizes: sizes.divides(4, N + 2),
        lambda sizes: sizes.ceiling(N),
        lambda sizes: sizes.floor(N, 16, 64),
        lambda sizes: sizes.among(N * 2, (8, 24)),
    ],
)
def test_guards_hold_for_exactly_the_sizes_that_get_the_same_answer(ask):
    classes = {n: SizeClass({N: n}) for n in range(2, 70)}
    answers = {n: ask(sizes) for n, sizes in classes.items()}
    assert len(set(answers.values())) > 1
    for n, sizes in classes.items():
        admitted = [m for m in classes if all(eval(guard, {"n": m}) for guard in sizes.guards)]
        assert admitted == [m for m in classes if answers[m] == answers[n]]


def test_what_is_proven_needs_no_guard():
    sizes = SizeClass({N: 5})
    assert (sizes.at_most(N, 1), sizes.at_most(-N, 0), sizes.divides(4, N * 8)) == (
        False,
        True,
        True,
    )
    assert sizes.guards == []
