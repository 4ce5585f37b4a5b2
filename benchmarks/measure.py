"""Timing, memory and correctness checks that the benchmarks share."""

import ctypes
import math
import platform
import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]
Clock = Callable[[Call, int], float]  # the seconds that so many calls take

TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}

_SAMPLE_SECONDS = 0.002  # short, so that most samples escape other processes
_LEAST_SAMPLES = 5
_QUIET_SHARE = 0.05
_PATIENCE = 3
_HEAD_START_CYCLES = 10_000_000
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_FREE_OPS = {"_unsafe_view", "detach_", "empty_like", "new_empty", "new_empty_strided", "resize_"}

# acc_events spares a warning from torch 2.11.
_cpu_profile = partial(profile, activities=[ProfilerActivity.CPU], acc_events=True)


class CheckError(Exception):
    """A result that must not be timed."""


def keep_freed_memory() -> None:
    """Raise glibc's trim and mmap thresholds, or page faults in fresh outputs swamp the timings."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_MMAP_MAX, 0)


def wall_clock(call: Call, count: int) -> float:
    _wait_for_gpu()
    start = time.perf_counter()
    for _ in range(count):
        call()
    _wait_for_gpu()
    return time.perf_counter() - start


def gpu_clock(call: Call, count: int) -> float:
    """Time on the GPU alone: it idles first, while Python queues the launches."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(_HEAD_START_CYCLES)
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def median_times(
    calls: Mapping[str, Call], seconds: float, clock: Clock = wall_clock, warm_caches: bool = True
) -> tuple[dict[str, float], bool]:
    """Seconds per call of each side, and whether other processes disturbed those figures.

    The sides take turns, so that drift reaches all alike. Their order is shuffled, because what a
    side leaves in the caches can slow the next by a quarter. A sample in which a thread had to wait
    for a core is dropped, and timing goes on for longer if that leaves too few.
    """
    counts = {
        side: math.ceil(_SAMPLE_SECONDS / min(wall_clock(call, 1), wall_clock(call, 1)))
        for side, call in calls.items()
    }
    every: dict[str, list[float]] = {side: [] for side in calls}
    quiet: dict[str, list[float]] = {side: [] for side in calls}
    order, shuffle = list(calls), random.Random(0).shuffle
    start = time.perf_counter()
    while True:
        for side in order:
            waited, began = _seconds_waiting_for_a_core(), time.perf_counter()
            if warm_caches:
                calls[side]()
            every[side].append(clock(calls[side], counts[side]) / counts[side])
            allowed = _QUIET_SHARE * (time.perf_counter() - began)
            if _seconds_waiting_for_a_core() - waited <= allowed:
                quiet[side].append(every[side][-1])
        shuffle(order)

        elapsed = time.perf_counter() - start
        for samples, least_seconds in ((quiet, seconds), (every, _PATIENCE * seconds)):
            if elapsed >= least_seconds and min(map(len, samples.values())) >= _LEAST_SAMPLES:
                return {side: statistics.median(samples[side]) for side in calls}, samples is every


def _seconds_waiting_for_a_core() -> float:
    """Summed over this process's threads; zero where the system does not say."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has just ended
            nanoseconds += int(path.read_text().split()[1])
    return nanoseconds / 1e9


def peak_bytes(call: Call, device: str) -> int:
    """The most tensor memory that one call holds at once, its results included."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with _cpu_profile(profile_memory=True) as trace:
        call()
    events = sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return max(accumulate(changes, initial=0))


def check_close(side: str, got: Iterable[Tensor], want: Iterable[Tensor], tolerance: float) -> None:
    for position, (actual, expected) in enumerate(zip(got, want, strict=True)):
        if actual.shape != expected.shape:
            raise CheckError(f"{side}: result {position} has the shape {tuple(actual.shape)}")
        difference = actual.detach().float() - expected.detach()
        error = float(difference.norm() / expected.detach().norm())
        if not error <= tolerance:
            raise CheckError(f"{side}: result {position} has a relative error of {error:.1e}")


def kernels_and_fallbacks(call: Call, need_kernel: bool = True) -> tuple[int, list[str]]:
    """How many torchfuse kernels a call runs, and which ATen ops still touch tensor data."""
    with _cpu_profile(record_shapes=True) as trace:
        call()
    events = trace.profiler.kineto_results.events()
    kernels = sum(event.name().startswith("torchfuse::") for event in events)
    if need_kernel and not kernels:
        raise CheckError("torchfuse ran no generated kernel")
    ops = {
        event.name().removeprefix("aten::")
        for event in events
        if event.name().startswith("aten::")
        and (any(event.shapes()) or "TensorList" in event.dtypes())
    }
    return kernels, sorted(op for op in ops - _FREE_OPS if not _is_view(op))


def _is_view(op: str) -> bool:
    packet = getattr(torch.ops.aten, op)
    return any(getattr(packet, overload).is_view for overload in packet.overloads())
