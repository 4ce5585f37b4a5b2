"""What each of a table of programs fuses to, and that it gives eager's answer."""

from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F
from harness import check, on_each_target, randn

import torchfuse

R, C = 40, 48
#: Bytes in an R x C tensor, in one value for each row, and in one for each column.
X, ROW, COLUMN = 4 * R * C, 4 * R, 4 * C


@dataclass
class Case:
    function: object
    shapes: list
    #: The pattern and kind of each kernel.
    kernels: list
    bytes_moved: int
    aten: tuple = ()
    refusal: str = ""
    options: dict = field(default_factory=dict)

    def inputs(self):
        return [shape() if callable(shape) else randn(*shape) for shape in self.shapes]


def one(function, shapes, pattern, kind, bytes_moved):
    return Case(function, shapes, [(pattern, kind)], bytes_moved)


def indices(count, *shape):
    return lambda: torch.randint(count, shape)


def group_norm_with_reshapes(x, weight, bias):
    grouped = x.reshape(2, 4, -1)
    centred = grouped - grouped.mean(-1, keepdim=True)
    standard = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-5)
    return F.silu(standard.reshape(x.shape) * weight[:, None, None] + bias[:, None, None])


def three_row_reductions(x):
    x = x - x.amax(1, keepdim=True)
    x = x / x.square().sum(1, keepdim=True)
    return x.amin(1)


def add_norm_quantise(x, residual, weight):
    hidden = x + residual
    normed = hidden * torch.rsqrt(hidden.square().mean(-1, keepdim=True) + 1e-6) * weight
    scale = normed.abs().amax(-1, keepdim=True) / 127
    return hidden, (normed / scale).round().to(torch.int8), scale


def rotary(q, cos, sin):
    first, second = q.chunk(2, -1)
    return q * cos + torch.cat([-second, first], -1) * sin


def mask_from_arange(x):
    return x * (torch.arange(C, device=x.device) < torch.arange(R, device=x.device)[:, None])


def plain_and_transposed(x):
    y = x.sin()
    return y, y.t().contiguous()


def through_matmul(x, w):
    y = x.sin()
    return y + y @ w


def shared_by_both_sides_of_a_matmul(x, w):
    y = x + 1
    return y.sin() @ w + y


def update_in_place(x, y):
    x.mul_(0.9).add_(y)
    return x.sum(1)


M, V = [(R, C)], [(C,)]
TREE = "reduce_tree_plus_trivial"
LIBRARY = {"fuse_products": False}
CASES = {
    "pointwise chain": one(lambda x: (x * 2 + 1).tanh(), M, "trivial", "loop", 2 * X),
    "diamond": one(lambda x: (y := x.exp()) * y.sin() + y, M, "trivial", "loop", 2 * X),
    "bias gelu": one(lambda x, b: F.gelu(x + b), M + V, "trivial", "loop", 2 * X + COLUMN),
    "swiglu of halves": one(
        lambda x: F.silu(x[:, :24]) * x[:, 24:], M, "trivial", "loop", X + X // 2
    ),
    "cast": one(lambda x: (x * 3).half(), M, "trivial", "loop", X + X // 2),
    "outer sum": one(
        lambda a, b: a[:, None] + b, [(R,), (C,)], "trivial", "loop", X + ROW + COLUMN
    ),
    "transposed operand": one(lambda x, y: x + y.t(), [*M, (C, R)], "trivial", "loop", 3 * X),
    "reshape with no refinement": one(
        lambda x, y: x.t().reshape(R, C) + y, M * 2, "trivial", "loop", 3 * X
    ),
    "size-1 reduction": one(lambda x: x.sum(1) * 2, [(R, 1, C)], "trivial", "loop", 2 * X),
    "mask from arange": one(mask_from_arange, M, "trivial", "loop", 2 * X),
    "rotary": one(rotary, M + V * 2, "trivial", "loop", 2 * X + 2 * COLUMN),
    "cat": one(
        lambda x, v: torch.cat([x.sin(), v[None]]) * 2, M + V, "trivial", "loop", 2 * (X + COLUMN)
    ),
    "pad": one(lambda x: F.pad(x.exp(), (0, 0, 1, 2)), M, "trivial", "loop", 2 * X + 3 * COLUMN),
    "flip": one(lambda x: x.flip(0, 1).exp(), M, "trivial", "loop", 2 * X),
    "roll": one(lambda x: x.roll(5, 1).exp(), M, "trivial", "loop", 2 * X),
    "repeat": one(lambda x: x.repeat(2, 1) + 1, M, "trivial", "loop", 3 * X),
    "embedding": one(
        lambda i, table: F.embedding(i, table) * 2,
        [indices(7, R), (7, C)],
        "trivial",
        "loop",
        2 * X + 2 * ROW,
    ),
    "gather": one(
        lambda x, i: x.gather(1, i).exp(), [*M, indices(C, R, 1)], "trivial", "loop", 4 * ROW
    ),
    "index": one(
        lambda x, i: x[i - R] + 1, [*M, indices(R, R)], "trivial", "loop", 2 * X + 2 * ROW
    ),
    "row sum": one(lambda x: x.exp().sum(1), M, "reduce", "row", X + ROW),
    "column max": one(lambda x: x.abs().amax(0), M, "reduce", "column", X + COLUMN),
    "full mean": one(lambda x, y: (x - y).square().mean(), M * 2, "reduce", "row", 2 * X + 4),
    "sum over axes 0 and 2": one(lambda x: x.sum((0, 2)), [(4, R, 12)], "reduce", "row", X + ROW),
    "sum of a transpose": one(lambda x: x.t().sum(1), M, "reduce", "column", X + COLUMN),
    "sum through a reshape": one(
        lambda x: (x * 2).view(R, 4, 12).sum((1, 2)), M, "reduce", "row", X + ROW
    ),
    "reduce then pointwise": one(lambda x: x.sum(1).tanh(), M, TREE, "row", X + ROW),
    "variance": one(lambda x: x.var(1), M, "reduce_tree", "row", X + ROW),
    "argmax": one(lambda x: x.argmax(1), M, "reduce_tree", "row", X + 2 * ROW),
    "three row reductions": one(three_row_reductions, M, "anchor", "row", X + ROW),
    "softmax": one(lambda x: x.softmax(1), M, TREE, "row", 2 * X),
    "log softmax": one(lambda x: x.log_softmax(1), M, "anchor", "row", 2 * X),
    "middle softmax": one(lambda x: x.softmax(1), [(4, 10, C)], TREE, "column", 2 * X),
    "layer norm": one(
        lambda x, w, b: F.layer_norm(x, (C,), w, b), M + V * 2, TREE, "row", 2 * X + 2 * COLUMN
    ),
    "add layer norm": one(lambda x, y: F.layer_norm(x + y, (C,)), M * 2, "anchor", "row", 3 * X),
    "rms norm": one(lambda x, w: F.rms_norm(x, (C,), w), M + V, TREE, "row", 2 * X + COLUMN),
    "group norm silu": one(
        lambda x, w, b: F.silu(F.group_norm(x, 4, w, b)),
        [(2, 16, 6, 10), (16,), (16,)],
        TREE,
        "row",
        2 * X + 128,
    ),
    "group norm with reshapes": one(
        group_norm_with_reshapes, [(2, 16, 6, 10), (16,), (16,)], "anchor", "row", 2 * X + 128
    ),
    "add norm quantise": one(
        add_norm_quantise, M * 2 + V, "anchor", "row", 3 * X + X // 4 + ROW + COLUMN
    ),
    "plain and transposed": one(plain_and_transposed, M, "anchor", "loop", 3 * X),
    "two outputs": one(lambda x: ((y := x.exp()), y + 1), M, "anchor", "loop", 3 * X),
    "update in place": one(update_in_place, M * 2, "anchor", "row", 3 * X + ROW),
    "sum, max and any": one(
        lambda x: (x.sum(1), x.amax(1), (x > 2).any(1)), M, "horizontal", "row", X + 2 * ROW + R
    ),
    "siblings": one(lambda x: (x.sin(), x.cos()), M, "horizontal", "loop", 3 * X),
    # Five sets of partial columns are written and read back.
    "column sum beside row mean": one(
        lambda x: (x.sum(0), x.mean(1)), M, "horizontal", "mixed", X + ROW + 11 * COLUMN
    ),
    "four unrelated chains": one(
        lambda a, b, c, d: (a.sin() + 1, b.exp() * 2, c.abs() - 3, d.tanh() / 4),
        [(3,), (4, 5), (2, 3, 4), (7, 1)],
        "horizontal",
        "loop",
        8 * (3 + 20 + 24 + 7),
    ),
    "cycle through a matmul": Case(
        through_matmul, [*M, (C, C)], [("trivial", "loop")] * 2, 5 * X, ("mm",), "cycle", LIBRARY
    ),
    "recomputed across a matmul": Case(
        shared_by_both_sides_of_a_matmul,
        [*M, (C, C)],
        [("anchor", "loop"), ("trivial", "loop")],
        5 * X,
        ("mm",),
        options=LIBRARY,
    ),
    "broadcast along the other axis": Case(
        lambda x: x - x.sum(1),
        [(C, C)],
        [("reduce", "row"), ("trivial", "loop")],
        3 * C * COLUMN + 2 * COLUMN,
        refusal="broadcast_along_other_axis",
    ),
    "rows then columns": Case(
        lambda x: (x - x.mean(0)).sum(1),
        M,
        [("reduce", "column"), ("reduce", "row")],
        2 * X + 2 * COLUMN + ROW,
        refusal="column_result_needed",
    ),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@each_case
@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_plan(case, target):
    report = torchfuse.explain(case.function, target=target, **case.options)(*case.inputs())
    assert [(kernel.pattern, kernel.kind) for kernel in report.kernels] == case.kernels
    assert sum(kernel.bytes_moved for kernel in report.kernels) == case.bytes_moved
    assert [each.op.split(".")[1] for each in report.fallbacks] == list(case.aten)
    assert not case.refusal or case.refusal in [each.code for each in report.refusals]


@each_case
@on_each_target
def test_answer(case, target):
    aten = [*case.aten, "resolve_conj"]
    kernels = len(case.kernels)
    check(case.function, *case.inputs(), target=target, kernels=kernels, aten=aten, **case.options)
