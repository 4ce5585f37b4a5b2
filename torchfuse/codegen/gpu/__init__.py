"""The CUDA and HIP targets."""
