"""Dynamo's backends, settings and graph breaks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from torch._guards import TracingContext


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    """For a checkout that is not installed, and so has no entry point."""
    if name not in torch._dynamo.list_backends(exclude_tags=()):  # type: ignore[arg-type]
        torch._dynamo.register_backend(backend, name=name)


def suppresses_errors() -> bool:
    """Whether Dynamo runs a function in eager if its backend raises."""
    return bool(torch._dynamo.config.suppress_errors)


def as_compiling() -> AbstractContextManager[Any]:
    """Inside it `torch.compiler.is_compiling()` holds, so models skip their tests of data."""
    return mock.patch.object(torch.compiler, "_is_compiling_flag", True)


@contextmanager
def watching_graph_breaks(note: Callable[[str, Any], None]) -> Iterator[None]:
    """Gives `note` Dynamo's message and the user's stack for each, even if no graph comes of it."""
    tracer: Any = torch._dynamo.symbolic_convert.InstructionTranslatorBase
    log = tracer.log_graph_break

    def noting(self: Any, code_options: Any, reason: str, exc: Any) -> None:
        note(str(exc), getattr(exc, "real_stack", None) or TracingContext.extract_stack())
        log(self, code_options, reason=reason, exc=exc)

    with mock.patch.object(tracer, "log_graph_break", noting):
        yield
