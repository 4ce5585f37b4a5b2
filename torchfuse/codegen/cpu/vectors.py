"""Prints the terms that vary along one axis as explicit vectors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from torchfuse.codegen.emitter import Emitter
from torchfuse.ir.dtypes import NAMES
from torchfuse.ir.index import (
    Axis,
    Clamp,
    Index,
    Quotient,
    Residue,
    at_most,
    by_varying_part,
    stride_along,
)
from torchfuse.ir.scalar import Apply, Checked, IndexValue, Load, NonNegative, Reduction, Store
from torchfuse.ir.term import Term, axes_of, walk
from torchfuse.kernel.build import Parameter
from torchfuse.kernel.section import TILE

#: These give a NaN operand back, or the default NaN.
_KEEP_NAN_BITS = """
    add sub mul div fma neg abs sqrt maximum minimum where cast sum max peak min
    exp exp_nonpositive sigmoid tanh erf normal_cdf
""".split()


class VectorEmitter(Emitter):
    check_arguments = ", status"

    def __init__(self, parameters: Mapping[str, Parameter], along: Axis | None, lanes: int) -> None:
        super().__init__(parameters)
        self.along = along
        self.lanes = lanes
        #: How many lanes hold elements, in a block where some may not.
        self.count: str | None = None
        self._by_lane = False
        self._clean: dict[Term, bool] = {}

    def varies(self, term: Term | int) -> bool:
        return self.along in axes_of(term)

    def vector(self, term: Term) -> str:
        text = self.value(term)
        return text if self.varies(term) else f"splat<{self.lanes}>({text})"

    def is_checked_once(self, term: Term) -> bool:
        return super().is_checked_once(term) and not self.varies(term)

    def expression(self, term: Term) -> str:
        match term:
            case Apply("cast", (wide,), torch.bfloat16) if self._is_clean(wide):
                return f"round_clean_bf16({self.text(wide)})"
        if not self.varies(term):
            return super().expression(term)
        match term:
            case Load():
                return self._load(term)
            case IndexValue(index, dtype):
                return self._index_vector(index, NAMES[dtype])
            case NonNegative(index):
                narrow = at_most(-(1 << 30), index) and at_most(index, 1 << 30)
                kind = "i32" if narrow else "i64"
                return f"le(splat<{self.lanes}>({kind}(0)), {self._index_vector(index, kind)})"
            case Apply("check_divisor", (divisor,)):
                return f"check_divisor({self.text(divisor)}, status, {self.count or self.lanes})"
            case Apply(op, args, dtype):
                return self.applied(op, args[-1].dtype, dtype, [self.vector(arg) for arg in args])
        return super().expression(term)

    def _is_clean(self, root: Term) -> bool:
        """Whether any NaN it holds has no low bits set, so that rounding need not look for one."""
        clean = self._clean
        for term in walk([root], clean.__contains__):
            dtype = getattr(term, "dtype", torch.int64)
            if dtype == torch.bfloat16 or not dtype.is_floating_point:
                clean[term] = True
            elif isinstance(term, (Apply, Reduction)):
                clean[term] = term.op in _KEEP_NAN_BITS and all(map(clean.get, term.children))
            else:
                clean[term] = not isinstance(term, Load)
        return clean[root]

    def _stride(self, index: Index) -> Index | None:
        assert self.along is not None
        return stride_along(index, self.along)

    def _counted(self, buffer: str) -> str:
        # Tiles are padded to whole vectors.
        return f", {self.count}" if self.count and not buffer.startswith(TILE) else ""

    def _load(self, load: Load) -> str:
        if self._stride(load.offset) == 1:
            address = self.address(load.buffer, load.offset)
            return f"load<{self.lanes}>({address}{self._counted(load.buffer)})"
        gather = "gather_run" if self._rises_by_at_most_one(load.offset) else "gather"
        arguments = f"{self.name_of(load.buffer)}, {self.count or self.lanes}"
        return f"{gather}<{self.lanes}>({arguments}, {self._lane_function(load.offset)})"

    def _rises_by_at_most_one(self, offset: Index) -> bool:
        moving = [
            item for item in by_varying_part(offset).items() if any(map(self.varies, item[0]))
        ]
        match moving:
            case [((Clamp(inner, _) | Residue(inner, _) | Quotient(inner, _),), 1)]:
                return self._stride(inner) == 1
        return False

    def _index_vector(self, index: Index, kind: str) -> str:
        stride, n = self._stride(index), self.lanes
        if stride is None:
            at = self._lane_function(
                index, kind, f"lane >= {self.count} ? 0 : " if self.count else ""
            )
            return f"per_lane<{kind}, {n}>({at})"
        steps = f"iota<{kind}, {n}>()"
        if stride != 1:
            steps = f"mul({steps}, splat<{n}>({kind}({self.index(stride)})))"
        return f"add(splat<{n}>({kind}({self.index(index)})), {steps})"

    def _lane_function(self, index: Index, kind: str = "i64", guard: str = "") -> str:
        self._by_lane = True
        text = self.index(index)
        self._by_lane = False
        return f"[&](int lane) {{ return {kind}({guard}{text}); }}"

    def factor(self, index: Index) -> str:
        if self._by_lane and index is self.along:
            return f"({index} + lane)"
        if isinstance(index, Checked) and self.varies(index):
            return self.check(f"{self.text(index.value)}[lane]", index.size)
        return super().factor(index)

    def store(self, stores: Sequence[Store]) -> None:
        """All values come first, since a store may overwrite what another one reads."""
        for store in stores:
            self.value(store.value)
        for store in stores:
            if not self.varies(store.offset):
                address = self.address(store.buffer, store.offset)
                self.add(f"write({address}, {self.text(store.value)});")
            elif self._stride(store.offset) == 1:
                address, counted = (
                    self.address(store.buffer, store.offset),
                    self._counted(store.buffer),
                )
                self.add(f"store({address}, {self.vector(store.value)}{counted});")
            else:
                arguments = f"{self.vector(store.value)}, {self.count or self.lanes}"
                at = self._lane_function(store.offset)
                self.add(f"scatter({self.name_of(store.buffer)}, {arguments}, {at});")
