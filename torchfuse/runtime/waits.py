"""Finds whether a run makes the host wait for the GPU, which would spoil a capture of it."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchfuse.runtime.capture import LoadedProgram

_WAITED = "called a synchronizing CUDA operation"


def watching_for_waits(run: LoadedProgram, inputs: Sequence[Any]) -> tuple[Any, bool]:
    """Runs the program as usual, and tells whether an op waited for the GPU."""
    results, waiting = [], set()
    before, show = torch.cuda.get_sync_debug_mode(), warnings.showwarning

    def hear(message: Warning | str, *details: Any, **more: Any) -> None:
        if is_wait := _WAITED in str(message):
            waiting.add(threading.get_ident())
        if before or not is_wait:
            show(message, *details, **more)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        warnings.filterwarnings("always", _WAITED)
        warnings.showwarning = hear  # type: ignore[assignment]
        # The mode is the whole process's. If it raised, it would do so in other threads too.
        torch.cuda.set_sync_debug_mode(before or "warn")
        try:
            _WithWarnings.apply(lambda: results.append(run(list(inputs))))
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return results[0], threading.get_ident() in waiting


class _WithWarnings(torch.autograd.Function):
    """An op of `torch.ops` only prints its warnings. Under `apply` they become Python's."""

    @staticmethod
    def forward(_: Any, call: Callable[[], None]) -> None:
        call()
