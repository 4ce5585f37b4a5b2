"""From a graph of ATen ops to the IR."""
