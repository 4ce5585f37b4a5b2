"""From a graph of ATen ops to the IR."""

# Importing a family of rules registers it.
from torchfuse.frontend import activations, arithmetic, movement, norms, pointwise, reductions  # noqa: F401
