"""One run of a host program as a CUDA graph, with the copies that lead into it and out of it.

A replay copies in, runs and copies out before the next one starts, so nothing in a graph's memory
lives from one to the next. All the graphs of a stream therefore share one pool, in any order. The
exception is a graph that lends tensors to a backward pass, which has a pool to itself.
"""

from __future__ import annotations

import functools
import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torchfuse import torch_private
from torchfuse.errors import TorchfuseError
from torchfuse.runtime.tensors import allocate, span
from torchfuse.torch_private import reinterpret, storage_id

LoadedProgram = Callable[[list[Any]], Any]

#: Torch copies a list of tensors with one launch if they all have one of these dtypes.
_BATCHED = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool)
#: The graphs that share a pool, by device and stream. Torch frees a pool with its last graph.
_sharing: dict[tuple[torch.device, int], weakref.WeakSet[Any]] = defaultdict(weakref.WeakSet)


class UncapturableError(Exception):
    """The capture was given up, and left nothing behind."""

    def __init__(self, reason: str, may_pass: bool = False) -> None:
        super().__init__(reason)
        #: Whether a later capture could succeed, as it could once more memory is free.
        self.may_pass = may_pass


def is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


class Capture:
    """Making one runs nothing on the GPU. It keeps none of the caller's tensors alive."""

    def __init__(
        self,
        run: LoadedProgram,
        inputs: Sequence[Any],
        device: torch.device,
        copied: Sequence[int],
        written: Collection[int],
        saved: Collection[int],
    ) -> None:
        """The inputs at `copied` may move between calls, and the others may not.

        The results at `saved` are lent: they stay where the graph made them.
        """
        self._graph = torch.cuda.CUDAGraph()
        stream = torch_private.current_stream_handle(device.index)
        neighbours = weakref.WeakSet() if saved else _sharing[device, stream]
        given = [_borrowed(x) if isinstance(x, Tensor) and is_on_gpu(x) else x for x in inputs]
        with _capturing(self._graph, device, next(iter(neighbours), None)):
            for k in copied:
                given[k] = allocate(given[k].shape, given[k].stride(), given[k].dtype, device)
            outputs = run(list(given))
        if not all(torch_private.is_plain(x) for x in outputs if isinstance(x, Tensor)):
            raise UncapturableError("a result is not plain memory")
        neighbours.add(self._graph)
        self._in = _Copies({k: _borrowed(given[k]) for k in copied})
        self._written = [k for k in copied if k in written]
        self._back = _Copies({k: _borrowed(given[k]) for k in self._written})
        self._plan_results(given, outputs, saved)

    def _plan_results(
        self, given: Sequence[Any], outputs: Sequence[Any], saved: Collection[int]
    ) -> None:
        """Each result is a view of a base: an input, memory that is lent, or a copy."""
        tensors = {k: x for k, x in enumerate(outputs) if isinstance(x, Tensor)}
        inputs = {storage_id(x): k for k, x in enumerate(given) if isinstance(x, Tensor)}
        made = {storage_id(x): _all_of(x) for x in tensors.values() if storage_id(x) not in inputs}
        returned = {storage_id(x) for k, x in tensors.items() if k not in saved}
        lent = {key: x for key, x in made.items() if key not in returned and is_on_gpu(x)}
        copies = {key: x for key, x in made.items() if key not in lent}
        self.lent = list(lent.values())
        self._copies = [_borrowed(x) if is_on_gpu(x) else x for x in copies.values()]
        first = len(given) + len(lent)
        self._out = _Copies(dict(enumerate(self._copies, first)))
        bases = [*given, *lent.values(), *copies.values()]
        places = inputs | {key: k for k, key in enumerate([*lent, *copies], len(given))}
        # A replay lists the bases and then the views, and picks its results from that list.
        self._views: list[tuple[int, Callable[[Tensor], Any]]] = []
        known = {id(x): k for k, x in enumerate(given) if isinstance(x, Tensor)}
        for x in tensors.values():
            if id(x) not in known:
                known[id(x)] = len(bases) + len(self._views)
                base = places[storage_id(x)]
                self._views.append((base, _viewer(x, bases[base])))
        self._picks = [(k, known[id(x)]) for k, x in tensors.items()]
        self._numbers = [None if k in tensors else x for k, x in enumerate(outputs)]

    def has_a_loan_out(self) -> bool:
        return any(map(torch_private.has_other_users, self.lent))

    def replay(self, inputs: list[Any]) -> list[Any]:
        self._in.fill_from(inputs)
        self._graph.replay()
        # Through `data`, because a kernel's write does not change a tensor's version either.
        self._back.copy_to({k: inputs[k].data for k in self._written})
        known = [*inputs, *self.lent, *map(torch.empty_like, self._copies)]
        inputs.clear()
        self._out.copy_to(known)
        known += [view(known[base]) for base, view in self._views]
        results = self._numbers.copy()
        for k, place in self._picks:
            results[k] = known[place]
        return results


class _Copies:
    """Between tensors of the graph and those of a list, in as few launches as torch allows."""

    def __init__(self, own: dict[int, Tensor]) -> None:
        groups = defaultdict(list)
        for k, x in own.items():
            is_simple = x.dtype in _BATCHED and is_on_gpu(x) and span(x) == x.numel()
            groups[x.dtype if is_simple else k].append(k)
        self._groups = [(places, [own[k] for k in places]) for places in groups.values()]

    def fill_from(self, tensors: Sequence[Tensor]) -> None:
        for places, own in self._groups:
            _copy(own, [tensors[k] for k in places])

    def copy_to(self, tensors: Sequence[Tensor] | dict[int, Tensor]) -> None:
        for places, own in self._groups:
            _copy([tensors[k] for k in places], own)


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if len(targets) > 1:
        torch_private.copy_each(targets, sources)
    elif 0 in (strides := targets[0].stride()):
        once = tuple(slice(None if stride else 1) for stride in strides)
        targets[0][once] = sources[0][once]
    else:
        targets[0].copy_(sources[0])


def _over(storage: Any, dtype: torch.dtype, *layout: Any) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)


def _borrowed(x: Tensor) -> Tensor:
    """The same memory, under a storage of its own that does not keep that memory allocated."""
    with torch.inference_mode(False):  # Or no later call outside that mode could write to it.
        storage = torch_private.storage_at(x.untyped_storage())
        return _over(storage, x.dtype, x.storage_offset(), x.shape, x.stride())


def _all_of(x: Tensor) -> Tensor:
    storage = x.untyped_storage()
    return _over(storage, torch.uint8 if storage.nbytes() % x.itemsize else x.dtype)


def _viewer(x: Tensor, base: Tensor) -> Callable[[Tensor], Tensor]:
    """Gives what `x` is of `base`, of any tensor that is laid out like `base`."""
    shape, strides, dtype = x.shape, x.stride(), x.dtype
    distance = x.storage_offset() * x.itemsize - base.storage_offset() * base.itemsize
    if dtype == base.dtype:
        return lambda new: reinterpret(new, shape, strides, distance // dtype.itemsize)

    def retyped(new: Tensor) -> Tensor:
        offset = (new.storage_offset() * new.itemsize + distance) // dtype.itemsize
        return _over(new.untyped_storage(), dtype, offset, shape, strides)

    return retyped


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, because a pool's memory is reused only on the stream that asked for it."""
    return torch.cuda.Stream(device)


@contextmanager
def _capturing(graph: Any, device: torch.device, neighbour: Any) -> Iterator[None]:
    pool = None if neighbour is None else neighbour.pool()
    recording = torch.cuda.graph(graph, pool, _side_stream(device), "thread_local")
    infers, collects, refusal = torch.is_inference_mode_enabled(), gc.isenabled(), None
    gc.disable()  # A graph that is destroyed meanwhile would spoil the capture.
    # cuBLAS then takes its workspace from this graph's pool, and no other graph is given it.
    torch_private.drop_cublas_workspaces()
    try:
        # The stream is named so that it is restored even if the capture cannot be ended. The
        # generator's state is made as a capture begins, and must not be an inference tensor.
        own = torch.cuda.stream(torch.cuda.current_stream(device))
        with own, torch.inference_mode(False), recording:
            try:
                with torch.inference_mode(infers), torch.no_grad():
                    yield
            except RuntimeError as error:
                # Not the error itself, whose traceback would keep the graph's memory.
                refusal = str(error).partition("\n")[0]
                lacks_memory = isinstance(error, torch.OutOfMemoryError)
    except RuntimeError as error:
        # Torch does not undo a capture that CUDA has rejected, so it is not safe to go on.
        raise TorchfuseError(
            f"capturing a CUDA graph failed: {refusal or error}. Leave out "
            'mode="reduce-overhead", or tag the custom op at fault torch.Tag.cudagraph_unsafe'
        ) from error
    finally:
        torch_private.drop_cublas_workspaces()
        if collects:
            gc.enable()
    if refusal is not None:
        raise UncapturableError(refusal, may_pass=lacks_memory)
