"""A fusion compiler for PyTorch: `torch.compile(model, backend="torchfuse")`."""

from torchfuse.backend import compile_graph as _compile_graph
from torchfuse.explain import explain
from torchfuse.torch_private import register_backend as _register_backend
from torchfuse.transform import fuse

__all__ = ["explain", "fuse"]

_register_backend("torchfuse", _compile_graph)
