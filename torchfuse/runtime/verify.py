"""Checks one kernel against eager, on the inputs that the kernel itself is given."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from torchfuse.errors import VerificationError
from torchfuse.fusion.subgraph import Subgraph
from torchfuse.ir.dtypes import math_dtype
from torchfuse.ir.graph import op_name, source_line
from torchfuse.runtime.tensors import strided_copy

_JITTERED_RUNS = 2
#: A kernel may be this many times further from eager than jitter moves eager.
_MARGIN = 4


def _resolution(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps * (1 if dtype.itemsize < 4 else 16)


class _Jittered(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self._generator = torch.Generator().manual_seed(0)

    def run_node(self, node: fx.Node) -> Any:
        x = super().run_node(node)
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            return x
        noise = torch.rand(x.shape, generator=self._generator, device="cpu") * 2 - 1
        moved = (x * (1 + noise.to(x.device, torch.float64) * _resolution(x.dtype))).to(x.dtype)
        return strided_copy(torch.where(moved.isfinite(), moved, x), x.stride(), x.dtype)


@dataclass(frozen=True)
class Verifier:
    """No one tolerance suits a sum that cancels and a step function, so each run measures one."""

    kernel: str
    ops: Sequence[str]
    subgraph: Subgraph

    def expect(self, *inputs: Any) -> list[Sequence[Tensor]]:
        """Eager's results, and then its results with every value changed in its last places."""
        jittered = _Jittered(self.subgraph.module)
        runs: list[Any] = [self.subgraph.module, *[jittered.run] * _JITTERED_RUNS]
        return [run(*map(_copy, inputs)) for run in runs]

    def compare(self, expected: list[Sequence[Tensor]], *results: Tensor) -> None:
        for (node, _), got, want, *nearby in zip(
            self.subgraph.outputs, results, *expected, strict=True
        ):
            wrong = _differs(got, want, nearby)
            if wrong.any():
                at = tuple(wrong.nonzero()[0].tolist())
                raise VerificationError(
                    f"kernel {self.kernel} differs from eager in {int(wrong.sum())} of "
                    f"{wrong.numel()} elements of {op_name(node)}; at {list(at)} it gives "
                    f"{got[at].item()}, and eager {want[at].item()}\n"
                    f"  its ops: {', '.join(self.ops)}\n"
                    f"  from {source_line(node) or 'no known line'}"
                )


def _copy(x: Any) -> Any:
    """With the same strides, which the subgraph's views rely on. It may write to its inputs."""
    return strided_copy(x, x.stride(), x.dtype) if isinstance(x, Tensor) else x


def _differs(got: Tensor, want: Tensor, nearby: list[Tensor]) -> Tensor:
    unequal = (got != want) & ~(got.isnan() & want.isnan())
    if not unequal.any():
        return unequal
    moved = torch.stack([each.double() - want.double() for each in nearby])
    allowed = _MARGIN * moved.nan_to_num(0, 0, 0).abs().max()
    if got.is_floating_point():
        allowed = allowed + _resolution(got.dtype) * want.double().nan_to_num(0, 0, 0).abs()
        # Eager's own formulas lose this much where they take a small number from 1.
        allowed = allowed + max(torch.finfo(got.dtype).tiny, _resolution(math_dtype(got.dtype)) / 2)
    close = (got.double() - want.double()).abs() < allowed
    return unequal & ~close
