"""Checks one kernel against eager, on the inputs that the kernel itself is given."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from torchfuse.errors import VerificationError
from torchfuse.frontend.memory import is_view, written
from torchfuse.fusion.subgraph import Subgraph
from torchfuse.ir.dtypes import FLOAT8, math_dtype
from torchfuse.ir.graph import op_name, source_line
from torchfuse.runtime.tensors import strided_copy

#: An element at the edge of a step, as in `x > 0`, changes sides in almost half of the jittered
#: runs. After this many, both sides have almost surely been seen.
_MOST_JITTERED_RUNS = 32
#: A kernel may be this many times further from eager than jitter moves eager.
_MARGIN = 4
#: These compare, choose or move values and round nothing. They get no jitter, which would break
#: ties between their operands that a kernel must keep.
_EXACT = """
    eq ne lt le gt ge isnan isinf signbit sign sgn logical_and logical_or logical_xor logical_not
    any all max min amax amin aminmax argmax argmin maximum minimum fmax fmin where masked_fill
    clamp clamp_min clamp_max hardtanh hardtanh_backward relu threshold threshold_backward
    abs neg copysign floor ceil round trunc clone copy copy_ _to_copy convert_element_type
    lift_fresh_copy cat stack flip roll repeat tril triu constant_pad_nd index index_select gather
    embedding slice_scatter select_scatter full full_like zeros zeros_like ones ones_like
    scalar_tensor
""".split()
#: On float32 or float64 and without `alpha`, a kernel gives exactly eager's bits for these.
_ARITHMETIC = ("add", "sub", "mul")


def snapshot(x: Any) -> Any:
    """A copy of a tensor with the same strides, which views rely on. A number stays as it is."""
    return strided_copy(x, x.stride(), x.dtype) if isinstance(x, Tensor) else x


def _resolution(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps * (1 if dtype.itemsize < 4 else 16)


def _may_round_otherwise(node: fx.Node, operands: Sequence[Any]) -> bool:
    if node.target is operator.getitem or is_view(node) or written(node):
        return False
    name = str(node.target).split(".")[1].removeprefix("_foreach_")
    wide = all(x.itemsize >= 4 for x in operands if _is_float(x))
    if name in _ARITHMETIC:
        return not wide or bool(node.kwargs) or len(node.args) > 2
    return name not in _EXACT or "decimals" in node.kwargs


def _is_float(x: Any) -> bool:
    """A float8 does not count: kernels only move it, which rounds nothing."""
    return isinstance(x, Tensor) and x.is_floating_point() and x.dtype not in FLOAT8


def _comparable(x: Tensor) -> Tensor:
    """Eager has no arithmetic on float8, and its last place would be far too wide a tolerance."""
    return x.float() if x.dtype in FLOAT8 else x


class _Jittered(fx.Interpreter):
    """Runs a graph with noise in the last bits of the operands and results of ops that round."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self._generator = torch.Generator().manual_seed(0)

    def run_node(self, node: fx.Node) -> Any:
        if node.op != "call_function" or not hasattr(node.target, "overloadpacket"):
            return super().run_node(node)
        if not _may_round_otherwise(node, [self.env[each] for each in node.all_input_nodes]):
            return super().run_node(node)
        args, kwargs = self._moved(self.fetch_args_kwargs_from_env(node))
        return self._moved(node.target(*args, **kwargs))  # type: ignore[operator]

    def _moved(self, things: Any) -> Any:
        return fx.node.map_aggregate(things, lambda x: self._nudged(x) if _is_float(x) else x)

    def _nudged(self, x: Any) -> Any:
        noise = torch.rand(x.shape, generator=self._generator, device="cpu") * 2 - 1
        moved = (x * (1 + noise.to(x.device, torch.float64) * _resolution(x.dtype))).to(x.dtype)
        return strided_copy(torch.where(moved.isfinite(), moved, x), x.stride(), x.dtype)


class _Range:
    """What eager gives for each element of one result, over the jittered runs so far."""

    def __init__(self, got: Tensor, want: Tensor) -> None:
        self.got, self.want = _comparable(got), _comparable(want)
        self.low = self.high = self.want
        self.wrong = torch.ones_like(got, dtype=torch.bool)
        self.widen(want)

    def widen(self, nearby: Tensor) -> None:
        got, want, nearby = self.got, self.want, _comparable(nearby)
        self.low, self.high = self.low.fmin(nearby), self.high.fmax(nearby)
        if not got.is_floating_point():
            self.wrong &= (got < self.low) | (got > self.high)
            return
        got, want = got.double(), want.double()
        moved = torch.maximum(self.high.double() - want, want - self.low.double())
        allowed = _MARGIN * moved.nan_to_num(0, 0, 0)
        allowed += _resolution(self.got.dtype) * want.nan_to_num(0, 0, 0).abs()
        # An absolute tolerance too: eager itself loses this much in formulas like `1 - tanh(x)`.
        allowed += max(
            torch.finfo(self.got.dtype).tiny, _resolution(math_dtype(self.got.dtype)) / 2
        )
        same = (got == nearby) | (got.isnan() & nearby.isnan())
        self.wrong &= ~(same | ((got - want).abs() < allowed))


@dataclass(frozen=True)
class Verifier:
    """Gives each element its own tolerance, from how far rounding noise moves eager's result.

    No single tolerance would suit both a sum whose terms cancel and a step function.
    """

    kernel: str
    ops: Sequence[str]
    subgraph: Subgraph

    def compare(self, inputs: Sequence[Any], results: Sequence[Tensor]) -> None:
        """`inputs` are snapshots from before the launch. Each eager run gets copies of its own."""
        wanted = self.subgraph.module(*map(snapshot, inputs))
        ranges = [_Range(got, want) for got, want in zip(results, wanted, strict=True)]
        jittered = _Jittered(self.subgraph.module)
        for _ in range(_MOST_JITTERED_RUNS):
            if not any(each.wrong.any() for each in ranges):
                return
            for each, nearby in zip(ranges, jittered.run(*map(snapshot, inputs)), strict=True):
                each.widen(nearby)
        for (node, _view), each in zip(self.subgraph.outputs, ranges, strict=True):
            if each.wrong.any():
                at = tuple(each.wrong.nonzero()[0].tolist())
                raise VerificationError(
                    f"kernel {self.kernel} differs from eager in {int(each.wrong.sum())} of "
                    f"{each.wrong.numel()} elements of {op_name(node)}; at {list(at)} it gives "
                    f"{each.got[at].item()}, and eager {each.want[at].item()}\n"
                    f"  its ops: {', '.join(self.ops)}\n"
                    f"  from {source_line(node) or 'no known line'}"
                )
