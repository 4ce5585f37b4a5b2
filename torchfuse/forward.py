"""What must be done when AOTAutograd hands over a forward graph, whoever compiles it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from torchfuse.overlap import Writes
from torchfuse.torch_private import keep_saved_tensors_intact

GraphCompiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]


class Forward:
    """Serves one graph of Dynamo's."""

    #: Known once the forward graph has been compiled, or loaded from the cache.
    writes: Writes | None = None

    def compiler(self, compile_pass: Callable[[fx.GraphModule], Any]) -> GraphCompiler:
        """For both passes. AOTAutograd gives it the forward one first."""

        def compile_graph(graph: fx.GraphModule, _: Any) -> Callable[..., Any]:
            if self.writes is None:
                keep_saved_tensors_intact()
                self.writes = Writes.of(graph)
            return compile_pass(graph)

        return compile_graph
