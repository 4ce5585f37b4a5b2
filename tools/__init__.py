"""Tools for working on torchfuse. They are no part of the package."""
