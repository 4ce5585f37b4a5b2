"""A section that is turned into stages computes what it did before."""

import pytest
import torch
from middle import extents, interpret, section_of

from torchfuse.ir.form import Columns, Loop, Mixed, Rows
from torchfuse.kernel.size_class import SizeClass
from torchfuse.kernel.stages import Workspace, by_level, split, unfuse
from torchfuse.kernel.sweeps import is_single_sweep


def assert_computes(stages, function, x):
    memory, results = interpret(stages, in0=x), function(x)
    for k, want in enumerate(results if isinstance(results, tuple) else [results]):
        got = [value for _, value in sorted(memory[f"out{k}"].items())]
        assert got == pytest.approx(want.flatten().tolist(), rel=1e-5, abs=1e-6)


@pytest.mark.parametrize(
    ("function", "shape", "forms", "partials"),
    [
        (lambda x: x.sum(1) * 2, (3, 21), (Rows, Rows), [3, 3]),
        (lambda x: (x.amax(0), x + 1), (21, 3), (Columns, Columns), [3, 3]),
        (lambda x: x.sum((0, 2)), (7, 2, 4), (Rows, Columns), [4, 2]),
        (lambda x: (x.sum(0), x.amax(1)), (21, 5), (Mixed, Columns), [3, 5]),
    ],
    ids=["rows", "columns", "two axes", "mixed"],
)
def test_split(function, shape, forms, partials):
    workspace = Workspace()
    stages = split(section_of(function, shape), 8, SizeClass({}), workspace)
    assert tuple(type(stage.form) for stage in stages) == forms
    assert extents(stages[1].axes) == partials
    assert [*workspace.sizes.values()] == [16]
    assert_computes(stages, function, torch.randn(shape))


@pytest.mark.parametrize(
    ("function", "forms"),
    [
        (lambda x: x.softmax(1), [Rows, Rows, Loop]),
        (lambda x: x - x.sum(0), [Columns, Loop]),
        (lambda x: (x.sum(0), x.amax(1)), [Columns, Rows]),
    ],
    ids=["softmax", "columns", "mixed"],
)
def test_unfuse_gives_each_sweep_a_stage(function, forms):
    stages = unfuse(section_of(function, (5, 7)), Workspace())
    assert [type(stage.form) for stage in stages] == forms
    assert all(map(is_single_sweep, stages))
    assert_computes(stages, function, torch.randn(5, 7))


def test_a_larger_loop_runs_before_a_smaller_one_that_may_overwrite_its_operand():
    loops = by_level(section_of(lambda x: (x.sum(1), x - x.sum(1)[:, None]), (5, 7)))
    assert [len(loop.stores[0].axes) for loop in loops] == [2, 1]
