"""The counter, on small kernels whose answers NVIDIA's programming guide gives."""

import ctypes
import struct

import pytest
import torch

from tools.ptx import hooks, libcuda
from torchfuse.runtime import driver, rtc
from torchfuse.targets import parse_target

TARGET = parse_target("cuda:sm_90")
MAX_DYNAMIC_SHARED_SIZE_BYTES, INVALID_VALUE = 8, 1

# Each kernel has floats at `x`, two numbers `a` and `b`, and its thread's number `t`.
KERNELS = {
    "strided": "x[OUT + t] = x[t * a + b];",
    "wide": "((float4*)x)[OUT / 4 + t] = ((float4*)x)[t * a + b];",
    # Lanes skip different turns, and the inner loop is the longer the higher the lane.
    "ragged": """
        float sum = 0;
        _Pragma("unroll 1") for (int row = 0; row < a; ++row) {
          if ((row + t / 8) % 2) continue;
          _Pragma("unroll 1") for (int k = 0; k <= t / 8; ++k) sum += x[row * 1024 + k * 32];
        }
        x[OUT + t] = sum;""",
    "called": "float sum = t < 16 ? fetch(x) : 0; x[OUT + t] = sum + fetch(x + 64);",
    **{
        f"banks_{width}": f"""
            __shared__ {kind} slots[1024];
            slots[t] = (({kind}*)x)[t];
            __syncthreads();
            (({kind}*)x)[OUT / 4 + t] = slots[t / b * a];"""
        for width, kind in [(2, "short"), (4, "float"), (8, "double"), (16, "float4")]
    },
    "tile": """
        __shared__ float tile[32 * 33];
        tile[t / 32 * a + t % 32] = x[t];
        __syncthreads();
        x[OUT + t] = tile[t % 32 * a + t / 32];""",
    # `a` sweeps over the block's own row, each with the weights that all blocks share.
    "sweeps": """
        float sum = 0;
        _Pragma("unroll 1") for (int sweep = 0; sweep < a; ++sweep) {
          sum += x[(blockIdx.x + 1) * 32 + t] * x[t];
          __syncthreads();
        }
        x[OUT + blockIdx.x * 32 + t] = sum;""",
    "revisit": "if (x[blockIdx.x % a * 8192 + t * 8] == -1) x[0] = 0;",
    "batched": """
        float4 held[4];
        for (int k = 0; k < 4; ++k) held[k] = ((float4*)x)[k * 32 + t];
        for (int k = 0; k < 4; ++k) ((float4*)x)[OUT / 4 + k * 32 + t] = held[k];""",
    "chased": "x[OUT + t] = x[(int)x[(int)x[t]]];",
    "spilled": """
        float held[96];
        _Pragma("unroll") for (int k = 0; k < 96; ++k) held[k] = ((volatile float*)x)[k * 32 + t];
        _Pragma("unroll") for (int k = 0; k < 96; ++k) ((volatile float*)x)[k * 32 + t] = held[k];
    """,
    "dynamic": r"""
        extern __shared__ float4 row[];
        asm volatile("prefetch.global.L2 [%0];" :: "l"(x));
        row[4000 + t] = ((float4*)x)[t];
        __syncthreads();
        ((float4*)x)[OUT / 4 + t] = row[4031 - t];""",
}
OUT = 1 << 21
SOURCE = f"#define OUT {OUT}\n"
SOURCE += "__device__ __noinline__ float fetch(float* x) { return x[blockIdx.x]; }\n"
SOURCE += "\n".join(
    f'extern "C" __global__ void __launch_bounds__(1024, 1) {name}(float* x, int a, int b) '
    f"{{ const int t = threadIdx.x; {body} }}"
    for name, body in KERNELS.items()
)


@pytest.fixture(scope="module")
def kernels(nvrtc):
    with hooks.counting() as launches:
        code = rtc.compile_gpu(SOURCE, TARGET).code
        yield driver.load(code, list(KERNELS), TARGET, torch.device("cpu")), launches


@pytest.fixture
def count(kernels):
    def launch(name, a=1, b=0, blocks=1, threads=32):
        memory = torch.zeros(2 * OUT)
        kernels[0][name](blocks, threads, struct.pack("Qii", memory.data_ptr(), a, b))
        return kernels[1].pop()

    return launch


def only(launch, prefix):
    [site] = (each for each in launch.sites if each.name.startswith(prefix))
    return site.least, site.taken


@pytest.mark.parametrize(
    ("kernel", "stride", "offset", "needed", "sectors"),
    [
        pytest.param("strided", 1, 0, 128, 4, id="coalesced"),
        pytest.param("strided", -1, 31, 128, 4, id="reversed"),
        pytest.param("strided", 1, 1, 128, 5, id="misaligned"),
        pytest.param("strided", 2, 0, 128, 8, id="stride 2"),
        pytest.param("strided", 32, 0, 128, 32, id="stride 32"),
        pytest.param("strided", 0, 0, 4, 1, id="broadcast"),
        pytest.param("wide", 1, 0, 512, 16, id="16 bytes"),
        pytest.param("wide", 1, 1, 512, 17, id="16 bytes, misaligned"),
    ],
)
def test_sectors(count, kernel, stride, offset, needed, sectors):
    launch, width = count(kernel, stride, offset), 16 if kernel == "wide" else 4
    stored = 32 * width
    assert (launch.needed_bytes, launch.sector_bytes) == (needed + stored, 32 * sectors + stored)
    assert launch.loaded_bytes == {width: 32 * width}


def test_each_warp_makes_its_own_request(count):
    assert only(count("strided", 0, blocks=3, threads=80), "ld") == (9 * 4, 9 * 32)


def test_lanes_meet_by_the_turn_of_each_loop(count):
    # An even row takes three requests and an odd one four. Each is a broadcast.
    assert only(count("ragged", 4), "ld") == (14 * 4, 14 * 32)


def test_lanes_meet_by_the_call(count):
    assert only(count("called"), "ld") == (2 * 4, 2 * 32)


@pytest.mark.parametrize(
    ("width", "stride", "sharing", "least", "passes"),
    [
        pytest.param(4, 1, 1, 1, 1, id="one word a lane"),
        pytest.param(4, 2, 1, 1, 2, id="2-way"),
        pytest.param(4, 3, 1, 1, 1, id="odd stride"),
        pytest.param(4, 32, 1, 1, 32, id="32-way"),
        pytest.param(4, 0, 1, 1, 1, id="broadcast"),
        pytest.param(4, 32, 16, 1, 2, id="two broadcasts from one bank"),
        pytest.param(2, 1, 1, 1, 1, id="halves of a word"),
        pytest.param(8, 1, 1, 2, 2, id="half warps"),
        pytest.param(8, 2, 1, 2, 4, id="half warps, 2-way"),
        pytest.param(8, 0, 1, 1, 1, id="8 bytes, broadcast"),
        pytest.param(16, 1, 1, 4, 4, id="quarter warps"),
        pytest.param(16, 3, 1, 4, 4, id="quarter warps, odd stride"),
        pytest.param(16, 8, 1, 4, 32, id="quarter warps, 8-way"),
        pytest.param(16, 0, 1, 2, 2, id="16 bytes, broadcast"),
    ],
)
def test_banks(count, width, stride, sharing, least, passes):
    launch, stored = count(f"banks_{width}", stride, sharing), max(1, width // 4)
    assert (launch.shared_requests, launch.shared_passes) == (least + stored, passes + stored)
    assert launch.shared_bytes == 1024 * width


@pytest.mark.parametrize(("pitch", "passes"), [(32, 32 + 32 * 32), (33, 64)])
def test_padding_spreads_a_column_over_the_banks(count, pitch, passes):
    launch = count("tile", pitch, threads=1024)
    assert (launch.shared_requests, launch.shared_passes) == (64, passes)


@pytest.mark.parametrize("sweeps", [1, 3])
def test_a_row_moves_for_each_sweep_and_shared_weights_once(count, sweeps):
    assert count("sweeps", sweeps, blocks=10).memory_bytes == 128 * (10 * sweeps + 1 + 10)


@pytest.mark.parametrize(("tiles", "times"), [(100, 1), (200, 2)])
def test_only_what_is_within_reach_stays_in_the_cache(count, tiles, times):
    launch = count("revisit", tiles, blocks=2 * tiles, threads=1024)
    assert launch.memory_bytes == times * tiles * 32768


def test_bytes_in_flight(count):
    assert count("batched").thread_bytes_in_flight == 64
    assert count("chased").thread_bytes_in_flight == 4


def test_registers_and_spills_are_each_kernels_own(count):
    light, heavy = count("strided"), count("spilled")
    assert 0 < light.registers <= 16 and light.spill_bytes == 0
    assert heavy.registers == 64 and heavy.spill_bytes >= 4 * (96 - 64)


def test_dynamic_shared_memory_has_the_size_that_was_asked_for(kernels):
    cuda, memory = ctypes.CDLL(libcuda.path()), torch.arange(2.0 * OUT)
    [address] = (at for at, (name, _) in libcuda._kernels.items() if name == "dynamic")
    function, copied = ctypes.c_void_p(address), memory[OUT : OUT + 128].view(32, 4)

    def launch(shared_bytes):
        packed = struct.pack("Qii", memory.data_ptr(), 0, 0)
        extra = ctypes.byref(driver._Extra(1, packed, 2, driver._size(len(packed)), 0))
        with driver._device("cuda", 0)._bound():
            return cuda.cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, shared_bytes, None, None, extra)

    assert launch(64512) == INVALID_VALUE
    assert cuda.cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED_SIZE_BYTES, 228 << 10)
    assert cuda.cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED_SIZE_BYTES, 64512) == 0
    assert launch(64513) == INVALID_VALUE
    assert launch(64511) == 700  # The last thread's copy ends outside.
    assert launch(64512) == 0 and torch.equal(copied, memory[:128].view(32, 4).flip(0))
    counts = kernels[1].pop()
    assert (counts.shared_bytes, counts.thread_bytes_in_flight) == (64512, 16)
    assert (counts.sector_bytes, counts.shared_passes) == (1024, 8)
