"""The benchmarks refuse wrong results, and measure what they say."""

from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from harness import compiled, kernels_in

from benchmarks import (
    chain_memory,
    chain_programs,
    cliff_programs,
    cliffs,
    gpu_counts,
    measure,
    steps,
    zoo,
)
from benchmarks.cliff_cases import LAYOUTS, Name
from benchmarks.program import Program, checked_calls


def test_no_side_always_follows_the_same_one():
    turns = []
    calls = {side: lambda side=side: turns.append(side) for side in "abcd"}
    measure.median_times(calls, 0.2, clock=lambda call, count: call() or 1.0, warm_caches=False)
    before = Counter(first for first, second in pairwise(turns) if second == "a")
    assert max(before.values()) < 0.6 * before.total()


def test_the_peak_counts_a_kernels_workspace():
    # The result is one number, so the rest is the partial sums of the first stage.
    x = torch.randn(1 << 22)
    total = compiled(lambda x: x.sum())
    total(x)
    assert kernels_in(lambda: total(x)) == 1
    assert 100 * x.itemsize < measure.peak_bytes(lambda: total(x), "cpu") < x.nbytes / 100


@pytest.mark.parametrize(
    ("wrong", "position"),
    [(lambda x, w: x * w * 1.001, 0), (lambda x, w: x * w.detach() + 0 * w, 2)],
    ids=["output", "gradient"],
)
def test_a_wrong_result_is_not_timed(wrong, position):
    inputs, weights = [torch.randn(40)], [torch.randn(40)]
    right, faulty = (
        Program(function, inputs, weights, 0).converted(torch.float32, training=True)
        for function in (lambda x, w: x * w, wrong)
    )
    assert kernels_in(checked_calls(right, right, ["eager"], "float32")["torchfuse"])
    with pytest.raises(measure.CheckError, match=f"torchfuse: result {position}"):
        checked_calls(faulty, right, [], "float32")


def test_a_wrong_centre_is_not_timed():
    right = chain_programs.nearest_by_broadcast(50, 7, 3)
    faulty = right.converted(torch.float32)
    faulty.function = lambda x, centres: right.function(x, centres[:-1])
    with pytest.raises(measure.CheckError, match="relative error"):
        checked_calls(faulty, right, [], "float32")


@pytest.mark.parametrize(
    ("build", "sizes"),
    [
        (chain_programs.soft_cap_attention, (4, 2, 9, 8)),
        (chain_programs.linear_cross_entropy, (64, 11, 8)),
        (chain_programs.kernel_sum_by_broadcast, (64, 11, 3)),
    ],
)
def test_the_reference_in_parts_is_the_whole_program(build, sizes):
    def results(program):
        output = program(*program.inputs)
        return output, torch.autograd.grad(output.square().sum(), program.leaves())

    program = build(*sizes).converted(torch.float32, training=True)
    torch.testing.assert_close(results(chain_memory.in_parts(program)), results(program))


def test_the_soft_cap_changes_gemmas_logits():
    example = zoo.build("gemma2")
    [capped] = steps.inference(example.model, example)
    for layer in example.model.model.layers:
        layer.self_attn.attn_logit_softcapping = None
    [plain] = steps.inference(example.model, example)
    assert (plain - capped).norm() > 2e-3 * capped.norm()  # ten times what test_models.py allows


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_cliff_is_made_again_from_its_name(layout):
    name = Name("program", 3, "bfloat16", layout)
    first, second = (cliff_programs.build(name, size=1 << 16) for _ in range(2))
    assert str(first) == str(second)
    assert all(map(torch.equal, first.inputs, second.inputs))
    assert all(x.dtype == torch.bfloat16 for x in first.inputs)
    assert all(x.is_contiguous() for x in first.inputs) == (layout == "contiguous")


@pytest.mark.parametrize(
    ("got", "want"),
    [([1.001, 2.0], [1.0, 2.0]), ([torch.nan, 2.0], [1.0, 2.0]), ([1.0], [torch.inf]), ([9], [8])],
)
def test_a_wrong_cliff_is_not_timed(got, want):
    cliffs.check(torch.tensor(want), torch.tensor(want))
    with pytest.raises(measure.CheckError):
        cliffs.check(torch.tensor(got), torch.tensor(want))


@pytest.mark.parametrize(
    ("threads", "registers", "shared_bytes", "blocks", "resident"),
    [
        (256, 32, 0, 9999, 2048),
        (256, 33, 0, 9999, 1536),
        (256, 79, 0, 9999, 768),
        (32, 32, 0, 9999, 1024),
        (512, 32, 113 << 10, 9999, 1024),
        (512, 32, 114 << 10, 9999, 512),
        (256, 32, 0, 66, 128),
    ],
)
def test_the_threads_that_a_multiprocessor_holds(
    threads, registers, shared_bytes, blocks, resident
):
    launch = SimpleNamespace(
        threads=threads, registers=registers, shared_bytes=shared_bytes, blocks=blocks
    )
    assert gpu_counts.resident_threads(launch) == resident
