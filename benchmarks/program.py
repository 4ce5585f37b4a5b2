"""A function with its tensors, and its calls on each side, checked against float32 in eager."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks import comparison, measure, peers


class Program(nn.Module):
    """`function(*inputs, *weights)`. It is a module because freezing sees only a module's weights.

    Every tensor is float32, an index, or a quantised weight's own type, until `converted`.
    `comparable` turns a result into what all right answers share, where there may be several.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        flops: int,
        comparable: Callable[[Tensor], Tensor] = lambda result: result,
    ) -> None:
        super().__init__()
        self.function, self.inputs, self.flops = function, inputs, flops
        self.weights = nn.ParameterList(nn.Parameter(each, each.requires_grad) for each in weights)
        self.comparable = comparable

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs, *self.weights.parameters())

    def converted(self, dtype: torch.dtype, training: bool = False) -> "Program":
        def convert(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point() or tensor.itemsize == 1:
                return tensor
            return tensor.detach().to(dtype).requires_grad_(training)

        inputs, weights = [*map(convert, self.inputs)], [*map(convert, self.weights)]
        return Program(self.function, inputs, weights, self.flops, self.comparable)

    def leaves(self) -> list[Tensor]:
        return [each for each in (*self.inputs, *self.weights) if each.requires_grad]

    def streamed_bytes(self) -> int:
        """Those of the weights, or of the inputs where there are no weights."""
        return sum(each.nbytes for each in self.weights or self.inputs)


def named(
    *cases: tuple[Callable[..., Program], tuple[int, ...]],
) -> dict[str, Callable[[], Program]]:
    """The numbers in a name are the builder's arguments."""
    return {
        f"{build.__name__}/{'x'.join(map(str, sizes))}": partial(build, *sizes)
        for build, sizes in cases
    }


def random_weight(columns: int, depth: int) -> Tensor:
    """Scaled so that outputs are near one, where an activation is not yet linear."""
    return torch.randn(columns, depth) / depth**0.5


def checked_calls(
    program: Program, reference: Program, peer_names: Iterable[str], dtype: str
) -> dict[str, measure.Call]:
    """Each call includes the backward pass, if the program was converted for training."""
    output = reference(*reference.inputs)
    expected = [program.comparable(output.detach())]
    output_gradient = None
    if reference.leaves():
        output_gradient = torch.randn_like(output, dtype=getattr(torch, dtype))
        expected += torch.autograd.grad(output, reference.leaves(), output_gradient.float())
    leaves = program.leaves()

    def step(compiled: peers.Function) -> list[Tensor]:
        output = compiled(*program.inputs)
        return [output, *(torch.autograd.grad(output, leaves, output_gradient) if leaves else ())]

    def check(side: str, call: measure.Call) -> None:
        output, *gradients = call()
        got = [program.comparable(output), *gradients]
        measure.check_close(side, got, expected, measure.TOLERANCES[dtype])

    return peers.checked_calls(program, peer_names, lambda compiled: partial(step, compiled), check)


def time_program(
    build: Callable[[], Program],
    dtype: str,
    peer_names: Iterable[str],
    seconds: float,
    training: bool = False,
) -> comparison.Result:
    torch.manual_seed(0)
    with torch.set_grad_enabled(training):
        program = build().converted(getattr(torch, dtype), training)
        reference = program.converted(torch.float32, training)
        calls = checked_calls(program, reference, peer_names, dtype)
        # The backward pass has two products for each one of the forward pass.
        flops = program.flops * (3 if training else 1)
        return comparison.time_calls(calls, seconds, flops, program.streamed_bytes())
