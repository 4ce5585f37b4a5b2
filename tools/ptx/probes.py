"""What a function does besides its work when it is counted.

The lanes of a warp run one after another here, so each must say which request its access is part
of. A warp comes together again after a branch or a loop. So lanes are in one request if they are
at the same instruction, in the same turn of every loop around it and in the same call. A hash of
those turns, and the instruction's number, name the request.

Each register that is loaded from global memory also notes how many bytes its thread had asked for
by then. Its first use waits for those, which tells how many were in flight.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import networkx

from tools.ptx.scope import identifier, word_of
from tools.ptx.syntax import Block, Instruction, Label, names_in

_GLOBAL_LOAD = re.compile(r"ld(?!.*\.(shared|local|const|param))")


class Probes:
    def __init__(self, body: Block) -> None:
        code = [each for each in body.flattened() if isinstance(each, (Instruction, Label))]
        self._places = {id(each): k for k, each in enumerate(code, 1)}
        #: The innermost loop around each place, and the loops directly inside each loop. A loop
        #: goes by the place of its head, and the whole function by 0.
        self._loop_of: dict[int, int] = {}
        self._inner: dict[int, list[int]] = {}
        flow = _control_flow(code)
        self._find_loops(flow, flow, 0)
        self._loaded = _loaded_registers([each for each in code if isinstance(each, Instruction)])

    def declarations(self) -> Iterator[str]:
        yield "const u64 turn0 = thread.request;"
        yield from (f"u64 turn{head} = turn0;" for head in self._inner if head)
        yield from (f"u64 {_due(name)} = 0;" for name in sorted(self._loaded))

    def at(self, label: Label) -> str:
        head = self._places[id(label)]
        if head not in self._inner:
            return ""
        restarts = (f"turn{each} = turn{head};" for each in self._inner[head])
        return f"turn{head} = scrambled(turn{head} + {head}); {' '.join(restarts)}"

    def around(self, instruction: Instruction, work: str) -> str:
        place, verb = self._places[id(instruction)], instruction.mnemonic.split(".")[0]
        names = [[n for n in names_in(each) if n in self._loaded] for each in instruction.operands]
        results = names.pop(0) if names and verb not in ("st", "prefetch") else []
        sources = [_due(name) for each in names for name in each]
        if verb == "mov":  # ptxas drops most moves, so they do not wait.
            return work + "".join(f"{_due(name)} = {sources[-1]};" for name in results if sources)
        before = [f"await(thread, {each});" for each in sources]
        request = f"turn{self._loop_of[place]} + {2 * place}"
        if verb in ("ld", "st"):
            before.append(f"thread.request = {request};")
        elif verb == "call":
            before.append(f"thread.request = scrambled({request});")
        after = [f"{_due(name)} = thread.asked;" for name in results if verb == "ld"]
        return " ".join([*before, work, *after])

    def _find_loops(self, flow: networkx.DiGraph, body: networkx.DiGraph, loop: int) -> None:
        """The loops inside a loop are the cycles that are left once its head is taken out."""
        self._loop_of |= dict.fromkeys(body, loop)
        self._inner[loop] = []
        for cycle in networkx.strongly_connected_components(body):
            if len(cycle) > 1:
                entries = (k for k in cycle if not cycle.issuperset(flow.predecessors(k)))
                head = min(entries, default=min(cycle))
                self._inner[loop].append(head)
                self._find_loops(flow, flow.subgraph(cycle - {head}).copy(), head)


def _control_flow(code: Sequence[Instruction | Label]) -> networkx.DiGraph:
    labels = {each.name: k for k, each in enumerate(code, 1) if isinstance(each, Label)}
    flow = networkx.path_graph(len(code) + 2, networkx.DiGraph)
    for k, each in enumerate(code, 1):
        if isinstance(each, Instruction) and each.mnemonic.startswith(("bra", "ret", "trap")):
            if not each.guard:
                flow.remove_edge(k, k + 1)
            flow.add_edges_from((k, labels[word_of(to)]) for to in each.operands)
    return flow


def _loaded_registers(code: Sequence[Instruction]) -> set[str]:
    """Those that a load from global memory fills, directly or through moves."""
    moves = networkx.DiGraph()
    moves.add_node("")
    for each in code:
        if _GLOBAL_LOAD.match(each.mnemonic):
            moves.add_edges_from(("", name) for name in names_in(each.operands[0]))
        elif each.mnemonic.startswith("mov"):
            to, source = map(names_in, each.operands)
            moves.add_edges_from((a, b) for a in source for b in to)
    return networkx.descendants(moves, "")


def _due(register: str) -> str:
    return f"due_{identifier(register)}"
