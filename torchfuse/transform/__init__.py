"""The standalone FX transform."""

from torchfuse.transform.module import fuse

__all__ = ["fuse"]
