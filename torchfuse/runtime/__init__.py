"""Compiles kernels, and runs them between the calls that stay with ATen."""

from torchfuse.runtime.forking import make_forks_safe

make_forks_safe()
