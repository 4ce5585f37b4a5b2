"""Runs a call, and collects what the backend makes of each of its graphs."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import fx

from torchfuse.backend import needs_aten, tracer
from torchfuse.errors import TorchfuseError
from torchfuse.explain.describe import describe
from torchfuse.explain.findings import GraphBreak
from torchfuse.explain.measure import Stopwatch, rehearse, timed_program
from torchfuse.explain.report import Report
from torchfuse.forward import Forward
from torchfuse.options import Options
from torchfuse.overlap import guarded
from torchfuse.pipeline import Translation, translate
from torchfuse.torch_private import (
    compiling_backward_at_once,
    has_effects,
    make_boxed_func,
    watching_graph_breaks,
)


def explain(
    function: Callable[..., Any], *, measure: bool = False, **options: Any
) -> Callable[..., Report]:
    """`explain(f)(*args)` runs `f` once through ATen, and reports the kernels that it would get.

    No compiler is needed, nor a GPU for a GPU target. With `measure` it runs the compiled program,
    and times each kernel and ATen call. It resets `torch.compile`'s own caches.
    """
    resolved = Options.resolve(options)
    if measure not in (True, False):
        raise TorchfuseError(f"measure must be True or False, not {measure!r}")

    def explained(*args: Any, **kwargs: Any) -> Report:
        report = Report()
        graphs: list[_Graph] = []

        def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            if needs_aten(inputs):
                return module
            graph = _Graph(resolved, measure)
            run = graph.compile(module, inputs)
            graphs.append(graph)
            return run

        # Dynamo would count each report towards its limit of recompiles, and then run eagerly.
        torch.compiler.reset()
        try:
            with (
                torch.compiler.set_stance(force_backend=backend),  # For parts that are compiled.
                watching_graph_breaks(partial(_note_break, report.graph_breaks)),
            ):
                torch.compile(function, backend=backend)(*args, **kwargs)
        finally:
            torch.compiler.reset()
        for title, ordered in (("forward", graphs), ("backward", graphs[::-1])):
            for graph in ordered:
                if title in graph.translations:
                    describe(report, title, graph.translations[title], graph.seconds(title))
        return report

    return explained


def _note_break(breaks: list[GraphBreak], message: str, stack: Any) -> None:
    """Dynamo meets a break again in each function around it, and the first time says most."""
    line = f"{stack[-1].filename}:{stack[-1].lineno}: {stack[-1].line}" if stack else ""
    if all(each.source_line != line for each in breaks):
        kind, explanation = message.partition("\n")[0], re.search(r"Explanation: (.+)", message)
        breaks.append(GraphBreak(f"{kind}: {explanation[1]}" if explanation else kind, line))


@dataclass
class _Graph:
    """One graph of Dynamo's, with its forward and perhaps its backward pass."""

    options: Options
    measure: bool
    translations: dict[str, Translation] = field(default_factory=dict)
    _watches: dict[str, dict[int, Stopwatch]] = field(default_factory=dict)
    _has_effects: bool = False
    _backward_writes: bool = False
    _runs: int = 0

    def compile(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        forward = Forward()
        with compiling_backward_at_once():
            compiled = tracer(self.options)(forward.compiler(self._compile_pass))(module, examples)
        if not (self.measure and (writes := forward.writes)):
            return compiled
        compiled = guarded(compiled, module, examples, writes)

        # Dynamo keeps some tensors in the module, such as an optimizer's. AOTAutograd counts them.
        written, writes_any = writes.written, any(writes.written) or self._backward_writes
        held = [*module.parameters(), *module.buffers()] if writes_any else []
        if held or len(written) != len(examples) or self._backward_writes:
            written = (writes_any,) * len(examples)

        def run(*inputs: Any) -> Any:
            # Copies of inputs that AOTAutograd has joined would not overlap as they must.
            if not (self._runs or self._has_effects or writes.joined):
                rehearse(compiled, inputs, written, held)
            self._runs += 1
            return compiled(*inputs)

        return run

    def seconds(self, title: str) -> dict[int, float]:
        medians = {k: watch.median() for k, watch in self._watches.get(title, {}).items()}
        return {k: each * self._runs for k, each in medians.items() if each is not None}

    def _compile_pass(self, module: fx.GraphModule) -> Callable[..., Any]:
        title = "backward" if self.translations else "forward"
        if title == "forward":
            self._has_effects = has_effects()
        else:
            copy = torch.ops.aten.copy_.default
            self._backward_writes = bool(module.graph.find_nodes(op="call_function", target=copy))
        translation = self.translations[title] = translate(module, self.options)
        if not self.measure:
            return make_boxed_func(module.forward)
        program, self._watches[title] = timed_program(translation, self.options)
        return program.load()
