"""AOTAutograd's cache, `aot_compile` and cache artifacts."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._dynamo.aot_compile_types import (
    BundledAOTAutogradSerializableCallable,
)
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._inductor import config as inductor_config
from torch._inductor.codecache import torch_key
from torch._inductor.output_code import OutputCode
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.compiler._cache import CacheArtifactManager
from torch.utils import _pytree as pytree


@contextmanager
def autograd_cache(tag: str, compile_one: Callable[..., Any]) -> Iterator[Any]:
    """Gives a compiler whose results AOTAutograd's cache stores, under keys that hold `tag`."""
    config: Any = torch.compiler.config
    # Bundled, so that the entry holds our programs; then backward cannot wait for its first call.
    settings = {"bundled_autograd_cache": True, "force_non_lazy_backward_lowering": True}
    with (
        torch._functorch.config.patch(settings),
        config.patch(cache_key_tag=config.cache_key_tag + tag),
        # Or the key holds the number of threads, which our kernels are told on each call.
        inductor_config.patch({"cpp.dynamic_threads": True}),
        # For the key, torch would import all of Inductor's code generators, which we never run.
        mock.patch("torch._inductor.codecache.init_backend_registration"),
        mock.patch("torch._inductor.codecache.torch_key", _torch_key),
        # It would start CUDA, even for a graph on the CPU. The tag names the graph's GPUs.
        mock.patch("torch._inductor.codecache.CacheBase.get_system", dict),
    ):
        yield SerializableAOTDispatchCompiler(OutputCode, compile_one)


def _torch_key() -> bytes:
    """Torch hashes all its source in each process. A release is known by its version and commit."""
    if "git" in torch.__version__:
        return torch_key()
    return repr((torch.__version__, torch.version.git_version, sys.version_info[:2])).encode()


def library_choices() -> tuple[Any, ...]:
    """Flags that pick ATen's ops for attention, convolutions and norms, and so their strides."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return (
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cuda.fp16_bf16_reduction_math_sdp_allowed(),
        torch._C._get_sdp_priority_order(),
        cudnn.enabled,
        cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        torch.backends.mkldnn.enabled,  # type: ignore[attr-defined]
    )


def devices_seen(module: torch.fx.GraphModule) -> list[torch.device]:
    """Those of the tensors in a graph of Dynamo's."""
    values = pytree.tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    return [*dict.fromkeys(x.device for x in values if isinstance(x, torch.Tensor))]


def is_compiling_ahead() -> bool:
    """Whether the backend was called by `aot_compile`, which needs a result that can be saved."""
    config = torch._functorch.config
    return bool(config.force_autograd_cache and config.bundled_autograd_cache)


@contextmanager
def autograd_entry(compile_one: Callable[..., Any]) -> Iterator[Any]:
    """Gives a compiler for which AOTAutograd traces afresh, and makes a cache entry to be saved."""
    with (
        tempfile.TemporaryDirectory(prefix="torchfuse-") as folder,
        mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=folder),
        torch._functorch.config.patch(
            enable_autograd_cache=True, enable_remote_autograd_cache=False
        ),
        autograd_cache(folder, compile_one) as compiler,
    ):
        yield compiler


def dump_autograd(compiled: Callable[..., Any]) -> bytes:
    """AOTAutograd's wrappers around the compiled graphs, in a form that only this torch reads."""
    bundle = BundledAOTAutogradSerializableCallable
    return bundle.serialize_compile_artifacts(bundle(compiled))


def load_autograd(dumped: bytes) -> Callable[..., Any]:
    return BundledAOTAutogradSerializableCallable.deserialize_compile_artifacts(dumped)


class _LateArtifact:
    """Passes for an entry of AOTAutograd's cache. Its content is made only if it is saved."""

    def __init__(self, key: str, make: Callable[[], bytes]) -> None:
        self.key, self._make = key, make

    @staticmethod
    def type() -> str:
        return "aot_autograd"

    @property
    def content(self) -> bytes:
        CacheArtifactManager._ensure_cache_artifacts_registered()
        return self._make()


def offer_artifact(key: str, make: Callable[[], bytes]) -> None:
    """Has the next `save_cache_artifacts` call `make`, and hold what it gives."""
    waiting: list[Any] = CacheArtifactManager._new_cache_artifacts[_LateArtifact.type()]
    if not any(each.key == key for each in waiting):
        waiting.append(_LateArtifact(key, make))


def artifact_folder(key: str) -> Path:
    """Where `load_cache_artifacts` writes each artifact that has this key."""
    return Path(cache_dir(), "aotautograd", key)
