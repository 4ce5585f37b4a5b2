import os
import signal

import pytest
import torch
from harness import assert_same, check, randn


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("size", [30_000, 300_000])
def test_a_forked_child_can_run_kernels_and_eager(size):
    function, x = (lambda x: x.sigmoid() / (x * x + 1).sigmoid()), randn(size)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        run = check(function, x, kernels=1)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            try:
                assert_same(run(x), function(x))
                os._exit(0 if torch.get_num_threads() == 2 else 2)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert_same(run(x), function(x))
    finally:
        torch.set_num_threads(threads)
