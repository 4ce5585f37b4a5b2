import pytest

from torchfuse.ir.form import Columns, Loop, Mixed, Rows, classify
from torchfuse.ir.index import Axis

AXES = A, B, C = Axis("a", 2), Axis("b", 3), Axis("c", 4)


@pytest.mark.parametrize(
    ("reductions", "form"),
    [
        ([], Loop(AXES, ())),
        ([{C}], Rows(AXES, (C,))),
        ([{C, A}, {A, C}], Rows(AXES, (A, C))),
        ([{B}], Columns(AXES, (B,))),
        ([{A, B}, {C}], Mixed(AXES, (C,), (A, B))),
        ([{B}, {C, A}], Mixed(AXES, (A, C), (B,))),
        ([{A}, {B}], None),
        ([{C}, {B, C}], None),
        ([{A}, {B}, {C}], None),
    ],
)
def test_the_form_follows_from_what_is_reduced(reductions, form):
    assert classify(AXES, reductions) == form


def test_the_form_follows_the_memory_order():
    assert classify((C, B, A), [{C}]) == Columns((C, B, A), (C,))


def test_only_an_access_with_every_axis_is_main_data():
    rows = classify(AXES, [{C}])
    assert rows.parallel == (A, B)
    assert [rows.covers(axes) for axes in ({A, B, C}, {A, B}, {C})] == [True, False, False]


@pytest.mark.parametrize(
    ("reductions", "once", "repeated"),
    [
        ([], [{A, B, C}], []),
        ([{B, C}], [{A, B, C}, {A}], [{A, B}]),
        ([{B, C}, {A}], [{A, B, C}, {A}, {B, C}], []),
    ],
)
def test_where_a_value_can_be_stored(reductions, once, repeated):
    form, tried = classify(AXES, reductions), [{A, B, C}, {A}, {B, C}, {A, B}, {C}]
    assert [axes for axes in tried if form.visits_once(axes)] == once
    assert [a for a in tried if form.can_repeat(a) and not form.visits_once(a)] == repeated
