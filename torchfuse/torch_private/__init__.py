"""Every use of torch's private API, so that a new release has one package to break.

Import from here, and not from its files. `__all__` has the names that are torch's own.
"""

from __future__ import annotations

from functorch.compile import aot_function, make_boxed_func, min_cut_rematerialization_partition
from torch._decomp import get_decompositions
from torch._decomp.decompositions import upsample_compute_output_size as resampled_size
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.output_code import OutputCode
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import suggest_memory_format as suggested_format
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    is_fake,
)
from torch.fx.experimental.symbolic_shapes import guard_or_true, statically_known_true
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy.functions import FloorDiv, Max, Mod, PythonMod

from torchfuse.torch_private.autograd import *
from torchfuse.torch_private.caches import *
from torchfuse.torch_private.calls import *
from torchfuse.torch_private.dynamo import *
from torchfuse.torch_private.modules import *
from torchfuse.torch_private.nodes import *
from torchfuse.torch_private.ops import *
from torchfuse.torch_private.sizes import *
from torchfuse.torch_private.tensors import *

__all__ = [
    "FakeTensorMode",
    "FloorDiv",
    "HigherOrderOperator",
    "Max",
    "Mod",
    "OpOverload",
    "OpOverloadPacket",
    "OutputCode",
    "PythonMod",
    "SerializableCallable",
    "TorchDispatchMode",
    "aot_autograd",
    "aot_function",
    "get_decompositions",
    "guard_or_true",
    "is_fake",
    "make_boxed_func",
    "min_cut_rematerialization_partition",
    "pytree",
    "resampled_size",
    "statically_known_true",
    "suggested_format",
]

DATA_DEPENDENT = (DataDependentOutputException, DynamicOutputShapeException)
