"""Sizes that the program proves equal are one size to fusion, even if torch keeps two symbols."""

import pytest
import torch
from harness import assert_same, compiled, fresh, kernels_in, on_each_target, randn


def proven_by_a_view(grid, flat):
    return (flat.exp().view(grid.shape) * grid).softmax(-1)


def proven_by_a_pointwise_op(grid, flat):
    return flat + grid.softmax(-1).view(-1)


@on_each_target
@pytest.mark.parametrize("function", [proven_by_a_view, proven_by_a_pointwise_op])
def test_a_bounded_length_fuses_with_the_product_that_it_equals(function, target):
    first, second = fresh([(randn(6, 8), randn(48)), (randn(11, 30), randn(330))], target)
    torch._dynamo.mark_dynamic(first[0], [0, 1])
    # Torch does not replace the length by rows * columns, which has no such maximum.
    torch._dynamo.mark_dynamic(first[1], 0, min=4, max=4096)
    run = compiled(function, target, dynamic=None)
    assert_same(run(*first), function(*first))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(run(*second), function(*second))
    assert kernels_in(lambda: run(*second)) == 1
