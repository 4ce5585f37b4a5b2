"""Rebuilds a partition from its log, with no search."""

from __future__ import annotations

from collections.abc import Iterable

from torchfuse.fusion import rules
from torchfuse.fusion.pattern import Kind, Pattern, Step
from torchfuse.fusion.plan import Partition
from torchfuse.fusion.refusal import Refusal
from torchfuse.ir.graph import Graph


def replay(graph: Graph, steps: Iterable[Step]) -> Partition:
    """An init pushes a pattern, a merge joins the top two, and the return takes what is left."""
    stack: list[Pattern] = []
    for step in steps:
        if step.action == "return":
            return Partition(tuple(stack), step.subjects)
        if step.action == "init":
            stack.append(Pattern.of(graph.computed(step.subjects[0])))
        elif step.action == "drop":
            stack.append(stack.pop().without(step.subjects[0]))
        else:
            second, first = stack.pop(), stack.pop()
            if step.action == "sink":
                merged = rules.sink(first, second, graph.values)
            else:
                merged = rules.join(Kind(step.action), first, second, graph.values)
            if isinstance(merged, Refusal):
                raise ValueError(f"cannot replay '{step}': {merged}")
            stack.append(merged)
    raise ValueError("the log has no return step")
