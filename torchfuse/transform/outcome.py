"""What a traced call gave and changed, so that a later call can give and change the same."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchfuse.transform.contents import Contents, Entry, Holder, build, fill


@dataclass(frozen=True)
class Outcome:
    """What a call returns, and what it changes in the containers and objects that it is given."""

    entries: list[Entry]
    result: int
    changes: dict[int, Holder]
    #: The entries of the arguments that those two name, and the entries that the graph computes.
    given: list[int]
    computed: list[int]

    @classmethod
    def of(cls, contents: Contents, result: Any) -> Outcome:
        count = len(contents.entries)
        number, changes = contents.read_outcome(result)
        made = contents.entries[count:]
        parts = (k for each in (*changes.values(), *made) for k in getattr(each, "parts", ()))
        given = sorted(k for k in {number, *changes, *parts} if k < count)
        computed = [
            k for k in range(count, count + len(made)) if torch.is_tensor(contents.things[k])
        ]
        return cls(contents.entries, number, changes, given, computed)


def finish(outcome: Outcome, given: Sequence[Any], computed: Sequence[Any]) -> Any:
    """Makes a call's changes, and gives its result."""
    made = dict(zip((*outcome.given, *outcome.computed), (*given, *computed), strict=True))
    for number, holder in outcome.changes.items():
        fill(made[number], holder.keys, [build(outcome.entries, k, made) for k in holder.parts])
    return build(outcome.entries, outcome.result, made)
