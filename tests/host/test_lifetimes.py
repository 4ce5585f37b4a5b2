import pytest

from torchfuse.host.lifetimes import with_frees
from torchfuse.host.printer import GLOBALS, print_python
from torchfuse.host.steps import Constant, Free, Invoke, Receive, Return, Strided, Variable

A, B, C, D = map(Variable, "abcd")


def invoke(result, *args, function=print, **kwargs):
    return Invoke(result, None, function, args, kwargs)


def test_a_variable_is_freed_right_after_its_last_use():
    steps = [Receive((A,)), invoke(B, A), invoke(C, A, B), invoke(D, C), Return((D,))]
    assert with_frees(steps) == [*steps[:3], Free((A, B)), steps[3], Free((C,)), steps[4]]


def test_what_nothing_uses_is_freed_at_once():
    steps = [Receive((A, B)), invoke(C, A), Return((A,))]
    assert with_frees(steps) == [steps[0], Free((B,)), steps[1], Free((C,)), steps[2]]


def test_a_constant_is_never_freed():
    steps = [Receive(()), Constant(A, 1.5), invoke(B, A), Return((B,))]
    assert with_frees(steps) == steps


@pytest.mark.parametrize(
    "use",
    [
        invoke(C, [None, (A,)]),
        invoke(C, slice(0, A)),
        invoke(C, out={"x": A}),
        invoke(C, Strided(A, (2,), (1,))),
    ],
    ids=["list", "slice", "keyword", "view"],
)
def test_a_use_counts_wherever_it_is_nested(use):
    steps = [Receive((A,)), use, Return((C,))]
    assert with_frees(steps) == [*steps[:2], Free((A,)), steps[2]]


def test_a_string_that_spells_a_variable_is_no_use_and_stays_out_of_the_source():
    label = Variable("v0_label")
    steps = with_frees([Receive((label,)), invoke(B, label.name, function=str.upper), Return(B)])
    assert steps[1] == Free((label,))
    source, constants = print_python(steps)
    assert "'" not in source
    namespace, inputs = GLOBALS | constants, [object()]
    exec(source, namespace)
    assert (namespace["run"](inputs), inputs) == ("V0_LABEL", [])
