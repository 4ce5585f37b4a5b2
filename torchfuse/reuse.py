"""Keeps whole programs in AOTAutograd's cache, so that a new process need not trace them again."""

from __future__ import annotations

import io
import logging
import pickle
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import fx

from torchfuse.forward import Forward
from torchfuse.frontend.passes.streams import uses_streams
from torchfuse.frontend.rules.library import may_round_convolutions, may_round_float32
from torchfuse.host.program import Program
from torchfuse.ir.term import walk
from torchfuse.options import Options
from torchfuse.overlap import Writes, bases, sharing
from torchfuse.pipeline import program_of
from torchfuse.runtime.cache import KernelCache, cache_key
from torchfuse.targets import parse_target, target_of
from torchfuse.torch_private import (
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    OutputCode,
    autograd_cache,
    boxed,
    devices_seen,
    library_choices,
    relies_on_a_float,
)

log = logging.getLogger(__name__)

#: A smaller graph is traced in under half a second, and storing it slows the first compile.
_LEAST_NODES = 100
#: Tracing builds in an op's formulas, and torch's key holds only its name.
_TORCHS_OWN = ("aten", "prims", "_c10d_functional")
#: For an entry that torch loads: what to tell of its `Writes`, and the kernels' cache.
_loading: ContextVar[tuple[Forward, KernelCache]] = ContextVar("loading")


def is_worthwhile(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> bool:
    watched = options.verify or log.isEnabledFor(logging.DEBUG)
    return len(module.graph.nodes) >= _LEAST_NODES and not watched and _key_covers(module, inputs)


def _key_covers(module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """Torch's key leaves out streams, constant tensors' values, and the code of the user's own ops
    and tensor classes.
    """
    classes = {type(x) for x in inputs if isinstance(x, torch.Tensor)}
    return all(each.__module__.partition(".")[0] == "torch" for each in classes) and not any(
        uses_streams(each.graph) or any(_is_outside_key(node, each) for node in each.graph.nodes)
        for each in module.modules()
        if isinstance(each, fx.GraphModule)
    )


def _is_outside_key(node: fx.Node, module: fx.GraphModule) -> bool:
    if node.op == "get_attr":
        return isinstance(attrgetter(str(node.target))(module), torch.Tensor)
    is_op = isinstance(node.target, (OpOverload, OpOverloadPacket))
    return is_op and str(node.target).partition(".")[0] not in _TORCHS_OWN


@contextmanager
def caching(
    module: fx.GraphModule, inputs: Sequence[Any], options: Options, replays: bool, forward: Forward
) -> Iterator[Any]:
    """Gives the graph compiler to use inside it. Sets `forward.writes`, on a hit as on a miss."""
    compile_one = forward.compiler(
        lambda graph: _Entry(program_of(graph, options, replays), forward.writes)
    )
    # The key names no folder and, given a portable target, no machine, so entries can travel.
    cpu = parse_target(options.target if options.target and "cpu" in options.target else "cpu")
    machine = cpu, [target_of(each) for each in devices_seen(module) if each.type == "cuda"]
    flags = global_settings(), library_choices()
    settings = replace(options, cache_dir=None), replays, machine, flags
    shared = sharing(inputs)
    tag = cache_key(_version(), repr(settings), repr((shared, bases(inputs, shared))))
    token = _loading.set((forward, KernelCache(options.cache_path)))
    try:
        with autograd_cache(tag, compile_one) as compiler:
            yield compiler
    finally:
        _loading.reset(token)


def global_settings() -> tuple[Any, ...]:
    """Those of torch that a trace or its kernels depend on, besides autocast."""
    return may_round_float32(), may_round_convolutions(), torch.get_default_dtype()


@cache
def _version() -> str:
    files = sorted(p for p in Path(__file__).parent.rglob("*") if p.suffix in (".py", ".h"))
    return cache_key(*(path.read_text("utf-8") for path in files))


class _Entry(OutputCode):
    """A loaded program, with the methods that the cache calls."""

    def __init__(self, program: Program, writes: Writes | None) -> None:
        self._program = program
        self._writes = writes
        # Torch stores an entry's guards on sizes but not those on floats, so a program that holds
        # for only some values of a float could be loaded for others.
        self._is_reusable = not relies_on_a_float()
        self._run: Callable[[list[Any]], Any] = program.load()
        self._stored = b""
        boxed(self)

    def __call__(self, inputs: Any) -> Any:
        return self._run(inputs)

    def prepare_for_serialization(self) -> None:
        program, stream = vars(self).pop("_program"), io.BytesIO()
        del self._run
        if not self._is_reusable:
            log.info("the program will be traced again next time: it has a float built in")
            return
        # Children first, so that pickle never has to recurse down a long formula.
        terms = list(walk(s for k in program.codes for each in k.ungrouped for s in each.stores))
        try:
            _Pickler(stream).dump((terms, program))
        except pickle.PicklingError as error:
            log.info("the program will be traced again next time: %s", error)
        else:
            self._stored = zlib.compress(stream.getvalue(), 1)

    def post_compile(self, *_: Any, **__: Any) -> None:
        """A damaged or empty entry fails its checksum here, and torch then traces afresh."""
        _, program = pickle.loads(zlib.decompress(self._stored))
        if loading := _loading.get(None):
            forward, cache = loading
            tools = {d: replace(each, cache=cache) for d, each in program.toolchains.items()}
            program = replace(program, toolchains=tools)
        self._program, self._run = program, program.load()
        if loading:
            forward.writes = self._writes


class _Pickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, OpOverload):
            return _op_named, (str(thing),)
        if isinstance(thing, HigherOrderOperator):
            return _op_named, (f"higher_order.{thing.name()}",)
        if isinstance(thing, (torch.nn.Module, torch.ScriptObject)):
            raise pickle.PicklingError(f"it holds a {type(thing).__name__}")
        return NotImplemented


def _op_named(name: str) -> OpOverload:
    return attrgetter(name)(torch.ops)
