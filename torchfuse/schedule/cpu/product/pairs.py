"""Rewrites a bfloat16 product for the instruction that multiplies two neighbours at once."""

from __future__ import annotations

import torch

from torchfuse.ir.index import Axis, by_varying_part, product, stride_along
from torchfuse.ir.scalar import Apply, Load, Scalar, reduction
from torchfuse.ir.term import Rewriter
from torchfuse.kernel.memory import Pairs
from torchfuse.kernel.products import main_load
from torchfuse.kernel.section import Section
from torchfuse.kernel.size_class import SizeClass


def in_pairs(section: Section, large: tuple[Axis, ...], sizes: SizeClass) -> Section | None:
    """With half the depth, and operands that are 32-bit words. None if that would not pay."""
    along, factors = section.axes[-1], []
    for fold in section.reductions:
        match fold.op, fold.values:
            case "dot", [Apply("mul", (Apply("cast", (a,)), Apply("cast", (b,))))] if (
                a.dtype == b.dtype == torch.bfloat16
            ):
                factors.append((a, b))
            case _:
                return None
    if sizes.at_most(along.extent, 2) or not sizes.divides(2, along.extent):
        return None
    half = Axis(along.name, along.extent // 2)

    def paired(x: Scalar) -> Scalar:
        even, odd = (Rewriter({along: 2 * half + k})(x) for k in (0, 1))
        if isinstance(x, Load) and stride_along(x.offset, along) == 1:
            steps = by_varying_part(even.offset)
            if all(sizes.divides(2, step) for step in steps.values()):
                offset = sum(step // 2 * product(atoms) for atoms, step in steps.items())
                return Load(Pairs.of(x.buffer), offset, torch.int32)
        return Apply("pair", (even, odd), torch.int32)

    words = [(paired(a), paired(b)) for a, b in factors]
    for word in (each for both in words for each in both if isinstance(each, Apply)):
        data = main_load([word], large)
        if data and stride_along(data.offset, large[-1]) != 1:
            return None  # Pairing the large side would take a load for each lane.
    folds = {
        fold: reduction(
            "dot",
            [Apply("pair_products", both, fold.dtype)],
            [*(each for each in fold.over if each is not along), half],
            fold.kept,
        )
        for fold, both in zip(section.reductions, words, strict=True)
    }
    return section.rewritten(folds, (*section.axes[:-1], half))
