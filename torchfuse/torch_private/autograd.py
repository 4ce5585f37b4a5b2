"""What AOTAutograd knows of the graph that it is compiling, and how to steer its min-cut."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._guards import TracingContext


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Tells AOTAutograd to pass the arguments as one list."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def has_effects() -> bool:
    """Whether the graph that AOTAutograd is compiling has an op with an effect, as a print has."""
    metadata: Any = TracingContext.get().fw_metadata
    return bool(metadata.tokens)


def written_inputs() -> tuple[bool, ...]:
    """For each input of the graph that AOTAutograd is compiling, whether the call writes to it."""
    metadata: Any = TracingContext.get().fw_metadata
    return tuple(each.mutates_data for each in metadata.input_info)


def static_inputs() -> list[int]:
    """The inputs of the forward graph being compiled that Dynamo expects to keep their address."""
    metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
    return metadata.static_input_indices if metadata else []


def relies_on_a_float() -> bool:
    """Whether the trace in progress holds only for some values of a Python float."""
    shapes = getattr(TracingContext.get().fake_mode, "shape_env", None)
    guards = shapes.guards if shapes else ()
    return any(not symbol.is_integer for guard in guards for symbol in guard.expr.free_symbols)


def keep_saved_tensors_intact() -> None:
    """AOTAutograd refuses `retain_graph` unless told that backward writes over nothing saved."""
    metadata: Any = TracingContext.get().fw_metadata
    if metadata.bw_donated_idxs:
        metadata.bw_donated_idxs.clear()  # In place: a graph with subclasses has two owners of it.


def compiling_backward_at_once() -> AbstractContextManager[Any]:
    return torch._functorch.config.patch(force_non_lazy_backward_lowering=True)


def is_synthetic_base(node: torch.fx.Node) -> bool:
    """AOTAutograd joins overlapping inputs into one, which may be longer than it was traced."""
    return "SyntheticBase" in type(node.meta.get("desc")).__name__


def is_joined(node: torch.fx.Node) -> bool:
    """Whether this input stands for several that overlap: it is their base, or their storage."""
    return is_synthetic_base(node) or "ViewBase" in type(node.meta.get("desc")).__name__


def saved_results(forward: torch.fx.Graph) -> tuple[int, ...]:
    """The positions of the results that go only to the backward graph."""
    results = forward.find_nodes(op="output")[0].meta.get("desc") or ()
    return tuple(k for k, each in enumerate(results) if "SavedForBackwards" in type(each).__name__)


def inputs_written_afterwards(joint: torch.fx.Graph) -> list[torch.fx.Node]:
    """The inputs whose new values the forward graph returns, for AOTAutograd to copy back."""
    results = joint.find_nodes(op="output")[0].meta.get("desc") or ()
    written = [each.mutated_input for each in results if hasattr(each, "mutated_input")]
    return [node for node in joint.find_nodes(op="placeholder") if node.meta.get("desc") in written]


def pass_of(node: torch.fx.Node) -> str | None:
    """Whether it was traced in "forward" or "backward"; None if torch added it afterwards."""
    return {"is_forward": "forward", "is_backward": "backward"}.get(
        node.meta.get("partitioner_tag", "")
    )


def pin_to_pass(node: torch.fx.Node, name: str) -> None:
    node.meta["partitioner_tag"] = f"must_be_in_{name}"


def has_checkpoint_policy(node: torch.fx.Node) -> bool:
    return "recompute" in node.meta


def set_checkpoint_policy(node: torch.fx.Node, policy: Any) -> None:
    """The min-cut saves what one checkpoint hands to a later one, so this counts as the first."""
    node.meta = node.meta | {"recompute": policy, "ac_graph_id": -1}


def without_merging_equal_ops() -> AbstractContextManager[Any]:
    return torch._functorch.config.patch(cse=False)
