"""The log of how a pattern was made, which a report shows as a kernel's `steps`.

It is in postfix order: `init` pushes a pattern, `drop` changes the top one, a merge joins the top
two, and `return` names what the kernel stores.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    action: str
    #: The values that name the patterns it acts on.
    subjects: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.action} {', '.join(self.subjects)}"


Log = tuple[Entry, ...]
