"""Swaps each reduction across threads for a helper call, and declares the shared buffers."""

from __future__ import annotations

import re
from enum import Enum

from torchfuse.codegen.loops import Block, ThreadReduce

_BLOCK_SLOTS = 32


class Method(str, Enum):
    NONE = "none"
    WARP = "warp"
    BLOCK = "block"
    DISCRETE = "discrete"


def method_of(reduce: ThreadReduce, warp_size: int) -> Method:
    if reduce.threads == 1:
        return Method.NONE
    if reduce.stride > 1:
        return Method.DISCRETE
    return Method.WARP if reduce.threads <= warp_size else Method.BLOCK


def lower_thread_reductions(function: Block, warp_size: int) -> list[Method]:
    """Changes `function`, and gives the methods that it uses."""
    methods: list[Method] = []
    buffers: dict[str, str] = {}

    def shared(state_type: str, slots: int) -> str:
        name = "_".join(["shared", *re.findall(r"\w+", state_type), str(slots)])
        buffers[name] = f"auto* {name} = shared_buffer<{state_type}, {slots}>();"
        return name

    def helper_call(reduce: ThreadReduce) -> list[str]:
        methods.append(method_of(reduce, warp_size))
        state, reducer, threads = reduce.state, reduce.reducer, reduce.threads
        match methods[-1]:
            case Method.NONE:
                return []
            case Method.WARP:
                return [f"{state} = warp_reduce<{reducer}, {threads}>({state});"]
            case Method.BLOCK:
                buffer = shared(reduce.state_type, _BLOCK_SLOTS)
                return [f"{state} = block_reduce<{reducer}, {threads}>({state}, {buffer});"]
        buffer = shared(reduce.state_type, reduce.stride * threads)
        shape = f"{reducer}, {reduce.stride}, {threads}"
        return [f"{state} = discrete_reduce<{shape}>({state}, {buffer});"]

    def visit(block: Block) -> None:
        old, block.body = block.body, []
        for statement in old:
            if isinstance(statement, Block):
                visit(statement)
            block.body += (
                helper_call(statement) if isinstance(statement, ThreadReduce) else [statement]
            )

    visit(function)
    function.body[:0] = buffers.values()
    return methods
