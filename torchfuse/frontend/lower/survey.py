"""What is known about an ATen graph before any node is lowered, and which tensors kernels take."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from torchfuse.frontend.memory import Aliasing
from torchfuse.frontend.passes import streams
from torchfuse.frontend.rules.table import Unsupported
from torchfuse.frontend.sizes import Sizes, is_strided
from torchfuse.ir.dtypes import NAMES
from torchfuse.targets import Target

MAX_RANK = 16


@dataclass(frozen=True)
class Survey:
    #: The devices that we generate kernels for, with the target of each.
    targets: Mapping[torch.device, Target]
    #: Those that we generate matrix products for, which is all of them or none.
    product_targets: Mapping[torch.device, Target]
    sizes: Sizes
    aliasing: Aliasing
    #: The nodes that no work may cross: waits, changes of stream, and writes with unknown readers.
    barriers: frozenset[fx.Node]
    #: Whether the graph has an op like `as_strided`, whose result depends on where in its storage
    #: a tensor lies, and not only on the tensor's elements.
    addresses_storage: bool

    @classmethod
    def of(
        cls, graph: fx.Graph, targets: Mapping[torch.device, Target], fuse_products: bool
    ) -> Survey:
        aliasing = Aliasing(graph)
        barriers = (n for n in graph.nodes if streams.is_barrier(n) or aliasing.writes_unseen(n))
        addresses_storage = any("as_strided" in str(node.target) for node in graph.nodes)
        products = targets if fuse_products else {}
        return cls(
            targets, products, Sizes(graph), aliasing, frozenset(barriers), addresses_storage
        )

    def objection_to(self, tensor: Any) -> str | None:
        """Why this traced result cannot be a value of the IR; None if it can."""
        if not isinstance(tensor, Tensor):
            return "it works on something other than tensors"
        if not is_strided(tensor) or tensor.is_neg():
            return "a tensor is sparse, nested or lazily negated"
        if tensor.dtype not in NAMES:
            return f"a tensor is of {tensor.dtype}"
        if not self.sizes.knows(*tensor.shape, *tensor.stride()):
            return "a shape depends on data"
        if tensor.dim() > MAX_RANK:
            return f"a tensor has more than {MAX_RANK} dimensions"
        return None

    def require_tensor(self, tensor: Any) -> None:
        if objection := self.objection_to(tensor):
            raise Unsupported(objection)

    def require_device(self, result: Tensor) -> None:
        if result.device not in self.targets:
            raise Unsupported(f"it runs on {result.device}, which is not the target")
        if result.device.type == "cpu" and not result.dim() and len(self.targets) > 1:
            raise Unsupported("it is arithmetic on a host scalar")


def as_list(result: Any) -> list[Any]:
    """The results of an op, whether it has one or several."""
    return list(result) if isinstance(result, (list, tuple)) else [result]
