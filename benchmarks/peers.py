"""The sides that torchfuse is set against on models and products, and how each is compiled."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch._inductor import config as inductor_config

import torchfuse  # noqa: F401  (registers the backend in a checkout that is not installed)
from benchmarks.measure import Call

Function = Callable[..., Any]

_compile = partial(torch.compile, dynamic=False)
COMPILERS: dict[str, Callable[[Function], Function]] = {
    "torchfuse": partial(_compile, backend="torchfuse"),
    "inductor": partial(_compile, backend="inductor"),
    "eager": lambda function: function,
    # Inference only: it takes a module's weights as constants, and folds and packs them once.
    "frozen": partial(_compile, backend="inductor", options={"freezing": True}),
}
PEERS = ("inductor", "eager", "frozen")


def add_argument(parser: argparse.ArgumentParser, peers: Sequence[str] = PEERS) -> None:
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers, help="default: all")


def checked_calls(
    function: Function,
    peers: Iterable[str],
    bind: Callable[[Function], Call],
    check: Callable[[str, Call], None],
) -> dict[str, Call]:
    """A call for torchfuse and for each peer, compiled afresh and passed by `check`.

    `bind` gives one side's form of `function` its arguments.
    """
    torch.compiler.reset()
    calls = {}
    for side in dict.fromkeys(["torchfuse", *peers]):
        calls[side] = bind(COMPILERS[side](function))
        # Dynamo reads this setting too, while it traces, and it cannot see a backend's options.
        with inductor_config.patch(freezing=side == "frozen"):
            check(side, calls[side])
    return calls
