"""`mode="reduce-overhead"`. Tests marked `gpu` use real graphs where there is a GPU."""

import copy
import gc
import logging
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import fake_gpu
import fake_graphs
import pytest
import torch
import torch.nn.functional as F
from harness import FOR_THREADS, HAS_GPU, assert_same, compiled, device_of, with_gradients
from torch import nn
from torch.profiler import ProfilerActivity
from torch.utils.checkpoint import checkpoint

from torchfuse import pipeline, reuse
from torchfuse.errors import TorchfuseError
from torchfuse.frontend.passes import random as passes
from torchfuse.host.capturable import obstacles
from torchfuse.runtime import capture, replay, waits

DEVICE = device_of("gpu")
randn = partial(torch.randn, device=DEVICE)


@pytest.fixture
def stand_in(monkeypatch):
    if HAS_GPU:
        pytest.skip("the stand-in is for machines without a GPU")
    monkeypatch.setenv("TORCHFUSE_EMULATE", "1")
    return fake_graphs.Gpu(monkeypatch)


@pytest.fixture
def gpu(request, monkeypatch):
    """Counts captures and replays."""
    if not HAS_GPU:
        return request.getfixturevalue("stand_in")
    counts = SimpleNamespace(captures=0, replays=0, graphs=weakref.WeakSet())

    class Counted(torch.cuda.CUDAGraph):
        def capture_end(self):
            counts.captures += 1
            counts.graphs.add(self)
            super().capture_end()

        def replay(self):
            counts.replays += 1
            super().replay()

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Counted)
    return counts


@pytest.fixture
def told():
    """What the log has said so far."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logs = [pipeline.log, replay.log]
    for log in logs:
        log.addHandler(handler)
        log.setLevel(logging.INFO)
    yield lambda: "\n".join(lines)
    for log in logs:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)


def loaded(devices, function, inputs):
    """The program for a real GPU, with no wrapper of torch's around it."""
    return fake_gpu.emulated(fake_gpu.program_on(devices, function, inputs, True, emulate=False))


def replayed(function, dynamic=False, fullgraph=True):
    torch.compiler.reset()
    settings = {"mode": "reduce-overhead", "fullgraph": fullgraph, "dynamic": dynamic}
    return torch.compile(function, backend="torchfuse", **settings)


def agree(function, run, calls):
    """Compares only after the last call, so an earlier result must have stayed as it was."""
    theirs = copy.deepcopy(calls)
    got = [run(*inputs) for inputs in calls]
    assert_same((got, calls), ([function(*inputs) for inputs in theirs], theirs), scale=4)


def block(x):
    return (x.sin().softmax(-1) @ x.T).sort().values * 2


@pytest.mark.gpu
def test_the_third_call_is_replayed_and_results_stay_valid(gpu):
    run = replayed(block)
    agree(block, run, [[randn(12, 40)] for _ in range(5)])
    assert (gpu.captures, gpu.replays) == (1, 3)
    with torch.profiler.profile(activities=[ProfilerActivity.CPU], acc_events=True) as trace:
        run(randn(12, 40))
    names = {each.name for each in trace.events() if each.name.startswith("torchfuse::")}
    assert names == {"torchfuse::replay"}


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.project = nn.Embedding(20, 16), nn.Linear(16, 20)
        self.register_buffer("position", torch.zeros(1, dtype=torch.int64))

    def forward(self, token, cache):
        x = self.embed(token)
        cache.index_copy_(0, self.position, x)
        self.position += 1
        return self.project((x @ cache.T).softmax(-1) @ cache)


@pytest.mark.gpu
def test_parameters_and_caches_are_used_in_place_and_checked_by_address(gpu, monkeypatch):
    ours = Decoder().to(DEVICE)
    theirs, run = copy.deepcopy(ours), replayed(ours)
    caches = [torch.zeros(30, 16, device=DEVICE) for _ in range(2)]
    copied, copy_all = [], capture._copy
    monkeypatch.setattr(capture, "_copy", lambda *a: copied.extend(a[0]) or copy_all(*a))

    def decode(mode):
        for k in range(4):
            token = torch.tensor([k], device=DEVICE)
            with mode():
                assert_same(run(token, caches[0]), theirs(token, caches[1]))
        assert_same((caches[0], ours.position), (caches[1], theirs.position))

    decode(torch.no_grad)
    assert [x.numel() for x in copied] == [1, 20] * 2  # The token and the logits.
    for model in (ours, theirs):
        model.project.weight.data.mul_(2)
    decode(torch.no_grad)
    assert (gpu.captures, gpu.replays) == (1, 6)
    old = ours.project.weight.data  # Held, so that the new one has another address.
    for model in (ours, theirs):
        model.project.weight.data = old + 1
    decode(torch.no_grad)
    assert (gpu.captures, gpu.replays) == (2, 8)
    freed = weakref.ref(caches[0].untyped_storage())
    caches[:] = [each.clone() for each in caches]
    assert freed() is None
    decode(torch.inference_mode)
    decode(torch.no_grad)


@pytest.mark.gpu
def test_a_written_input_that_keeps_moving_is_copied_in_and_back(gpu, told, monkeypatch):
    def scale_even(x, y):
        return x.mul_(2).sum() + y

    monkeypatch.setattr(replay, "MOST_CAPTURES", 4)
    whole = [randn(6, 10) for _ in range(10)]
    want = [x.clone() for x in whole]
    run, y = replayed(scale_even), randn(3)
    got = [run(x[:, ::2], y) for x in whole]
    assert_same((got, whole), ([scale_even(x[:, ::2], y) for x in want], want))
    assert (gpu.captures, gpu.replays) == (1, 3)
    assert "keep changing address" in told()


@pytest.mark.gpu
def test_layouts_and_aliases_are_those_of_a_run(gpu):
    def function(x, wide, flags, nothing):
        y = (x + wide).T
        return y, y[1:], y.view(torch.int32), x[2], x, ~flags, nothing * 2, x.sum().expand(4), 3

    def inputs(k):
        flags = torch.rand(7, device=DEVICE) > 0.5
        return randn(40)[k : k + 24].view(4, 6), randn(6).expand(4, 6), flags, randn(0, 3)

    run, calls = replayed(function), [inputs(k) for k in range(5)]
    results = [run(*each) for each in calls]
    assert gpu.replays == 3
    for given, got in zip(calls, results, strict=True):
        want = function(*given)
        assert_same(got[:2] + got[3:], want[:2] + want[3:])
        assert got[2].data_ptr() == got[0].data_ptr() == got[1].data_ptr() - 4
        assert got[3].data_ptr() == given[0][2].data_ptr() and got[4] is given[0]


def test_a_program_gives_its_inputs_and_their_views_back(stand_in):
    """AOTAutograd would hide a fault here, by making such results again."""

    def function(x):
        y = x + 1
        return x, x.narrow(0, 1, 7), x.view(torch.int16).narrow(0, 3, 9), y, y

    run = loaded(["cuda:0"], function, [torch.ones(8)])
    for k in range(4):
        x = torch.randn(20)[k : k + 8]
        got = run([x])
        assert_same(got, function(x))
        assert got[0] is x and got[3] is got[4]
        assert (got[1].data_ptr(), got[2].data_ptr()) == (x.data_ptr() + 4, x.data_ptr() + 6)
    assert stand_in.replays == 2


def test_an_input_that_is_read_beyond_its_elements_is_not_copied(gpu):
    def function(x):
        return x.as_strided((12,), (1,)).sort().values

    whole, run = randn(12), replayed(function)
    for _ in range(4):
        assert_same(run(whole.normal_()[:4]), whole.sort().values)
    assert gpu.replays == 2


@pytest.mark.gpu
def test_each_set_of_sizes_and_numbers_has_a_graph_up_to_a_limit(gpu, told, monkeypatch):
    def function(x, scale, shift):
        return (x * scale + shift).sum(0)

    monkeypatch.setattr(replay, "MOST_CAPTURES", 5)
    kinds = [(5, 0.5, 2), (9, 0.5, 2), (5, 0.25, 2), (5, 0.5, 3), (9, 0.25, 3)]
    calls = [[randn(rows, 8), *numbers] for rows, *numbers in kinds * 4 + [(7, 0.5, 2)] * 3]
    agree(function, replayed(function, dynamic=True), calls)
    assert (gpu.captures, gpu.replays) == (5, 10)
    assert "5 graphs have been captured already" in told()


def test_a_number_on_the_host_that_keeps_changing_is_never_built_in(stand_in, told, monkeypatch):
    monkeypatch.setattr(replay, "MOST_CAPTURES", 4)
    x, step = torch.randn(9), torch.zeros((), dtype=torch.float64)
    function = lambda x, step: (x * (step + 1),)
    run = loaded(["cuda:0", "cpu"], function, [x, step])
    for value in [*range(6), 7, 7, 7, 8]:
        assert_same(run([x, step.fill_(value)]), function(x, step))
    assert (stand_in.captures, stand_in.replays) == (1, 1)
    assert "keep changing" in told()


def mlp():
    return nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 8), nn.Tanh()).to(DEVICE)


def train(model, step, count):
    torch.manual_seed(1)
    optimizer, gradients = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(count):
        optimizer.zero_grad()
        step(randn(20, 8)).sum().backward()
        gradients.append([each.grad for each in model.parameters()])
        optimizer.step()
    return gradients


@pytest.mark.gpu
def test_training_replays_both_passes_and_copies_no_saved_tensor(gpu, monkeypatch):
    ours = mlp()
    theirs, run = copy.deepcopy(ours), replayed(ours)
    assert_same(train(ours, run, 7), train(theirs, theirs, 7), scale=10)
    assert (gpu.captures, gpu.replays) == (2, 5 + 2)
    copied, copy_all = [], capture._copy
    monkeypatch.setattr(capture, "_copy", lambda *a: copied.extend(a[0]) or copy_all(*a))
    assert_same(train(ours, run, 1), train(theirs, theirs, 1), scale=10)
    assert copied and 20 * 24 not in [x.numel() for x in copied]

    # Saved tensors of several calls are alive at once, and one call's are used twice.
    def tangled(model, call, x):
        y = call(x)
        first = torch.autograd.grad(y.sum(), model[0].weight, retain_graph=True)[0]
        return y + call(x + 1) * call(x * 2) + first.mean()

    got = train(ours, partial(tangled, ours, run), 5)
    assert_same(got, train(theirs, partial(tangled, theirs, theirs), 5), scale=40)


@pytest.mark.gpu
def test_another_graph_between_the_passes_leaves_saved_tensors_alone(gpu):
    def step(call, between, x):
        y = call(x)
        return y + between(torch.ones(20, 40, device=DEVICE)).sum()

    ours = mlp()
    theirs, run = copy.deepcopy(ours), replayed(ours)
    other = torch.compile(block, backend="torchfuse", mode="reduce-overhead")
    agree(block, other, [[randn(20, 40)] for _ in range(2)])
    got = train(ours, partial(step, run, other), 4)
    assert_same(got, train(theirs, partial(step, theirs, block), 4), scale=10)
    assert gpu.replays == 4 + 2


def test_layers_that_share_a_program_each_get_a_graph_and_share_a_pool(stand_in):
    ours = nn.Sequential(*(mlp() for _ in range(4)))
    theirs, run = copy.deepcopy(ours), replayed(lambda layer, x: layer(x))

    def layer_by_layer(x):
        for layer in ours:
            x = checkpoint(run, layer, x, use_reentrant=False)
        return x

    assert_same(train(ours, layer_by_layer, 5), train(theirs, theirs, 5), scale=10)
    launched = stand_in.direct_launches
    assert_same(train(ours, layer_by_layer, 1), train(theirs, theirs, 1), scale=10)
    assert stand_in.direct_launches == launched
    assert len({graph.memory for graph in stand_in.graphs}) == 1


@pytest.mark.gpu
def test_memory_does_not_grow_with_the_sizes_and_is_freed_with_the_program(gpu):
    def held():
        gc.collect()
        if not HAS_GPU:
            return gpu.pool_bytes()
        torch.cuda.empty_cache()
        segments = torch.cuda.memory_snapshot()
        return sum(each["total_size"] for each in segments if any(each["segment_pool_id"]))

    function = lambda x: x.sin() * 2
    run, width = replayed(function, dynamic=True), 12_000 if HAS_GPU else 32
    before = held()
    agree(function, run, [[randn(40, width)] for _ in range(3)])
    with_one = held()
    agree(function, run, [[randn(rows, width)] for rows in (39, 38, 37, 40) * 3])
    assert gpu.captures == 4 and held() == with_one > before
    del run
    torch.compiler.reset()
    assert held() < with_one and not gpu.graphs


def test_the_graphs_of_a_model_that_is_gone_are_dropped(gpu):
    run = replayed(lambda model, x: model(x))
    models = [mlp() for _ in range(3)]
    while models:
        train(models[-1], partial(run, models[-1]), 3)
        models.pop()
        gc.collect()
    assert gpu.captures == 3 and len(gpu.graphs) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("fuse_random", ["0", "1"])
def test_a_replay_has_the_random_numbers_of_a_run(gpu, monkeypatch, fuse_random):
    def function(x):
        return F.dropout(x.sin(), 0.5) + checkpoint(lambda y: y * torch.rand_like(y), x, **plain)

    def series(run):
        torch.manual_seed(3)
        return [with_gradients(run)(x) for _ in range(6)], randn(3), torch.randn(3)

    monkeypatch.setenv("TORCHFUSE_FUSE_RANDOM", fuse_random)
    plain, x = {"use_reentrant": False}, randn(6, 20, requires_grad=True)
    if fuse_random == "0":  # A checkpoint would then save the generator's state, in the graph.
        function = lambda x: F.dropout(x.sin(), 0.5) + x * torch.rand_like(x)
    elif not HAS_GPU:
        monkeypatch.setattr(passes, "draw_seed", fake_graphs.draw_seed)
    want = series(compiled(function, "gpu"))
    assert_same(series(replayed(function)), want)
    assert gpu.replays >= 4 and not torch.equal(want[0][-1][0], want[0][-2][0])


def test_a_bad_index_still_fails(stand_in):
    run, table = replayed(lambda table, index: table[index] * 2), randn(5, 8)
    for _ in range(3):
        run(table, torch.tensor([4]))
    with pytest.raises(RuntimeError, match="device-side assert"):
        run(table, torch.tensor([5]))


@pytest.mark.gpu
def test_a_call_in_the_users_own_capture_is_part_of_it(gpu):
    run, x, graph = replayed(block), randn(12, 40), torch.cuda.CUDAGraph()
    if not HAS_GPU:  # Dynamo would not run a compiled function under the stand-in's dispatch mode.
        program = loaded(["cuda:0"], lambda x: [block(x)], [x])
        run = lambda x: program([x])[0]
    for _ in range(3):
        run(x)
    replays = gpu.replays
    with torch.cuda.graph(graph):
        y = run(x)
    x.normal_()
    graph.replay()
    assert_same(y, block(x), scale=4)
    assert gpu.replays == replays + 1


@pytest.mark.gpu
def test_threads_take_turns_and_each_stream_has_its_own_graph(gpu):
    run, start = replayed(block, **FOR_THREADS), threading.Barrier(3)
    run(randn(12, 40))

    def work(stream, calls):
        if HAS_GPU:
            torch.cuda.set_stream(stream or torch.cuda.default_stream())
        else:
            gpu.here.stream = stream
        start.wait()
        agree(block, run, calls)

    # Drawn beforehand, since torch may refuse to draw while another thread captures.
    calls = [[[randn(12, 40)] for _ in range(12)] for _ in range(3)]
    assert calls[-1][-1][0].isfinite().all()  # And so they are ready for any stream.
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [0, 0, torch.cuda.Stream() if HAS_GPU else 1], calls))
    assert gpu.captures == 2
    assert HAS_GPU or len({graph.memory for graph in gpu.graphs}) == 2


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one(gpu):
    agree(block, replayed(block), [[torch.randn(12, 40, device="cuda:1")] for _ in range(4)])
    assert gpu.replays == 2 and torch.cuda.current_device() == 0


def test_a_program_from_the_cache_is_replayed_only_in_this_mode(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(reuse, "_LEAST_NODES", 0)
    traces, translate = [], reuse.program_of
    monkeypatch.setattr(reuse, "program_of", lambda *a: traces.append(a) or translate(*a))
    counts = []
    for make in (replayed, replayed, partial(compiled, target="gpu")):
        agree(block, make(block), [[randn(12, 40)] for _ in range(3)])
        counts.append((len(traces), gpu.replays))
    assert counts == [(1, 1), (1, 2), (2, 2)]


hook = SimpleNamespace(call=lambda: None)


@torch.library.custom_op("replay_tests::hooked", mutates_args=())
def hooked(x: torch.Tensor) -> torch.Tensor:
    hook.call()
    return x.clone()


@torch.library.custom_op("replay_tests::unsafe", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def unsafe(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


hooked.register_fake(torch.empty_like)
unsafe.register_fake(torch.empty_like)


@pytest.mark.gpu
def test_an_op_that_waits_for_the_gpu_is_found_before_any_capture(gpu, told, monkeypatch):
    monkeypatch.setattr(hook, "call", lambda: None if HAS_GPU else gpu.wait())
    function = lambda x: torch.linalg.svdvals(hooked(x)) * 2
    agree(function, replayed(function), [[randn(4, 4)] for _ in range(4)])
    assert gpu.captures == 0 and "an op waits for the GPU" in told()
    assert torch.cuda.get_sync_debug_mode() == 0


def test_the_warnings_of_atens_own_code_are_heard(stand_in, monkeypatch):
    """No CPU op waits for a GPU, so another warning from C++ stands for that one."""
    warning_op = lambda inputs: torch.ops.aten.std.correction(*inputs)
    with pytest.warns(UserWarning, match="degrees of freedom"):
        assert not waits.watching_for_waits(warning_op, [torch.ones(1)])[1]
    monkeypatch.setattr(waits, "_WAITED", "std")
    with ThreadPoolExecutor(1) as pool:
        elsewhere = lambda inputs: pool.submit(torch.std, *inputs).result()
        assert not waits.watching_for_waits(elsewhere, [torch.ones(1)])[1]
    assert waits.watching_for_waits(warning_op, [torch.ones(1)])[1]


def test_an_op_that_refuses_a_capture_and_one_that_spoils_it(stand_in, told, monkeypatch):
    def refuse():
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("not in a capture")

    def spoil():
        if stand_in.here.graph:
            stand_in.wait()

    function = lambda x: hooked(x) * 2
    monkeypatch.setattr(fake_graphs, "ENTERED", [torch.ops.replay_tests.hooked.default])
    monkeypatch.setattr(hook, "call", refuse)
    agree(function, replayed(function), [[randn(4)] for _ in range(4)])
    assert (stand_in.captures, stand_in.replays) == (1, 0) and "not in a capture" in told()
    monkeypatch.setattr(hook, "call", spoil)
    with pytest.raises(TorchfuseError, match="cudagraph_unsafe"):
        agree(function, replayed(function), [[randn(4)] for _ in range(2)])
    assert gc.isenabled()


@pytest.mark.parametrize(("shortages", "captures", "replays"), [(1, 2, 9), (2, 3, 4), (9, 3, 0)])
def test_a_capture_that_lacks_memory_is_tried_again_a_few_times(
    stand_in, told, monkeypatch, shortages, captures, replays
):
    def allocate(pool, x, like=fake_graphs.Pool.like):
        if stand_in.captures <= shortages:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return like(pool, x)

    monkeypatch.setattr(fake_graphs.Pool, "like", allocate)
    monkeypatch.setattr(replay, "PAUSES", (1, 3))
    function = lambda x: (x.sin(),)
    run = loaded(["cuda:0"], function, [torch.ones(8)])
    agree(function, lambda x: run([x]), [[torch.randn(8)] for _ in range(14)])
    assert (stand_in.captures, stand_in.replays) == (captures, replays)
    assert len(stand_in.graphs) == bool(replays) and "out of memory" in told()


def test_a_call_whose_results_are_too_large_is_watched_only_once(stand_in, monkeypatch):
    watched, watch = [], replay.watching_for_waits
    monkeypatch.setattr(replay, "watching_for_waits", lambda *a: watched.append(1) or watch(*a))
    monkeypatch.setattr(replay, "BYTES_FOR_A_LAUNCH", 40)
    function = lambda x: (x.sin(),)
    run = loaded(["cuda:0"], function, [torch.ones(8)])
    agree(function, lambda x: run([x]), [[torch.randn(8)] for _ in range(6)])
    assert (len(watched), stand_in.captures) == (1, 0)


@pytest.mark.parametrize(
    ("setting", "reason"), [("verify", "each call is verified"), ("size", "would take longer")]
)
def test_other_calls_run_as_usual(gpu, told, monkeypatch, setting, reason):
    if setting == "verify":
        monkeypatch.setenv("TORCHFUSE_VERIFY", "1")
    else:  # Room for the input, and not for the result too.
        monkeypatch.setattr(replay, "BYTES_FOR_A_LAUNCH", 40)
    agree(torch.sin, replayed(lambda x: x.sin()), [[randn(8)] for _ in range(4)])
    assert gpu.captures == 0 and reason in told()


def efficient_attention(p):
    op = torch.ops.aten._scaled_dot_product_efficient_attention.default
    return lambda x: op(*[x.view(1, 1, 1, 8)] * 3, None, True, p)[0]


@pytest.mark.parametrize(
    ("function", "devices", "reason"),
    [
        (lambda x: x * 2, "cpu", "no tensor on a GPU"),
        (lambda x, y: (x * 2, y * 2), "cuda:0 cuda:1", "several GPUs"),
        (lambda x, y: (x * 2, y * 2), "cuda:0 cpu", "an input is on the CPU"),
        (lambda x: torch.ops.aten.nonzero(x) + 1, "cuda:0", "depends on data"),
        (lambda x: x * x.sum().item(), "cuda:0", "depends on data"),
        (lambda x: x.cpu(), "cuda:0", "copies to the CPU"),
        (lambda x: x + torch.ops.aten._to_copy(torch.ones(8), device=x.device), "cuda:0", "from"),
        (lambda x: x * torch.rand(()), "cuda:0", "runs on the CPU"),
        (lambda x: x * hooked(torch.ones(())), "cuda:0", "runs on the CPU"),
        (lambda x: unsafe(x) + 1, "cuda:0", "cannot be captured"),
        (lambda x: x.resize_(4), "cuda:0", "size or storage"),
        (efficient_attention(0.1), "cuda:0", "has dropout"),
        (efficient_attention(0.0), "cuda:0", None),
        (lambda x: hooked(x * torch.ones(()).sum().item()), "cuda:0", None),
    ],
)
def test_what_stops_a_graph_from_being_replayed(function, devices, reason, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    module = fake_gpu.traced_on(devices.split(), function, [torch.ones(8)] * len(devices.split()))
    found = list(obstacles(module.graph))
    assert reason in found[0] if reason else not found
