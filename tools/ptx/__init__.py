"""Runs NVRTC's PTX on the host, behind a stand-in for the CUDA driver."""
