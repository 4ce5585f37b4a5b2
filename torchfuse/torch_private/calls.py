"""What surrounds a running call: the profiler, tracers, hooks and streams."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
profiler_range: Callable[[str], Any] = torch._C._profiler._RecordFunctionFast


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def is_profiling_source() -> str:
    """Python source that tells whether the profiler is on, given `profiler` for its module."""
    return "profiler._is_profiler_enabled"


def is_intercepted() -> bool:
    """Whether a dispatch mode or a tracer expects to see each op, as it cannot see a kernel."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def is_fx_tracing() -> bool:
    return torch.fx._symbolic_trace.is_fx_symbolic_tracing()


def in_forward_mode_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def current_stream_handle(device_index: int) -> int:
    """The raw CUDA or HIP stream that is current for the device on this thread."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def external_object(index: int) -> Any:
    """A stream or event of the compiled call that is running."""
    return get_external_object_by_index(index)


def drop_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def keep_gpu_busy(device: torch.device) -> None:
    """Queues about 0.1 ms of idling on its current stream."""
    with torch.cuda.device(device):
        torch.cuda._sleep(200_000)
