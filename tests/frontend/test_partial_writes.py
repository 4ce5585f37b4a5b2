"""A write to part of an input is stored by a kernel, which touches no other element."""

import pytest
import torch
import torch.nn.functional as F
from harness import (  # noqa: F401
    assert_same,
    check,
    compiled,
    device_of,
    each_path,
    fresh,
    on_each_target,
    on_one_path,
    options_of,
    randn,
    with_gradients,
)

import torchfuse
from benchmarks.measure import peak_bytes

SHAPE = 3, 4, 40, 16
ROW_BYTES = 3 * 4 * 16 * 4


def a_slice(cache, new, at):
    cache[:, :, 5:6] = new[:, :, None] * 2


def nested_views_with_steps(cache, new, at):
    cache[:, 1::2][:, :, 3::7, ::3][:, :, 2] = new[:, :2, :6] + 1


def a_transposed_view(cache, new, at):
    cache.permute(3, 2, 1, 0)[:, -2] = new.permute(2, 1, 0)


def a_reshaped_view(cache, new, at):
    cache.view(12, 40, 16)[:, 7] = new.view(12, 16)


def a_diagonal(cache, new, at):
    cache.diagonal(1, 2, 3).copy_(new[..., 1:])


def a_number(cache, new, at):
    cache[:, :, 9] = 3


def a_number_copied(cache, new, at):
    cache[:, :, 9].copy_(3)


def another_dtype_broadcast(cache, new, at):
    cache[:, :, 9] = at[:, None, None]


def read_and_written(cache, new, at):
    cache[:, :, 9] += new


def index_copy(cache, new, at):
    cache.index_copy_(2, at[:1], new[:, :, None] * 2)


def index_copy_into_a_view(cache, new, at):
    cache[:, 1].index_copy_(1, at[0], new[:, :1])


def a_run_of_positions(cache, new, at):
    cache[:, 0].index_copy_(1, torch.arange(4, device=at.device) + at[0], new)


def one_index(cache, new, at):
    cache[:, :, at[1:2]] = new[:, :, None]


def one_index_read_and_written(cache, new, at):
    cache[:, :, at[1:2]] += new[:, :, None]


def a_position_for_each_row(cache, new, at):
    cache[torch.arange(3, device=at.device), :, at] = new


def a_position_for_each_row_read_and_written(cache, new, at):
    cache[torch.arange(3, device=at.device), :, at] *= new


def a_reduction(cache, new, at):
    cache[:, :, at[:1], 0] = new.amax(-1, keepdim=True)


def explicit_scatters(cache, new, at):
    cache.copy_(cache.select_scatter(new, 2, 4))


WRITES = [
    a_slice,
    nested_views_with_steps,
    a_transposed_view,
    a_reshaped_view,
    a_diagonal,
    a_number,
    a_number_copied,
    another_dtype_broadcast,
    read_and_written,
    index_copy,
    index_copy_into_a_view,
    a_run_of_positions,
    one_index,
    one_index_read_and_written,
    a_position_for_each_row,
    a_position_for_each_row_read_and_written,
    a_reduction,
    explicit_scatters,
]


def operands(dtype=torch.float32):
    return randn(*SHAPE, dtype=dtype), randn(3, 4, 16, dtype=dtype), torch.tensor([7, -1, 7])


def bits(x):
    return x.view({2: torch.int16, 4: torch.int32}[x.itemsize])


@on_each_target
@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_one_kernel_that_leaves_the_rest_alone(write, target):
    cache, new, at = operands()
    run = check(write, cache, new, at, target=target, kernels=1)
    changed, *_ = eager = fresh((cache, new, at))
    write(*eager)
    untouched = changed == cache
    # Signalling NaNs, which would not survive arithmetic.
    bits(cache)[untouched] = 0x7F800001 + torch.arange(int(untouched.sum()), dtype=torch.int32)
    ours = fresh((cache, new, at), target)
    run(*ours)
    assert torch.equal(bits(ours[0].cpu())[untouched], bits(cache)[untouched])


@on_one_path
@pytest.mark.parametrize("target", [None, "cuda:sm_90"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_moves_only_its_own_bytes(write, target):
    report = torchfuse.explain(write, target=target)(*operands())
    [kernel] = report.kernels
    assert not report.fallbacks
    assert kernel.bytes_moved <= 3 * ROW_BYTES + 100
    assert kernel.eager_bytes <= 8 * ROW_BYTES
    assert write is not a_slice or kernel.bytes_moved == 2 * ROW_BYTES


def rotated(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


def projections(x, weights, biases, cos, sin, keys, values, position):
    q, k, v = (
        F.linear(x, w, b).view(len(x), 1, -1, 32).transpose(1, 2)
        for w, b in zip(weights, biases, strict=True)
    )
    keys.index_copy_(2, position, rotated(k, cos, sin))
    values[:, :, position] = v
    return rotated(q, cos, sin)


def step_operands(batch, dtype=torch.float32):
    def tensor(*shape):
        return randn(*shape, dtype=dtype)

    weights, biases = [tensor(64, 128) / 11 for _ in "qkv"], [tensor(64) for _ in "qkv"]
    caches = tensor(batch, 2, 24, 32), tensor(batch, 2, 24, 32)
    return tensor(batch, 128), weights, biases, tensor(32), tensor(32), *caches, torch.tensor([5])


@pytest.mark.parametrize(
    ("batch", "dtype"), [(1, torch.float32), (4, torch.bfloat16), (40, torch.float32)]
)
def test_projections_rotary_embeddings_and_cache_writes_are_one_kernel(batch, dtype):
    check(projections, *step_operands(batch, dtype), kernels=1, scale=2)


@on_each_target
def test_attention_sees_the_write(target):
    def step(*inputs):
        q = projections(*inputs)
        return F.scaled_dot_product_attention(q, *inputs[5:7])

    check(step, *step_operands(2), target=target, aten=None, verify=True)


def old_and_new_contents(cache, new, at):
    before = cache.sum(2)
    cache[:, :, 3] = new
    return before, cache.sum(2)


def old_contents_used_late(cache, new, at):
    before = cache * 2
    cache.index_copy_(2, at[:1], new[:, :, None])
    return before + cache


def writes_that_overlap(cache, new, at):
    cache[:, :, 6:9] = new[:, :, None]
    cache[:, :, at[:1]] = new[:, :, None] * 2
    cache[1, :, 7:] *= 3


def a_shift(cache, new, at):
    cache[:, :, 1:] = cache[:, :, :-1] + 1


def a_row_copied(cache, new, at):
    cache[:, :, 1] = cache[:, :, 2]


def a_swap(cache, new, at):
    first = cache[0].clone()
    cache[0] = cache[1]
    cache[1] = first


def positions_that_advance(cache, new, at):
    cache[torch.arange(3, device=at.device), 0, at, 0] = new[:, 0, 0]
    at += 1


def a_position_that_is_reduced(cache, new, at):
    cache[torch.arange(3, device=at.device), 0, new[:, 0].argmax(1), 0] = new[:, 0].sum(1)


def all_of_it_and_then_a_part(cache, new, at):
    filled = new[:, :, None].expand(SHAPE) + 1
    cache.copy_(filled)
    cache[:, :, 3] = 0
    return filled * cache


def a_view_returned(cache, new, at):
    cache[:, :, 3] = new
    return cache[:, :, :4]


@on_each_target
@pytest.mark.parametrize(
    ("program", "kernels"),
    [
        (old_and_new_contents, 3),
        (old_contents_used_late, 3),
        (writes_that_overlap, 3),
        (a_shift, 2),
        (a_row_copied, 2),
        (a_swap, 3),
        (positions_that_advance, None),
        (a_position_that_is_reduced, None),
        (all_of_it_and_then_a_part, None),
        (a_view_returned, 1),
    ],
)
def test_reads_and_writes_keep_their_order(program, kernels, target):
    check(program, *operands(), target=target, kernels=kernels)
    check(program, *operands(), target=target, aten=None, verify=True)


@on_each_target
def test_a_scatter_that_is_returned_keeps_its_own_memory(target):
    def program(cache, new, at):
        updated = cache.select_scatter(new, 2, 4)
        before = cache.sum(2)
        cache.copy_(updated)
        return updated, before

    def only_returned(cache, new, at):
        updated = cache.select_scatter(new, 2, 4)
        cache.copy_(updated)
        return updated

    check(program, *operands(), target=target)
    inputs = fresh(operands(), target)
    assert compiled(only_returned, target)(*inputs).data_ptr() != inputs[0].data_ptr()


@on_one_path
@pytest.mark.parametrize(
    ("update", "outside"),
    [
        (lambda x, y: F.binary_cross_entropy(x, y, reduction="none"), 7),
        (lambda x, y: (y * 9).int() // (x * 9).int(), 0),
    ],
    ids=["probability", "divisor"],
)
def test_an_update_of_a_slice_checks_no_element_outside_it(update, outside):
    def program(x, y):
        x = x * 1.5
        x[:, ::2] = update(x[:, ::2], y)
        return x

    x = torch.full((5, 8), float(outside))
    x[:, ::2] = 0.3
    check(program, x, torch.rand(5, 4))


@on_each_target
def test_sizes_and_positions_may_change(target):
    def program(cache, new, n):
        cache[:, :, n : n + new.shape[2]] = new * 2
        cache[:, 0].select(1, n - 1).add_(1)
        cache[torch.arange(len(cache), device=new.device), 1, (new[:, 0, 0, 0] > 0).long()] = 5.0
        return cache[:, :, : n + 1].sum(2)

    run = compiled(program, target, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, length, count, n in [(3, 40, 2, 6), (5, 33, 7, 11)]:
            inputs = randn(batch, 4, length, 16), randn(batch, 4, count, 16), n
            check(program, *inputs, target=target, run=run, kernels=4)


@on_each_target
def test_the_cache_may_be_a_view_with_gaps(target):
    def program(cache, new, at):
        cache.index_copy_(2, at[:1], new[:, :, None])
        cache[1, :, 2] = new[0]
        return cache[:, 1:3, 2:9] * 2

    _, new, at = operands()
    check(program, randn(3, 4, 50, 32)[:, :, 5:45, 1::2], new, at, target=target, kernels=3)


def through_strides(cache, new, at):
    cache.as_strided((3, 4, 16), (700, 48, 1), 32).add_(new)


def put_into_a_view(cache, new, at):
    cache[1].put_(at[:2], new[0, 0, :2] * 2)


def through_sizes_that_are_spelled_twice(cache, new, at):
    cache.unflatten(2, (-1, 8))[:, :, 2, 3] = new
    low, high = cache.chunk(2, -1)
    low[:, :, 5] = high[:, :, 5] = 2


def at_a_position_from_data(cache, new, at):
    n, before = at[0].item(), cache[:, :, 7] * 2
    cache[:, :, n : n + 1] = new[:, :, None]
    cache[1, :, n + 1 : n + 2].mul_(3)
    return before + cache[:, :, 7] + cache[:, :, 8]


def through_a_complex_view(cache, new, at):
    before = cache[:, :, 7] * 2
    torch.view_as_complex(cache.unflatten(3, (8, 2)))[:, :, 7] = new[..., :8]
    return before + cache[:, :, 7]


def assert_in_place(program, inputs, target, **settings):
    """Eager's results and contents, with no temporary near the size of the cache."""
    run, results = with_gradients(compiled(program, target, **settings)), []
    for each in run, with_gradients(program):
        given = fresh(inputs, target)
        results.append((each(*given), given[0].new_empty(0).set_(given[0].untyped_storage())))
    assert_same(*results)
    given = fresh(inputs, target)
    peak = peak_bytes(lambda: run(*given), device_of(target))
    assert peak < inputs[0].untyped_storage().nbytes() / 8


def long_operands():
    return randn(3, 4, 400, 16), *operands()[1:]


@on_one_path
@pytest.mark.parametrize(
    ("program", "dynamic"),
    [
        (through_strides, False),
        (put_into_a_view, False),
        (through_sizes_that_are_spelled_twice, True),
        pytest.param(
            at_a_position_from_data,
            False,
            marks=pytest.mark.skipif(torch.__version__ < "2.12", reason="Dynamo cannot trace it"),
        ),
        (through_a_complex_view, False),
    ],
)
def test_a_write_that_aten_may_make_copies_no_cache(program, dynamic):
    assert_in_place(program, long_operands(), "cpu", dynamic=dynamic)


@on_one_path
def test_a_view_with_symbolic_strides_is_filled_without_its_storage():
    cache, new, _ = long_operands()
    assert_in_place(lambda row, new: row.copy_(new * 2), (cache[:, :, 5], new), "cpu", dynamic=True)


@on_one_path
@on_each_target
def test_two_inputs_may_be_overlapping_views_of_one_cache(target):
    def program(keys, values, new):
        keys[:, :, 5] = new
        values[:, :, 3] += new
        return (keys * values).sum(2)

    cache, new, _ = long_operands()
    assert_in_place(program, (cache[:, :, 4:12], cache[:, :, 6:14], new), target)


@on_each_target
def test_backward_saves_only_the_rows_that_were_read(target):
    def program(cache, new):
        cache[:, :, 3] = new.detach()
        return (cache[:, :, :4].mT * new[..., None]).sin().sum(2)

    assert_in_place(program, (long_operands()[0], randn(3, 4, 16, grad=True)), target)


def repeated_indices(cache, new, at):
    cache[:, 0, at] = new[0, 0] * 2


def accumulated(cache, new, at):
    cache.index_put_((at[:1] - 7,), new[0, :, None], accumulate=True)


@on_one_path
def test_an_accumulating_scatter_is_generated_and_in_place():
    check(accumulated, *operands())
    report = torchfuse.explain(accumulated)(*operands())
    assert sum(kernel.bytes_moved for kernel in report.kernels) <= 3 * operands()[0][0].nbytes


def a_range_that_wraps_onto_itself(cache, new, at):
    cache[torch.arange(5, device=at.device) + at[1] - 1, 0, 0] = 1.0


@on_one_path
@pytest.mark.parametrize("program", [repeated_indices, a_range_that_wraps_onto_itself])
def test_other_scatters_stay_with_aten_and_in_place(program):
    check(program, *operands(), aten=None)
    report = torchfuse.explain(program)(*operands())
    assert [each.op for each in report.fallbacks] == ["aten.index_put_.default"]
    assert sum(kernel.bytes_moved for kernel in report.kernels) < ROW_BYTES


@on_each_target
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("write", "bad"),
    [(index_copy, 40), (index_copy, -1), (one_index, -41), (a_position_for_each_row, 1 << 40)],
)
def test_a_bad_index_raises_and_writes_nothing(write, bad, dtype, target):
    if device_of(target) == "cuda":
        pytest.skip("a device-side assertion ends the process's use of the GPU")
    cache, new, _ = operands(dtype)
    before, at = cache.clone(), torch.full([3], bad)
    for run in write, compiled(write, target):
        with pytest.raises(IndexError):
            run(cache, new, at)
        assert torch.equal(bits(cache), bits(before))


@on_one_path
@pytest.mark.parametrize(
    "write",
    [
        lambda cache, new, at: cache.index_copy_(2, at[:1].int(), new[:, :, None]),
        lambda cache, new, at: cache.index_copy_(2, at[:1], new[:, :, None].double()),
        lambda cache, new, at: cache.index_copy_(2, at[:1], new[:1, :, None]),
        lambda cache, new, at: cache.index_put_((at[:1] - 7,), new[0, :, None].double()),
    ],
)
def test_what_eager_refuses_raises(write):
    for run in write, compiled(write):
        with pytest.raises((RuntimeError, IndexError)):
            run(*operands())


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(16))
        self.register_buffer("history", torch.randn(40, 16))

    def forward(self, x, at):
        y = x * self.gain
        self.history.index_copy_(0, at, y.detach().mean(0, keepdim=True))
        self.history[3] += 1
        return y.tanh()


@on_each_target
def test_a_training_graph_updates_its_buffer(target):
    module = Recorder().to(device_of(target))
    eager, inputs = fresh(module), fresh((randn(8, 16), torch.tensor([5])), target)
    for each in compiled(module, target), eager:
        each(*inputs).sum().backward()
    assert_same((module.history, module.gain.grad), (eager.history, eager.gain.grad))
    report = torchfuse.explain(module, **options_of(target))(*inputs)
    assert not report.fallbacks
    assert max(kernel.bytes_moved for kernel in report.kernels) < module.history.nbytes


@on_each_target
def test_backward_sees_the_buffer_as_its_own_call_left_it(target):
    def program(x, history, row):
        history[2] = row
        return x * history.clone()

    def gradient(run):
        x, history, row = fresh(inputs, target)
        first = run(x, history, row)
        run(x, history, row * 2)
        return torch.autograd.grad(first.sum(), x), history

    inputs = randn(5, 16, grad=True), randn(5, 16), randn(16)
    assert_same(gradient(compiled(program, target)), gradient(program))


@on_one_path
@on_each_target
@pytest.mark.parametrize("verify", [False, True])
def test_fuse_writes_to_a_buffer(target, verify):
    module = Recorder().to(device_of(target)).requires_grad_(False)
    eager, inputs = fresh(module), fresh((randn(8, 16), torch.tensor([5])), target)
    fused = torchfuse.fuse(module, inputs, verify=verify, **options_of(target))
    assert_same((fused(*inputs), fused.history), (eager(*inputs), eager.history))
