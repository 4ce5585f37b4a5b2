"""Every use of torch's private API, so that a new release has one file to break."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._inductor.output_code import OutputCode
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    is_fake,
)
from torch.utils import _pytree as pytree
from torch.utils._sympy.functions import FloorDiv, Max, Mod, PythonMod
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "FakeTensorMode",
    "FloorDiv",
    "Max",
    "Mod",
    "OpOverload",
    "OpOverloadPacket",
    "OutputCode",
    "PythonMod",
    "aot_autograd",
    "get_decompositions",
    "is_fake",
    "pytree",
]

DATA_DEPENDENT = (DataDependentOutputException, DynamicOutputShapeException)

_guards = torch._C._dynamo.guards
#: `as_strided` with an offset relative to the tensor's own, and no dispatcher.
reinterpret: Callable[..., torch.Tensor] = _guards._reinterpret_tensor  # type: ignore[attr-defined]
empty_strided_cpu: Callable[..., torch.Tensor] = _guards._empty_strided_cpu  # type: ignore[attr-defined]
profiler_range: Callable[[str], Any] = torch._C._profiler._RecordFunctionFast


def is_profiling_source() -> str:
    """Python source that tells whether the profiler is on, given `profiler` for its module."""
    return "profiler._is_profiler_enabled"


def current_stream_handle(device_index: int) -> int:
    """The raw CUDA or HIP stream that is current for the device on this thread."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    """For a checkout that is not installed, and so has no entry point."""
    if name not in torch._dynamo.list_backends(exclude_tags=()):  # type: ignore[arg-type]
        torch._dynamo.register_backend(backend, name=name)


def python_source(expression: Any) -> str:
    """A SymPy expression as Python, which may use the modules `math` and `torch`."""
    return PythonPrinter().doprint(expression)


def traced_expressions(number: Any) -> tuple[Any, Any]:
    """A symbolic number's expression now, and before torch replaced any symbol in it."""
    return number.node.expr, number.node._expr


def lower_bound(number: Any, expression: Any) -> int | None:
    """Of `expression`, by the guards that `number` was traced under."""
    low = number.node.shape_env.bound_sympy(expression).lower
    return int(low) if low.is_Integer else None


def written_arguments(op: OpOverload) -> Iterable[tuple[int, str]]:
    """The position and name of each argument that `op` changes."""
    for position, argument in enumerate(op._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield position, argument.name


def returns_alias(op: OpOverload) -> bool:
    return any(result.alias_info is not None for result in op._schema.returns)


def is_composite(op: OpOverload) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Tells AOTAutograd to pass the arguments as one list."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def share_state(module: torch.nn.Module, owner: torch.nn.Module) -> None:
    """Make the parameters, buffers and children of `owner` those of `module` too, for good."""
    for table in ("_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(module)[table] = getattr(owner, table)
    module._modules.update(owner._modules)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory simply holds its values: no subclass, lazy negation or vmap wrapper."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_neg() or tensor.is_conj())
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def traced_value(size: Any) -> int:
    """What a size was in the traced call, without the guard that `int` would add."""
    return size if isinstance(size, int) else size.node.hint


def without_export_guards(module: torch.nn.Module) -> torch.nn.Module:
    """The input checks of a module from torch.export are closures, which do not pickle."""
    if not (isinstance(module, torch.fx.GraphModule) and hasattr(module, "_guards_fn")):
        return module
    graph = copy.deepcopy(module.graph)
    graph._tracer_cls = None  # Unpickling would try to make one, with no arguments.
    for node in graph.find_nodes(op="call_module", target="_guards_fn"):
        graph.erase_node(node)
    return torch.fx.GraphModule(module, graph)


@contextmanager
def autograd_cache(tag: str, compile_one: Callable[..., Any]) -> Iterator[Any]:
    """Gives a compiler whose results AOTAutograd's cache stores, under keys that hold `tag`."""
    config: Any = torch.compiler.config
    # Bundled, so that the entry holds our programs; then backward cannot wait for its first call.
    settings = {"bundled_autograd_cache": True, "force_non_lazy_backward_lowering": True}
    with (
        torch._functorch.config.patch(settings),
        config.patch(cache_key_tag=config.cache_key_tag + tag),
    ):
        yield SerializableAOTDispatchCompiler(OutputCode, compile_one)


def is_synthetic_base(node: torch.fx.Node) -> bool:
    """AOTAutograd joins overlapping inputs into one, which may be longer than it was traced."""
    return "SyntheticBase" in type(node.meta.get("desc")).__name__


def in_forward_mode_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0
