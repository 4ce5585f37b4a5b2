"""Compiles kernels, and runs them between the calls that stay with ATen."""
