"""What a target makes of a kernel, and the parts of making it that targets share."""

from __future__ import annotations

import hashlib
import re
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import zip_longest
from typing import TypeVar

import torch

from torchfuse.ir.dtypes import NAMES
from torchfuse.ir.index import Axis, Index, evaluate
from torchfuse.ir.layout import volume
from torchfuse.ir.scalar import Load
from torchfuse.ir.term import Rewriter, axes_of
from torchfuse.kernel.build import Kernel, Parameter
from torchfuse.kernel.section import INPUT, Section
from torchfuse.kernel.size_class import SizeClass
from torchfuse.kernel.stages import Workspace, repeats_a_write_in_place, unfuse, workspace_name
from torchfuse.kernel.sweeps import plan_sweeps

Nest = TypeVar("Nest")
#: Stands for a kernel's name until its text, which the name is derived from, is complete.
NAME = "@name@"


@dataclass(frozen=True)
class Launch:
    #: Added to the schedule's name to give the function's.
    suffix: str
    blocks: Index
    threads: int


@dataclass(frozen=True)
class Schedule:
    """Every function takes the kernel's parameters, the workspaces, then the symbols."""

    name: str
    prelude: str
    text: str
    launches: tuple[Launch, ...]
    workspaces: dict[torch.dtype, Index]
    #: Python conditions on the symbols, under which this schedule is the right one.
    guards: list[str]
    #: Stages that run one after the other. The CPU runs them all in one call.
    stages: int
    reduce_methods: tuple[str, ...]
    bytes_moved: int

    @property
    def source(self) -> str:
        return f"{self.prelude}\n{self.text}"


@cache
def headers(*paths: str) -> str:
    return "".join(files(__package__).joinpath(path).read_text("utf-8") for path in paths)


def in_stages(
    sections: Iterable[Section], workspace: Workspace, plan: Callable[[Section], list[Nest]]
) -> list[list[Nest]]:
    """Sections are independent, so the first nests of all run together, then the second ones."""
    chains = []
    for section in sections:
        pieces = unfuse(section, workspace) if repeats_a_write_in_place(section) else [section]
        chains.append([nest for piece in pieces for nest in plan(piece)])
    return [[nest for nest in stage if nest] for stage in zip_longest(*chains)]


def all_parameters(kernel: Kernel, workspaces: Iterable[torch.dtype]) -> dict[str, Parameter]:
    extra = [Parameter(workspace_name(dtype), dtype) for dtype in workspaces]
    extra += [Parameter(symbol.name, torch.int64, "size") for symbol in kernel.symbols]
    return {parameter.name: parameter for parameter in (*kernel.parameters, *extra)}


def c_type(parameter: Parameter) -> str:
    """Each is 8 bytes wide."""
    if parameter.form != "tensor":
        return "f64" if parameter.dtype.is_floating_point else "i64"
    return f"{'const ' * is_read_only(parameter)}{NAMES[parameter.dtype]}*"


def is_read_only(parameter: Parameter) -> bool:
    return parameter.name.rstrip("0123456789") == INPUT


def named(kernel: Kernel, body: str) -> tuple[str, str]:
    """A readable name that no other text has, and the text under a comment that lists its ops."""
    ops = [re.sub(r"[^A-Za-z0-9_.]", "", op) for op in kernel.ops]
    words = dict.fromkeys(re.sub(r"^\w+\._*(native_)?|_*\..*$", "", op) for op in ops)
    comment = textwrap.fill(", ".join(ops), 100, initial_indent="// ", subsequent_indent="// ")
    text = f"{comment}\nnamespace tf {{\n\n{body}\n\n}}  // namespace tf\n"
    digest = hashlib.sha256(text.encode()).hexdigest()[:10]
    name = "_".join([*list(words)[:4], digest])
    return name, text.replace(NAME, name)


def bytes_moved(section: Section, sizes: SizeClass, rereads: bool = False) -> int:
    """By a nest's loads and stores. It `rereads` if a row is too long to stay close at hand."""
    accesses = section.accesses
    if rereads:
        swept = [term for sweep in plan_sweeps(section)[0] for term in sweep.terms()]
        again = [t for t in swept if isinstance(t, Load) and t.axes >= set(section.axes)]
        accesses = [*(each for each in accesses if each not in again), *again]
    return sum(_points(axes_of(a.offset), section, sizes) * a.dtype.itemsize for a in accesses)


def _points(axes: frozenset[Axis], section: Section, sizes: SizeClass) -> int:
    whole: Index = 1
    for position, limit in section.limits:
        if axes_of(position) <= axes:  # A ragged tile and its place make up the original axis.
            whole *= Rewriter(dict.fromkeys(axes_of(limit), 0))(limit)
            axes -= axes_of(position, limit)
    return evaluate(whole * volume(axes), sizes.values)
