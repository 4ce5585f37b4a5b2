"""Keeps whole programs in AOTAutograd's cache, so that a new process need not trace them again."""

from __future__ import annotations

import io
import logging
import pickle
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import fx

from torchfuse.ir.term import walk
from torchfuse.options import Options
from torchfuse.pipeline import program_of
from torchfuse.runtime.cache import cache_key
from torchfuse.runtime.program import Program
from torchfuse.targets import parse_target
from torchfuse.torch_private import OpOverload, OutputCode, autograd_cache, boxed

log = logging.getLogger(__name__)

#: A smaller graph is traced in about the time that torch takes to load its cache's code.
_LEAST_NODES = 400
#: Tracing takes about this many times longer with a backward graph.
_TRAINING_COST = 3


def is_worthwhile(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> bool:
    trains = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)
    watched = options.verify or log.isEnabledFor(logging.DEBUG)
    return (
        len(module.graph.nodes) * (_TRAINING_COST if trains else 1) >= _LEAST_NODES and not watched
    )


def caching(options: Options) -> AbstractContextManager[Any]:
    """Gives the graph compiler to use inside it."""
    tag = cache_key(_version(), repr(options), str(options.cache_path), repr(parse_target("cpu")))
    return autograd_cache(tag, lambda module, _: _Entry(program_of(module, options)))


@cache
def _version() -> str:
    files = sorted(p for p in Path(__file__).parent.rglob("*") if p.suffix in (".py", ".h"))
    return cache_key(*(path.read_text("utf-8") for path in files))


class _Entry(OutputCode):
    """A loaded program, with the methods that the cache calls."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._run: Callable[[list[Any]], Any] = program.load()
        self._stored = b""
        boxed(self)

    def __call__(self, inputs: Any) -> Any:
        return self._run(inputs)

    def prepare_for_serialization(self) -> None:
        program, stream = vars(self).pop("_program"), io.BytesIO()
        del self._run
        # Children first, so that pickle never has to recurse down a long formula.
        terms = list(walk(s for k in program.schedules for nest in k.nests for s in nest.stores))
        try:
            _Pickler(stream).dump((terms, program))
        except pickle.PicklingError as error:
            log.info("the program will be traced again next time: %s", error)
        else:
            self._stored = zlib.compress(stream.getvalue(), 1)

    def post_compile(self, *_: Any, **__: Any) -> None:
        """A damaged or empty entry fails its checksum here, and torch then traces afresh."""
        _, self._program = pickle.loads(zlib.decompress(self._stored))
        self._run = self._program.load()


class _Pickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, OpOverload):
            return _op_named, (str(thing),)
        if isinstance(thing, (torch.nn.Module, torch.ScriptObject)):
            raise pickle.PicklingError(f"it holds a {type(thing).__name__}")
        return NotImplemented


def _op_named(name: str) -> OpOverload:
    return attrgetter(name)(torch.ops)
