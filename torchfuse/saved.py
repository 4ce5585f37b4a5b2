"""What `aot_compile` gets from the backend, and what `load_compiled_function` makes again.

Saved files name `SavedFunction` and `Pass` in this module, so neither may move.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from torch import fx

from torchfuse import torch_private
from torchfuse.errors import TorchfuseError
from torchfuse.forward import Forward
from torchfuse.frontend.passes.streams import uses_streams
from torchfuse.host import stored
from torchfuse.host.program import Program
from torchfuse.kernel.build import Kernel
from torchfuse.options import Options
from torchfuse.overlap import Overlap
from torchfuse.pipeline import program_of
from torchfuse.runtime.capture import LoadedProgram
from torchfuse.runtime.launcher import Launcher, compile_all
from torchfuse.runtime.sealing import seal, unseal
from torchfuse.torch_private import OutputCode, SerializableCallable, boxed

#: The forward and backward programs of the function that is being loaded.
_loading: ContextVar[list[LoadedProgram]] = ContextVar("loading")


def compile_ahead(
    trace: Callable[..., Any],
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: Options,
    replays: bool,
) -> SavedFunction:
    """`trace` makes a Dynamo backend of a compiler for ATen graphs."""
    if options.verify or uses_streams(module.graph):
        cause = "has verify=True" if options.verify else "uses streams"
        raise TorchfuseError(f"a function that {cause} cannot be saved")
    compiled_passes: list[tuple[Program, dict[Kernel, Launcher]]] = []
    forward = Forward()

    def compile_one(graph: fx.GraphModule) -> Pass:
        program = program_of(graph, options, replays)
        launchers = compile_all(program.codes, program.toolchains)
        compiled_passes.append((program, launchers))
        run = program.bind({kernel: each.launch for kernel, each in launchers.items()})
        return Pass(len(compiled_passes) - 1, run)

    with torch_private.autograd_entry(forward.compiler(compile_one)) as compiler:
        compiled = trace(compiler)(module, inputs)
    overlap = Overlap.of(inputs, forward.writes) if forward.writes else None

    def dump() -> bytes:
        content = {
            "programs": [stored.store(*each) for each in compiled_passes],
            "overlap": overlap and stored.plain(overlap),
            "autograd": torch_private.dump_autograd(compiled),
        }
        try:
            return seal(content, stored.describe)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise TorchfuseError(f"a constant of this graph cannot be saved: {error}") from error

    return SavedFunction(compiled, overlap, dump)


class SavedFunction(SerializableCallable):
    def __init__(
        self, compiled: Callable[..., Any], overlap: Overlap | None, dump: Callable[[], bytes]
    ) -> None:
        self._compiled, self._overlap, self._dump = compiled, overlap, dump

    def __call__(self, *inputs: Any) -> Any:
        if self._overlap and not self._overlap.holds_for(inputs):
            raise TorchfuseError(
                "a written input shares memory otherwise than in the example that this function "
                "was compiled for; pass a copy"
            )
        return self._compiled(*inputs)

    @classmethod
    def serialize_compile_artifacts(cls, fn: SavedFunction) -> bytes:
        return fn._dump()

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> SavedFunction:
        content = unseal(data, "this saved function", stored.restore)
        token = _loading.set([*map(stored.load, content["programs"])])
        try:
            compiled = torch_private.load_autograd(content["autograd"])
        finally:
            _loading.reset(token)
        return cls(compiled, content["overlap"] and Overlap(**content["overlap"]), lambda: data)


class Pass(OutputCode):
    """A program's place among AOTAutograd's wrappers, which torch saves. Only its number goes."""

    def __init__(self, number: int, run: LoadedProgram) -> None:
        self.number, self._run = number, run
        boxed(self)

    def __call__(self, inputs: Any) -> Any:
        return self._run(inputs)

    def prepare_for_serialization(self) -> None:
        vars(self).pop("_run", None)

    def post_compile(self, *_: Any, **__: Any) -> None:
        self._run = _loading.get()[self.number]
