"""Frees each variable after the last step that needs it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from torch.fx.node import map_aggregate

from torchfuse.host.steps import Constant, Free, Operand, Return, Step, Strided, Variable


def variables_of(step: Step) -> list[Variable]:
    """Those that a step defines or uses. Every field is searched, so no step has to list them."""
    found = []

    def note(operand: Operand) -> None:
        if isinstance(operand, Strided):
            found.append(operand.base)
        elif isinstance(operand, Variable):
            found.append(operand)

    map_aggregate(vars(step), note)
    return found


def with_frees(steps: Sequence[Step]) -> list[Step]:
    """A view holds on to its memory, so its base can be freed while the view is still in use."""
    constants = {step.result for step in steps if isinstance(step, Constant)}
    last_use = {each: k for k, step in enumerate(steps) for each in variables_of(step)}
    dying = defaultdict(list)
    for variable, k in last_use.items():
        if variable not in constants:
            dying[k].append(variable)
    result: list[Step] = []
    for k, step in enumerate(steps):
        result.append(step)
        if dying[k] and not isinstance(step, Return):
            result.append(Free(tuple(dying[k])))
    return result
