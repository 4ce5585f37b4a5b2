"""Every use of torch's private API, so that a new release has one file to break."""

import torch


def current_stream_handle(device_index: int) -> int:
    """The raw CUDA or HIP stream that is current for the device on this thread."""
    return torch._C._cuda_getCurrentRawStream(device_index)
