"""Decides for each call whether to run a host program, to capture it, or to replay a capture.

A call's key holds all that a graph has built in: the stream, the sizes, the numbers, and the
address of each input that is used in place. So any choice of inputs to use in place is right.
"""

from __future__ import annotations

import logging
import math
import threading
import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchfuse import torch_private
from torchfuse.runtime import capture
from torchfuse.runtime.capture import Capture, LoadedProgram, UncapturableError
from torchfuse.runtime.tensors import span
from torchfuse.runtime.waits import watching_for_waits
from torchfuse.torch_private import storage_id

log = logging.getLogger(__name__)

#: For one program. Layers that are compiled one by one share a program, and each needs a graph.
MOST_CAPTURES = 128
#: A graph that lends holds its saved tensors for good, so only this many sets of sizes get one.
MOST_LENDING_SIZES = 2
#: An H100 copies about this much in the time that Python takes to launch. Not measured.
BYTES_FOR_A_LAUNCH = 4 << 20
#: How many calls run as usual after each capture that runs out of memory. After the last, all do.
PAUSES = (16, 256, 4096)

#: Torch allows one capture at a time, and replays on one stream must not interleave.
_turn = threading.RLock()
#: The storages of parameters, caches and lent tensors. Any program uses these in place.
_lasting: set[int] = set()


@dataclass(frozen=True)
class Replayable:
    """What is known of a program before it runs. Inputs and results are given by position."""

    device: torch.device
    launches: int
    is_backward: bool
    tensors: tuple[int, ...]
    #: Numbers, and tensors of one element on the CPU. A graph has their values built in.
    by_value: tuple[int, ...]
    #: The tensors whose layout may differ between calls.
    varying: tuple[int, ...]
    #: Parameters, buffers, and what was given to `mark_static_address`.
    static: tuple[int, ...]
    written: tuple[int, ...]
    #: Those whose storage may be read beyond their own elements, so that a copy would not do.
    uncopyable: tuple[int, ...]
    #: The results that only the backward pass sees.
    saved: tuple[int, ...]


class _Key(NamedTuple):
    stream: int
    sizes: Hashable
    #: For each tensor of `Replayer._held` and then of `_loose`; None if it is to be copied.
    addresses: tuple[int | None, ...]
    lends: bool


@dataclass
class _Kept:
    capture: Capture
    was_replayed: bool = False
    watches: list[Any] = field(default_factory=list)
    #: The storages that it uses in place and that have died, by whether they were lasting.
    deaths: dict[bool, list[Any]] = field(default_factory=lambda: {True: [], False: []})


class Replayer:
    def __init__(self, run: LoadedProgram, program: Replayable) -> None:
        self._run, self._program = run, program
        self._kept: dict[_Key, _Kept] = {}
        self._sightings: Counter[_Key] = Counter()
        #: Graphs that were dropped unused. They count against the limit, so that this ends.
        self._wasted = 0
        self._pauses = iter(PAUSES)
        #: The calls left before a capture is tried again.
        self._pause: float = 0
        #: The sighting at which a key is captured. Backward waits a call longer, by when the
        #: forward pass lends what it has saved.
        self._due_at = 2 + program.is_backward
        self._told: set[str] = set()
        self._hold({*program.static, *program.written})

    def _hold(self, positions: set[int]) -> None:
        """These inputs are always used in place, and the others only if they are lasting."""
        held = positions.union(self._program.uncopyable)
        self._held = [k for k in self._program.tensors if k in held]
        self._loose = [k for k in self._program.tensors if k not in held]
        self._kept.clear()

    def __call__(self, inputs: list[Any]) -> Any:
        if self._pause > 0:
            self._pause -= 1
            return self._run(inputs)
        if torch.cuda.is_current_stream_capturing():
            return self._run(inputs)
        if self._program.is_backward and not self._are_plain(inputs):
            self._tell("a gradient or a saved tensor is not plain memory")
            return self._run(inputs)
        with _turn:
            key = self._key(inputs)
            kept = self._kept.get(key)
            if kept and key.lends and kept.capture.has_a_loan_out():
                key = key._replace(lends=False)
                kept = self._kept.get(key)
            if kept:
                kept.was_replayed = True
                if not torch_private.is_profiling():
                    return kept.capture.replay(inputs)
                with torch_private.profiler_range("torchfuse::replay"):
                    return kept.capture.replay(inputs)
            if self._is_due(key, inputs):
                return self._run_and_capture(key, inputs)
        return self._run(inputs)

    def _are_plain(self, inputs: Sequence[Any]) -> bool:
        tensors = [inputs[k] for k in self._program.tensors]
        if torch_private.are_simply_plain(tensors):
            return not any(map(Tensor.is_conj, tensors))
        return all(map(torch_private.is_plain, tensors))

    def _key(self, inputs: Sequence[Any]) -> _Key:
        program = self._program
        sizes = (
            *[_value_of(inputs[k]) for k in program.by_value],
            *[_layout_of(inputs[k]) for k in program.varying],
            *[inputs[k].storage_offset() for k in program.uncopyable],
        )
        loose = [inputs[k] for k in self._loose]
        addresses = (
            *[inputs[k].data_ptr() for k in self._held],
            *[x.data_ptr() if storage_id(x) in _lasting else None for x in loose],
        )
        # Hooks on saved tensors are there to free them, or to read them on another stream.
        lends = bool(program.saved) and not torch_private.has_saved_tensor_hooks()
        stream = torch_private.current_stream_handle(program.device.index)
        key = _Key(stream, sizes, addresses, lends)
        if lends and key not in self._kept:
            lending = {each.sizes for each in self._kept if each.lends}
            return key._replace(lends=len(lending | {sizes}) <= MOST_LENDING_SIZES)
        return key

    def _is_due(self, key: _Key, inputs: Sequence[Any]) -> bool:
        """Notes a call that has no graph, and tells whether this is its turn to get one."""
        for k in self._program.static:
            _note_lasting(inputs[k])
        is_full = len(self._kept) + self._wasted >= MOST_CAPTURES
        for old, kept in list(self._kept.items()):
            if kept.deaths[True] or (is_full and kept.deaths[False]):
                self._wasted += not self._kept.pop(old).was_replayed
        if len(self._kept) + self._wasted >= MOST_CAPTURES:
            return self._tell(f"{MOST_CAPTURES} graphs have been captured already")
        if not self._program.launches or not self._repays(
            [inputs[k] for k in self._copied(key, inputs)]
        ):
            return False
        self._sightings[key] += 1
        if len(self._sightings) > MOST_CAPTURES:
            self._adapt()
        return self._sightings[key] == self._due_at

    def _adapt(self) -> None:
        """Many calls were each of a kind. Inputs whose addresses made them so are now copied."""
        columns = zip(*(key.addresses for key in self._sightings), strict=True)
        counts = dict(zip(self._held, map(len, map(set, columns)), strict=False))
        moving = {k for k in self._held if counts[k] > MOST_CAPTURES // 2}
        if moving := moving.difference(self._program.static, self._program.uncopyable):
            log.info("inputs %s keep changing address, and are copied from now on", sorted(moving))
            self._hold(set(self._held) - moving)
        else:
            self._tell("its sizes, numbers or addresses keep changing")
        self._sightings.clear()

    def _copied(self, key: _Key, inputs: Sequence[Any]) -> list[int]:
        places = zip(self._loose, key.addresses[len(self._held) :], strict=True)
        return [k for k, address in places if address is None and capture.is_on_gpu(inputs[k])]

    def _repays(self, copies: Sequence[Tensor]) -> bool:
        size = sum(span(x) * x.itemsize for x in copies)
        return size <= self._program.launches * BYTES_FOR_A_LAUNCH or self._tell(
            "copying its tensors would take longer than launching its kernels"
        )

    def _run_and_capture(self, key: _Key, inputs: list[Any]) -> Any:
        """The run also sets up, on this thread, what libraries cannot set up in a capture."""
        program, given = self._program, inputs.copy()
        inputs.clear()
        del self._sightings[key]
        results, has_waited = watching_for_waits(self._run, given)
        copied, saved = self._copied(key, given), program.saved if key.lends else ()
        sources = {storage_id(x) for x in given if isinstance(x, Tensor)}
        returned = [x for k, x in enumerate(results) if k not in saved and isinstance(x, Tensor)]
        try:
            if has_waited:
                raise UncapturableError("an op waits for the GPU")
            if not all(
                torch_private.is_plain(x) for x in (*given, *returned) if torch.is_tensor(x)
            ):
                raise UncapturableError("a tensor is not plain memory")
            made = [x for x in returned if storage_id(x) not in sources]
            if self._repays([*made, *(given[k] for k in copied)]):
                graph = Capture(self._run, given, program.device, copied, program.written, saved)
                self._keep(key, graph, [given[k] for k in program.tensors if k not in copied])
            else:
                self._sightings[key] = self._due_at  # It has had its turn.
        except UncapturableError as reason:
            self._pause = next(self._pauses, math.inf) if reason.may_pass else math.inf
            self._kept.clear()
            self._tell(str(reason))
        return results

    def _keep(self, key: _Key, graph: Capture, in_place: Sequence[Tensor]) -> None:
        self._kept[key] = kept = _Kept(graph)
        for x in in_place:
            deaths = kept.deaths[storage_id(x) in _lasting]
            kept.watches.append(weakref.ref(x.untyped_storage(), deaths.append))
        for x in graph.lent:
            _note_lasting(x)
        log.info("captured %d launches as a CUDA graph", self._program.launches)

    def _tell(self, reason: str) -> bool:
        if reason not in self._told:
            self._told.add(reason)
            log.info("a call is not replayed: %s", reason)
        return False


def _note_lasting(x: Tensor) -> None:
    if (key := storage_id(x)) not in _lasting:
        _lasting.add(key)
        weakref.finalize(x.untyped_storage(), _lasting.discard, key)


def _value_of(x: Any) -> str:
    """As text, which tells 0.0 from -0.0 and finds a NaN equal to itself."""
    return repr(x.tolist() if isinstance(x, Tensor) else x)


def _layout_of(x: Tensor) -> Hashable:
    # Attention gives its seed on the CPU or on the GPU, whichever was traced.
    return (x.shape, x.stride(), x.dtype) if capture.is_on_gpu(x) else _value_of(x)
