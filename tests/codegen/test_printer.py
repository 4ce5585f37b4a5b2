"""Where the printer puts a value, given the statements around it."""

import torch
from harness import check, on_each_target, randn

import torchfuse
from torchfuse.codegen.expressions import Dialect
from torchfuse.codegen.printer import print_function
from torchfuse.ir.index import Axis
from torchfuse.ir.scalar import Load, apply
from torchfuse.kernel.memory import Buffer, Role, Store
from torchfuse.schedule.statements import Below, For, Function, If, Let, Write

I, J = Axis("i", 8), Axis("j", 9)  # noqa: E741
X, Y = Buffer("in0", Role.INPUT, torch.float32, 0), Buffer("out0", Role.OUTPUT, torch.float32, 0)


def outline(*body):
    """The loads, stores and blocks, in order."""
    text, _ = print_function(Function(body), "f", Dialect(on_gpu=True, index_type="i32"))
    marks = {"read(in0": "x", "read(out0": "y", "write(": "store", "for (": "for", "if (": "if"}
    return " ".join(
        mark for line in text.splitlines() for key, mark in marks.items() if key in line
    )


def store(offset, value):
    return Write((Store(Y, offset, value),))


def load(buffer, offset):
    return Load(buffer, offset, torch.float32)


def test_a_value_leaves_the_loops_that_it_does_not_vary_with():
    body = store(I * 9 + J, apply("add", load(X, I), load(X, 0)))
    assert outline(For(I, [For(J, [body, body])])) == "x for x for store store"


def test_a_load_stays_inside_a_loop_that_changes_it():
    body = store(I, apply("add", load(Y, I), load(X, J)))
    assert outline(For(I, [For(J, [body])])) == "for for y x store"


def test_a_load_is_made_again_after_a_store():
    double = store(0, apply("add", load(Y, 0), load(Y, 0)))
    assert outline(double, For(I, [double]), double) == "y store for y store y store"


def test_a_guarded_load_stays_behind_its_condition():
    guard = If((Below(J // 2, 3),), [store(J, load(X, J // 2))], guarded=(J,))
    assert outline(For(I, [Let(J, I * 2, [guard])])) == "for if x store"


@on_each_target
def test_source_grows_in_step_with_a_chain_of_reshapes(target):
    shapes = [(4, 9, 35), (7, 12, 15), (10, 6, 21), (9, 14, 10), (5, 28, 9), (3, 20, 21)] * 2

    def chain(x, steps):
        for shape in shapes[:steps]:
            x = x.reshape(shape).transpose(0, 2).neg()
        return x

    x, name = randn(1260), "cpu" if target == "cpu" else "cuda:sm_90"
    short, long = (
        sum(len(each.body) for each in torchfuse.explain(chain, target=name)(x, steps).kernels)
        for steps in (6, 12)
    )
    assert long < 2.5 * short
    check(chain, x, 12, target=target)
