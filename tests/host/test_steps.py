"""The steps that programs get. Nothing here runs a compiler."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from torchfuse.host import steps
from torchfuse.host.lifetimes import variables_of
from torchfuse.host.steps import Strided, Zeros
from torchfuse.options import Options
from torchfuse.pipeline import translate


@torch.library.custom_op("torchfuse_test::host_pair", mutates_args=[])
def pair(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x + 1, x + 2


pair.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))
WEIGHT = torch.randn(8)


def steps_of(function, inputs=1, mode="fake", backward=False, donate=True, **options):
    """Products are left to ATen, so `@` stands for any call of it."""
    module = make_fx(function, tracing_mode=mode, _allow_non_fake_inputs=True)(
        *(torch.empty(8, 8) for _ in range(inputs))
    )
    if backward:
        module.graph.find_nodes(op="placeholder")[-1].name = "tangents_1"
    return translate(module, Options(fuse_products=False, **options), donate).host.steps


def outline(program):
    return " ".join(type(step).__name__ for step in program)


def only(step_type, program):
    [step] = [each for each in program if isinstance(each, step_type)]
    return step


def test_a_kernel_gets_its_operands_and_then_its_results():
    receive, allocate, launch, free, back = steps_of(lambda x, y: x.sin() + y, 2)
    x, y = receive.result
    assert launch.arguments == {"x_1": x, "y_1": y, "add": allocate.result}
    assert list(launch.arguments)[-1] == "add"
    assert (allocate.value.shape, allocate.value.strides) == ((8, 8), (8, 1))
    assert (free.variables, back.outputs) == (receive.result, allocate.result)


def test_an_operand_that_dies_in_a_kernel_gives_it_its_memory():
    function = lambda x: (x @ x).relu()
    program = steps_of(function)
    assert outline(program) == "Receive Invoke Free Check Launch Return"
    assert program[-1].outputs == only(steps.Invoke, program).result
    assert "Check Allocate Launch Free" in outline(steps_of(function, donate=False))


def test_memory_that_is_given_in_another_shape_is_viewed():
    program = steps_of(lambda x: (x @ x).view(4, 16).relu())
    alias = only(steps.Alias, program)
    assert alias.view == Strided(only(steps.Invoke, program).result, (4, 16), (16, 1))
    assert list(only(steps.Launch, program).arguments.values()) == [alias.result]


@pytest.mark.parametrize(
    "function",
    [lambda x: x.relu(), lambda x: ((y := x @ x), y.relu()), lambda x: (y := x @ x) + y.t()],
    ids=["an input", "returned", "read at other elements"],
)
def test_memory_that_is_still_needed_is_not_given(function):
    program = steps_of(function)
    assert [*only(steps.Launch, program).arguments.values()][1:] == [
        only(steps.Allocate, program).result
    ]


def test_a_write_in_place_allocates_nothing():
    receive, launch, back = steps_of(lambda x: x.copy_(x * 2))
    assert [*launch.arguments.values()] == [*receive.result] == [back.outputs]


def test_a_result_is_checked_only_where_its_layout_matters():
    assert outline(steps_of(lambda x: (x @ x) @ x)) == "Receive Invoke Invoke Free Check Return"
    viewed = steps_of(lambda x: (x @ x).t() @ x)
    assert outline(viewed) == "Receive Invoke Check Invoke Free Check Return"
    assert viewed[3].args[0] == Strided(viewed[1].result, (8, 8), (1, 8))


def test_the_result_of_a_custom_op_is_made_plain_before_a_kernel_reads_it():
    program = steps_of(lambda x: pair(x)[1].sin())
    second = [step for step in program if isinstance(step, steps.Pick)][1]
    assert second.position == (1,)
    assert only(steps.Materialize, program).variable == second.result
    assert "Materialize Check Allocate Launch" in outline(program)


def test_a_backward_graph_checks_the_inputs_that_kernels_read():
    function = lambda saved, gradient: gradient.sin() @ saved
    assert outline(steps_of(function, 2)).startswith("Receive Allocate")
    receive, check, allocate, *_ = steps_of(function, 2, backward=True)
    assert check.variable == receive.result[1] and isinstance(allocate, steps.Allocate)


def test_sizes_are_read_before_their_input_is_freed():
    program = steps_of(lambda x: torch.ones(x.shape[0] * 2), mode="symbolic")
    assert outline(program).startswith("Receive ReadSize Free ComputeSize")
    assert (program[1].method, program[1].dim) == ("size", (0,))


def test_an_empty_result_is_allocated_and_not_launched():
    assert outline(steps_of(lambda x: x[:0].sin())) == "Receive Free Allocate Return"


def test_verify_copies_inputs_before_the_launch_and_compares_after_it():
    program = steps_of(lambda x: (x @ x).relu(), verify=True)
    assert "Check Snapshot Snapshot Free Launch Compare" in outline(program)
    product, compare = only(steps.Invoke, program).result, only(steps.Compare, program)
    copy = program[outline(program).split().index("Snapshot")]
    assert (copy.operand, compare.inputs, compare.outputs) == (product, (copy.result,), (product,))


def test_verify_gets_zeros_for_a_tensor_that_is_made_later_and_gives_only_its_shape():
    program = steps_of(lambda x: ((y := x.sin() @ x), torch.ones_like(y)), verify=True)
    copied = [step.operand for step in program if isinstance(step, steps.Snapshot)]
    assert Zeros((8, 8), torch.float32, torch.device("cpu")) in copied


@pytest.mark.parametrize("verify", [False, True])
def test_each_variable_lives_from_its_definition_to_its_last_use(verify):
    def function(x, w, unused):
        hidden = pair((x @ w * WEIGHT).softmax(1))[0]
        ordered, _ = (hidden.t() @ w + x).sort(1)
        return ordered[1:], hidden.sum(0), x.copy_(x * 2)

    program = steps_of(function, 3, verify=verify)
    constant, live = only(steps.Constant, program).result, set()
    for previous, step in zip([None, *program], program, strict=False):
        result = getattr(step, "result", ())
        live.update(result if isinstance(result, tuple) else [result])
        assert live.issuperset(variables_of(step))
        if isinstance(step, steps.Free):
            assert set(step.variables) <= set(variables_of(previous))
            live -= set(step.variables)
    assert live == {*program[-1].outputs, constant}
