"""Makes a scatter into an input write in place, so that a large cache is not copied."""

from __future__ import annotations

import torch
from torch import fx

from torchfuse.frontend.memory import Aliasing, is_aten
from torchfuse.torch_private import traced

aten = torch.ops.aten

_SCATTERS = """
    index_put index_copy index_add index_fill scatter scatter_add scatter_reduce
""".split()


def scatter_in_place(graph: fx.Graph) -> None:
    """Turns `x.copy_(index_put(x, ...))` into `x.index_put_(...)` where nothing can tell."""
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    if not copies:
        return
    aliasing = Aliasing(graph)
    position = {node: k for k, node in enumerate(graph.nodes)}
    for copy in copies:
        target, update = copy.args[:2]
        if not (is_aten(update) and update.target.overloadpacket.__name__ in _SCATTERS):
            continue
        operands: list[fx.Node] = []
        fx.map_arg((update.args[1:], update.kwargs), operands.append)
        later = [user for user in aliasing.users[target] if position[user] > position[update]]
        if (
            update.args[0] is target
            and target.op == "placeholder"
            and all(user is copy or user.op == "output" for user in later)
            and all(aliasing.owner[each] is not target for each in operands)
            and target not in aliasing.hidden
            and aliasing.is_private(update)
            and str(traced(update).stride()) == str(traced(target).stride())
        ):
            name, overload = update.target.__name__.split(".")
            update.target = getattr(getattr(aten, name + "_"), overload)
            copy.replace_all_uses_with(update)
            graph.erase_node(copy)
