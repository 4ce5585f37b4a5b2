"""`verify=True` against kernels that are wrong on purpose, and right ones that round otherwise."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import check, compiled, kernels_in, randn

import torchfuse
from torchfuse import pipeline
from torchfuse.errors import VerificationError
from torchfuse.frontend.rules.table import RULES
from torchfuse.ir.dtypes import FLOAT8, NAMES

ENTRIES = {
    "compile": lambda function, inputs, **options: compiled(function, verify=True, **options),
    "fuse": lambda function, inputs, **options: torchfuse.fuse(
        function, inputs, verify=True, **options
    ),
}
through_each_entry = pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)


def tied(dtype=torch.float32):
    return torch.randint(0, 2 if dtype is torch.bool else 4, (20, 30)).to(dtype)


def is_caught(monkeypatch, entry, rule, wrong_rule, function, *inputs):
    right = entry(function, inputs)
    right(*inputs)
    assert kernels_in(lambda: right(*inputs))
    for name in [name for name in RULES if name.partition(".")[0] == rule]:
        monkeypatch.setitem(
            RULES, name, RULES.get(name.replace(rule, wrong_rule), RULES.get(wrong_rule))
        )
    with pytest.raises(VerificationError):
        entry(function, inputs)(*inputs)


@through_each_entry
@pytest.mark.parametrize("dtype", [each for each in NAMES if each not in FLOAT8], ids=str)
def test_a_wrong_kernel_of_each_dtype(dtype, entry, monkeypatch):
    is_caught(monkeypatch, entry, "maximum", "minimum", torch.maximum, tied(dtype), tied(dtype))


WITH_TIES = {
    "opposite": ("gt", "le", lambda x, y: x > y),
    "wrong only at ties": ("gt", "ge", lambda x, y: x * 2 > y + 1),
    "after rounding": ("gt", "lt", lambda x, y: x.exp() > y.exp()),
    "as floats": ("gt", "lt", lambda x, y: (x.exp() > y.exp()).float()),
    "counted": ("eq", "ne", lambda x, y: (x == y).sum(1)),
    "index": ("argmax", "argmin", lambda x, y: (x + y).argmax(1)),
    "index after rounding": ("argmax", "argmin", lambda x, y: (x + y).softmax(1).argmax(1)),
    "small beside large": ("sin", "cos", lambda x, y: x.sin() * (y * 9).exp()),
}


@through_each_entry
@pytest.mark.parametrize("case", WITH_TIES.values(), ids=WITH_TIES)
def test_ties_excuse_no_other_element(case, entry, monkeypatch):
    is_caught(monkeypatch, entry, *case, tied(), tied())


@through_each_entry
def test_a_kernel_is_checked_when_an_operand_gives_only_its_shape(entry, monkeypatch):
    function = lambda x: ((y := x.sin() @ x), torch.ones_like(y))
    is_caught(monkeypatch, partial(entry, fuse_products=False), "sin", "cos", function, randn(9, 9))


@through_each_entry
def test_a_wrong_prologue_of_a_product_is_caught(entry, monkeypatch):
    function = lambda x, w: (x.sin() @ w).relu()
    is_caught(monkeypatch, entry, "sin", "cos", function, randn(9, 300), randn(300, 20))


def test_buffers_are_reused_as_without_verify_and_a_wrong_reuse_is_caught(monkeypatch):
    function = lambda x: (y := x @ x) + y.t()
    explain = partial(torchfuse.explain, lambda x: (x @ x).relu(), fuse_products=False)
    bodies = [explain(verify=verify)(randn(9, 9)).kernels[0].body for verify in (False, True)]
    assert bodies[0] == bodies[1] and "inout0" in bodies[1]
    monkeypatch.setattr(pipeline, "donations", lambda plan: {"add": "mm"})
    with pytest.raises(VerificationError):
        compiled(function, verify=True, fuse_products=False)(randn(200, 200))


@pytest.mark.parametrize(
    ("fuse_reductions", "fuse_products"), [(False, False), (True, False), (True, True)]
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_right_kernels_pass_at_borders_and_after_reuse(dtype, fuse_reductions, fuse_products):
    def function(x, w):
        rows = (x @ w).softmax(1)
        noise = rows.sum(1)
        centred = F.layer_norm(x @ w.t(), (200,)).sum(1)
        return noise > 1, centred > 0, (x.sigmoid() * 1e4).long(), (rows * 1e4).floor(), centred

    inputs = randn(300, 200, dtype=dtype), randn(200, 200, dtype=dtype) / 9
    options = {"verify": True, "fuse_products": fuse_products}
    run = compiled(function, fuse_reductions=fuse_reductions, **options)
    run(*inputs)
    assert kernels_in(lambda: run(*inputs))
    check(lambda x, w: F.gelu(x @ w), *inputs, aten=None, scale=4, **options)
