"""The two ends of a fused graph: nodes that find its tensors, and nodes that give its result."""

from __future__ import annotations

import keyword
import operator
import re
from functools import partial
from typing import Any

from torch import fx, nn

from torchfuse.transform.contents import (
    LITERALS,
    Constant,
    Contents,
    Holder,
    Layout,
    is_object,
    part_of,
)
from torchfuse.transform.graph import GraphWriter
from torchfuse.transform.outcome import Outcome, finish
from torchfuse.transform.state import state_of

#: The result has these attributes, which hide a child or a buffer of the same name.
OWN_NAMES = {*dir(fx.GraphModule), "meta"}


class Boundary:
    """FX pastes names and reprs into its code, so it is given only those that are safe there."""

    def __init__(self, writer: GraphWriter, examples: Contents) -> None:
        self._writer, self._graph, self._examples = writer, writer.graph, examples
        arguments = examples.entries[0]
        self._placeholders = [
            self._graph.placeholder(name if _is_name(name) else f"arg{k}_")
            for k, name in enumerate(arguments.keys)
        ]
        self._nodes: dict[int, fx.Node] = {}

    def inputs(self, module: nn.Module) -> list[fx.Node]:
        """A node for each tensor of the module's state, and then for each among the arguments."""
        state = [self._state(module, name) for name in state_of(module)]
        return [*state, *map(self._given, self._examples.numbers_of(Layout))]

    def result(self, outcome: Outcome, computed: list[fx.Node]) -> Any:
        given = [*map(self._given, outcome.given)]
        made = range(len(self._examples.entries), len(outcome.entries))
        new = (outcome.entries[n] for n in set(made).difference(outcome.computed))
        if not outcome.changes and all(map(_is_printable, new)):
            return finish(outcome, given, computed)
        held = self._graph.get_attr(self._writer.attribute("outcome", outcome))
        return self._graph.call_function(finish, (held, given, computed))

    def _state(self, module: nn.Module, name: str) -> fx.Node:
        parts = name.split(".")
        is_hidden = parts[0] in OWN_NAMES or any(map(keyword.iskeyword, parts))
        if re.fullmatch(r"[\w./:-]+", name) and not is_hidden:
            return self._graph.get_attr(name)
        getter = self._writer.attribute("state", partial(operator.attrgetter(name), module))
        return self._graph.call_method("__call__", (self._graph.get_attr(getter),))

    def _given(self, number: int) -> fx.Node:
        holder, position, key = self._examples.places[number]
        if holder == 0:
            return self._placeholders[position]
        if number not in self._nodes:
            thing, node = self._examples.things[holder], self._given(holder)
            pick: Any = part_of, (node, position)
            if isinstance(thing, (list, tuple, dict)) and type(key) in (int, str):
                pick = operator.getitem, (node, key)
            elif is_object(thing) and _is_name(key):
                pick = getattr, (node, key)
            self._nodes[number] = self._graph.call_function(*pick)
        return self._nodes[number]


def _is_name(text: Any) -> bool:
    is_word = type(text) is str and text.isascii() and text.isidentifier()
    return is_word and not keyword.iskeyword(text) and text not in ("self", "torch")


def _is_printable(entry: Any) -> bool:
    match entry:
        case Constant(_, thing):
            return type(thing) in LITERALS
        case Holder(kind, keys):
            return kind in (tuple, list, dict) and all(type(key) in (int, str) for key in keys)
    return False
