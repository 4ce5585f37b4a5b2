"""Measure this machine's float32 FMA peak and its read bandwidth, on all of torch's threads."""

import ctypes
from functools import partial
from pathlib import Path

import torch

from benchmarks import measure, results
from torchfuse.options import Options
from torchfuse.runtime import cpp
from torchfuse.runtime.cache import KernelCache
from torchfuse.targets import parse_target

_ASSUMED_CACHE_BYTES = 64 << 20
_CHAINS = 12  # enough to hide an FMA's latency on x86, and they fit in 16 registers
_STEPS = 2_000_000
_TRIES = 20

_PROBES = """
typedef float Vector __attribute__((vector_size(VECTOR_BYTES), aligned(4)));

extern "C" float multiply_add(long steps, float factor, int threads) {
  float total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
  {
    const Vector scale = Vector{} + factor;
    Vector chains[CHAINS];
#pragma GCC unroll 32
    for (int k = 0; k < CHAINS; ++k) chains[k] = scale + float(k);
    for (long step = 0; step < steps; ++step)
#pragma GCC unroll 32
      for (int k = 0; k < CHAINS; ++k) chains[k] = chains[k] * scale + scale;
#pragma GCC unroll 32
    for (int k = 1; k < CHAINS; ++k) chains[0] += chains[k];
    for (unsigned lane = 0; lane < VECTOR_BYTES / 4; ++lane) total += chains[0][lane];
  }
  return total;
}

// Each thread reads four streams, as a product reads several rows of a weight at once.
extern "C" float read_memory(const Vector* data, long bytes, int threads) {
  const long length = bytes / VECTOR_BYTES / 4 / threads;
  float total = 0;
#pragma omp parallel for num_threads(threads) reduction(+ : total)
  for (int thread = 0; thread < threads; ++thread) {
    const Vector* from = data + 4 * length * thread;
    Vector sum = {};
    for (long i = 0; i < length; ++i)
      sum += (from[i] + from[length + i]) + (from[2 * length + i] + from[3 * length + i]);
    for (unsigned lane = 0; lane < VECTOR_BYTES / 4; ++lane) total += sum[lane];
  }
  return total;
}
"""


def bytes_beyond_cache() -> int:
    """So many that, read in a cycle, next to none of them are found in the last-level cache."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    cache_bytes = (int(path.read_text().strip().removesuffix("K")) << 10 for path in sizes)
    return 4 * max(cache_bytes, default=_ASSUMED_CACHE_BYTES)


def describe() -> str:
    target, threads = parse_target("cpu"), torch.get_num_threads()
    flags = ["-O2", "-fopenmp", "-ffp-contract=fast", *target.flags]
    flags += [f"-DVECTOR_BYTES={target.vector_bytes}", f"-DCHAINS={_CHAINS}"]
    probes = cpp.load_library(_PROBES, flags, KernelCache(Options.resolve({}).cache_path))

    multiply_add = partial(probes.multiply_add, ctypes.c_long(_STEPS), ctypes.c_float(0.5), threads)
    flops = 2 * _STEPS * _CHAINS * (target.vector_bytes // 4) * threads
    data = torch.ones(2 * bytes_beyond_cache() // 4)
    address = ctypes.c_void_p(data.data_ptr())
    read = partial(probes.read_memory, address, ctypes.c_long(data.nbytes), threads)
    return (
        f"float32 FMA peak {flops / _least_seconds(multiply_add) / 1e9:.0f} GFLOPS, "
        f"read bandwidth {data.nbytes / _least_seconds(read) / 1e9:.1f} GB/s"
    )


def _least_seconds(call: measure.Call) -> float:
    return min(measure.wall_clock(call, 1) for _ in range(_TRIES))


if __name__ == "__main__":
    print(f"{results.machine('cpu')}: {describe()}")
