"""What was fused, what was not, and why."""

from torchfuse.explain.collect import explain

__all__ = ["explain"]
