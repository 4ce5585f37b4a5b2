"""Rewrites a bfloat16 product for the instruction that adds two of its elements at once."""

from __future__ import annotations

from functools import partial, reduce

import torch

from torchfuse.ir.index import Axis, by_varying_part, product
from torchfuse.ir.scalar import Apply, Load, Reduction, Scalar, apply
from torchfuse.kernel.memory import Pairs
from torchfuse.kernel.products import summands_of, unrolled
from torchfuse.kernel.section import Section
from torchfuse.kernel.size_class import SizeClass


def in_pairs(section: Section, sizes: SizeClass) -> Section | None:
    """With operands that are 32-bit words. None if it is no such product, or its depth is odd."""
    if not all(
        each.op == "dot" and all(map(_factors, summands_of(each))) for each in section.reductions
    ):
        return None
    if any(len(summands_of(each)) % 2 for each in section.reductions):
        along = section.axes[-1]
        if sizes.at_most(along.extent, 2) or not sizes.divides(2, along.extent):
            return None
        half = Axis(along.name, along.extent // 2)
        section = unrolled(section, along, [{along: 2 * half + k} for k in (0, 1)])
    folds = {}
    for fold in section.reductions:
        factors = [*map(_factors, summands_of(fold))]
        summands: list[Scalar] = [
            Apply("pair_products", tuple(map(partial(_word, sizes), even, odd)), fold.dtype)
            for even, odd in zip(factors[::2], factors[1::2], strict=True)
        ]
        whole = reduce(partial(apply, "add"), summands)
        folds[fold] = Reduction(fold.op, (whole,), fold.over, fold.kept)
    return section.rewritten(folds, section.axes)


def _factors(summand: Scalar) -> tuple[Scalar, ...]:
    match summand:
        case Apply("mul", (Apply("cast", (a,)), Apply("cast", (b,)))) if (
            a.dtype == b.dtype == torch.bfloat16 and a.axes and b.axes
        ):
            return a, b
    return ()


def _word(sizes: SizeClass, even: Scalar, odd: Scalar) -> Scalar:
    """Two bfloat16 values as one 32-bit word. If they are neighbours in memory, it is one load."""
    if isinstance(even, Load) and odd is Load(even.buffer, even.offset + 1, even.dtype):
        steps = by_varying_part(even.offset)
        if all(sizes.divides(2, step) for step in steps.values()):
            offset = sum(step // 2 * product(atoms) for atoms, step in steps.items())
            return Load(Pairs.of(even.buffer), offset, torch.int32)
    return Apply("pair", (even, odd), torch.int32)
