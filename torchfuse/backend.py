"""The torch.compile backend: AOTAutograd, with our pipeline for forward and backward graphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from functorch.compile import min_cut_rematerialization_partition
from torch import fx

from torchfuse import reuse
from torchfuse.errors import TorchfuseError
from torchfuse.frontend.decompositions import decompositions
from torchfuse.options import Options
from torchfuse.pipeline import program_of
from torchfuse.torch_private import aot_autograd

#: All mean the same here: nothing is chosen by timing, and we capture no CUDA graphs.
MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")

GraphCompiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    if mode not in (None, *MODES):
        raise TorchfuseError(f"unknown mode {mode!r}; the modes are {', '.join(MODES)}")
    # Resolved now: the backward graph compiles later, perhaps on another thread.
    resolved = Options.resolve(options or {})
    if reuse.is_worthwhile(module, example_inputs, resolved):
        with reuse.caching(resolved) as compiler:
            return through_autograd(compiler)(module, example_inputs)
    backend = through_autograd(lambda graph, _: program_of(graph, resolved).load())
    return backend(module, example_inputs)


def through_autograd(
    compiler: GraphCompiler,
    partition: Callable[..., Any] = min_cut_rematerialization_partition,
    backward: GraphCompiler | None = None,
) -> GraphCompiler:
    """A Dynamo backend that gives `compiler` functional ATen graphs."""
    return aot_autograd(
        fw_compiler=compiler,
        bw_compiler=backward or compiler,
        decompositions=decompositions(),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
