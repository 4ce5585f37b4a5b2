import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from torchfuse.errors import TorchfuseError
from torchfuse.options import Options
from torchfuse.runtime import driver
from torchfuse.runtime.cache import KernelCache
from torchfuse.runtime.cpp import load_library
from torchfuse.runtime.rtc import compile_gpu
from torchfuse.targets import parse_target, target_of

TARGETS = {"cuda": parse_target("cuda:sm_90"), "hip": parse_target("hip:gfx942")}
IMAGE = b"kernels: scale shift"
STREAM = 0x5000_0000_0000
LOAD_CALLS = {
    "cuda": ["cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxGetDevice",
             "cuCtxGetCurrent", "cuCtxSetCurrent", "cuThreadExchangeStreamCaptureMode",
             "cuLibraryLoadData", "cuLibraryGetKernel", "cuKernelGetFunction"],
    "hip": ["hipInit", "hipGetDevice", "hipSetDevice", "hipThreadExchangeStreamCaptureMode",
            "hipModuleLoadData", "hipModuleGetFunction"],
}  # fmt: skip
LAUNCH_CALLS = {
    "cuda": ["cuCtxGetDevice", "cuLaunchKernel"],
    "hip": ["hipGetDevice", "hipModuleLaunchKernel"],
}


@dataclass
class MockGpu:
    library: ctypes.CDLL
    dialect: str

    def load(self, index=1, names=("scale", "shift"), image=IMAGE):
        return driver.load(image, names, TARGETS[self.dialect], torch.device("cuda", index))

    def launches(self):
        records = map(self.library.mock_launch, range(self.library.mock_launch_count()))
        return [(name, *map(int, rest)) for name, *rest in (r.decode().split() for r in records)]

    def thread_state(self):
        return self.library[f"mock_{self.dialect}_device"](), self.library.mock_capture_mode()


def record(name, device, grid, block, *arguments, stream=None):
    stream = STREAM + device if stream is None else stream
    return (name, device, stream, grid, 1, 1, block, 1, 1, 0, *arguments)


def pack(*arguments):
    return struct.pack(f"{len(arguments)}Q", *arguments)


@pytest.fixture(params=TARGETS)
def dialect(request):
    driver._device.cache_clear()
    yield request.param
    driver._device.cache_clear()


@pytest.fixture
def gpu(dialect, monkeypatch):
    source = Path(__file__).with_name("mock_driver.cpp").read_text()
    library = load_library(source, [], KernelCache(Options.resolve({}).cache_path))
    library.mock_launch.restype = ctypes.c_char_p
    library.mock_reset()
    # The loader knows a loaded library by its path, even once the file is gone.
    monkeypatch.setattr(driver, "loaded_library", lambda name: library._name)
    monkeypatch.setattr(driver, "current_stream_handle", lambda index: STREAM + index)
    return MockGpu(library, dialect)


@pytest.mark.parametrize("bound", [None, 0, 1], ids=["unbound", "other device", "same device"])
def test_launches_on_its_device_and_leaves_the_thread_as_found(gpu, bound):
    if bound is not None:
        gpu.library.mock_bind(bound)
    before = gpu.thread_state()
    kernels = gpu.load()
    assert gpu.thread_state() == before
    kernels["scale"](7, 256, pack(0, 2**64 - 1, 2**40))
    kernels["shift"](1, 32, pack(5))
    assert gpu.thread_state() == before
    assert gpu.launches() == [
        record("scale", 1, 7, 256, 0, 2**64 - 1, 2**40),
        record("shift", 1, 1, 32, 5),
    ]


@pytest.mark.parametrize("dialect", ["cuda"], indirect=True)
def test_a_green_context_stays_current_for_its_own_device(gpu):
    primary_1, green_0, green_1 = 1, 2, 3
    gpu.library.mock_bind_green(1)
    scale = gpu.load()["scale"]
    for device, current, used in [(1, green_1, green_1), (0, green_0, primary_1)]:
        gpu.library.mock_bind_green(device)
        scale(1, 64, pack(1))
        assert (gpu.library.mock_context(), gpu.library.mock_launch_context()) == (current, used)
    gpu.library.mock_bind(1)
    scale(1, 64, pack(1))
    assert gpu.library.mock_launch_context() == primary_1


def test_each_launch_takes_the_current_stream(gpu, monkeypatch):
    streams = [0, STREAM + 8]
    monkeypatch.setattr(driver, "current_stream_handle", lambda index: streams.pop(0))
    scale = gpu.load()["scale"]
    scale(1, 64, pack(1))
    scale(1, 64, pack(1))
    assert gpu.launches() == [record("scale", 1, 1, 64, 1, stream=s) for s in (0, STREAM + 8)]


def test_a_device_without_an_index_is_the_current_one(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    gpu.load(index=None)["scale"](1, 64, pack(1))
    assert gpu.launches() == [record("scale", 1, 1, 64, 1)]


def test_threads_keep_their_own_arguments(gpu):
    kernels = [gpu.load(index)["scale"] for index in (0, 1)]
    jobs = [(n % 2, n + 1, 64, *[n] * (1 + n % 5)) for n in range(2000)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda job: kernels[job[0]](job[1], job[2], pack(*job[3:])), jobs))
    assert sorted(gpu.launches()) == sorted(record("scale", *job) for job in jobs)


def test_loads_during_a_graph_capture(gpu):
    gpu.library.mock_begin_capture()
    gpu.load()["scale"](1, 64, pack(1))
    assert gpu.launches() == [record("scale", 1, 1, 64, 1)]
    assert gpu.library.mock_capture_mode() == 0


def test_a_binary_is_loaded_once_per_device(gpu):
    for index in (0, 1, 0, 1):
        gpu.load(index)
    assert gpu.library.mock_modules_loaded() == 2


def test_each_failure_to_load_is_named(gpu):
    before = gpu.thread_state()
    for call in LOAD_CALLS[gpu.dialect]:
        gpu.library.mock_fail(call.encode(), 2)
        with pytest.raises(TorchfuseError, match=rf"^{call}\(.*GPU 1 with MOCK_ERROR \(2\)"):
            gpu.load()
        assert gpu.thread_state() == before


@pytest.mark.parametrize("bound", [0, 1])
def test_each_failure_to_launch_is_named(gpu, bound):
    gpu.library.mock_bind(bound)
    scale = gpu.load()["scale"]
    for call in LAUNCH_CALLS[gpu.dialect]:
        gpu.library.mock_fail(call.encode(), 700)
        with pytest.raises(TorchfuseError, match=rf"^{call}\(scale\).*MOCK_ERROR \(700\)"):
            scale(1, 64, pack(1))
        assert gpu.thread_state() == (bound, 0)


def test_a_status_without_a_name_keeps_its_number(gpu):
    gpu.library.mock_fail(LOAD_CALLS[gpu.dialect][0].encode(), 12345)
    with pytest.raises(TorchfuseError, match=r"unknown error \(12345\)"):
        gpu.load()


def test_a_missing_kernel_is_named(gpu):
    with pytest.raises(TorchfuseError, match=r"Get(Kernel|Function)\(rotate\)"):
        gpu.load(names=["rotate"])


def test_grid_limits(gpu):
    scale = gpu.load()["scale"]
    most = {"cuda": 2**31 - 1, "hip": 2**22 - 1}[gpu.dialect]
    scale(0, 1024, pack(1))
    scale(most, 1024, pack(1))
    for grid, block in [(most + 1, 1024), (2**31, 1), (2**32 + 1, 1)]:
        with pytest.raises(TorchfuseError, match="too many"):
            scale(grid, block, pack(1))
    assert gpu.launches() == [record("scale", 1, most, 1024, 1)]


def test_a_missing_driver_is_an_error(dialect, monkeypatch, tmp_path):
    monkeypatch.setattr(driver, "loaded_library", lambda name: str(tmp_path / name))
    with pytest.raises(TorchfuseError, match="cannot load the GPU driver"):
        driver.load(IMAGE, ["scale"], TARGETS[dialect], torch.device("cuda", 0))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_hardware_from_a_new_thread_and_inside_a_capture():
    source = 'extern "C" __global__ void add(long long* x, long long n) { x[threadIdx.x] += %s; }'
    x = torch.zeros(64, dtype=torch.int64, device="cuda")
    target = target_of(x.device)

    def load_and_launch(term):
        code = compile_gpu(source % term, target).code
        driver.load(code, ["add"], target, x.device)["add"](1, 64, pack(x.data_ptr(), 2**40))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(load_and_launch, "n").result()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        load_and_launch("2 * n")
    graph.replay()
    graph.replay()
    assert x.tolist() == [5 * 2**40] * 64
