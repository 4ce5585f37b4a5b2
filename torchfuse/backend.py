"""The torch.compile backend: AOTAutograd, with our pipeline for forward and backward graphs."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, fx

from torchfuse import reuse, saved
from torchfuse.errors import TorchfuseError
from torchfuse.forward import Forward, GraphCompiler
from torchfuse.frontend.passes.decompositions import decompositions
from torchfuse.frontend.passes.resampling import whole_resampling
from torchfuse.options import Options
from torchfuse.overlap import guarded
from torchfuse.partition import partition
from torchfuse.pipeline import program_of
from torchfuse.torch_private import aot_autograd, exact_slices, is_compiling_ahead, is_zero_tensor

log = logging.getLogger(__name__)

#: Nothing is chosen by timing, so all mean the same but "reduce-overhead", for CUDA graphs.
MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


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
    if needs_aten(example_inputs):
        return module
    replays, trace, forward = mode == "reduce-overhead", tracer(resolved), Forward()
    if is_compiling_ahead():
        return saved.compile_ahead(trace, module, example_inputs, resolved, replays)
    if reuse.is_worthwhile(module, example_inputs, resolved):
        with reuse.caching(module, example_inputs, resolved, replays, forward) as compiler:
            compiled = trace(compiler)(module, example_inputs)
    else:
        compiler = forward.compiler(lambda graph: program_of(graph, resolved, replays).load())
        compiled = trace(compiler)(module, example_inputs)
    return guarded(compiled, module, example_inputs, forward.writes) if forward.writes else compiled


def needs_aten(inputs: Sequence[Any]) -> bool:
    """Dynamo traces zeros without memory as if they had some.

    It also guards on them, so a later call with an ordinary tensor gets a graph of its own.
    """
    found = any(isinstance(x, Tensor) and is_zero_tensor(x) for x in inputs)
    if found:
        log.info("this graph runs through ATen: an input is zeros without memory")
    return found


def tracer(options: Options) -> Callable[[GraphCompiler], GraphCompiler]:
    split = partial(partition, options=options)
    return partial(through_autograd, split=split, fuse_random=options.fuse_random)


def through_autograd(
    compiler: GraphCompiler,
    split: Callable[..., Any] = partition,
    fuse_random: bool = False,
) -> GraphCompiler:
    """A Dynamo backend that gives `compiler` functional ATen graphs."""
    trace = aot_autograd(
        fw_compiler=compiler,
        decompositions=decompositions(fuse_random),
        partition_fn=split,
        keep_inference_input_mutations=True,
    )

    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        with whole_resampling(), exact_slices():
            return trace(module, inputs)

    return backend
