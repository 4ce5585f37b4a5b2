"""The report: plain data, which prints as a table and saves as a page."""

from __future__ import annotations

import html
import os
import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class KernelReport:
    name: str
    pattern: str
    kind: str
    reduce_methods: tuple[str, ...]
    launches: int
    ops: tuple[str, ...]
    dominant_op: str
    operands: tuple[str, ...]
    results: tuple[str, ...]
    steps: tuple[str, ...]
    bytes_moved: int
    #: What the same ops read and write in eager. An op in several kernels counts in the first.
    eager_bytes: int
    source_line: str
    #: A translation unit that compiles alone.
    source: str = field(repr=False)
    #: The end of `source`, after the helpers.
    body: str = field(repr=False)


@dataclass(frozen=True)
class Fallback:
    op: str
    reason: str
    source_line: str


@dataclass(frozen=True)
class RefusedMerge:
    producer: str
    consumer: str
    reason: str
    source_line: str
    #: The reason as an identifier, such as "cycle".
    code: str


@dataclass
class GraphOutline:
    title: str
    units: list[KernelReport | Fallback] = field(default_factory=list)
    #: By position in `units`: the second reads what the first makes.
    edges: list[tuple[int, int]] = field(default_factory=list)


@dataclass
class Report:
    kernels: list[KernelReport] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    refusals: list[RefusedMerge] = field(default_factory=list)
    graphs: list[GraphOutline] = field(default_factory=list, repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page that needs no network."""
        Path(path).write_text(self._page(), "utf-8", "backslashreplace")

    def _page(self) -> str:
        from torchfuse.explain.page import render  # Its libraries are slow to import.

        return render(self)

    def _repr_html_(self) -> str:
        frame = 'style="width: 100%; height: 640px; border: 0" sandbox="allow-scripts"'
        return f'<iframe {frame} srcdoc="{html.escape(self._page())}"></iframe>'

    def __str__(self) -> str:
        return "\n".join(line.rstrip() for line in _table(self))


def summary(report: Report) -> str:
    moved = size_text(sum(kernel.bytes_moved for kernel in report.kernels))
    eager = size_text(sum(kernel.eager_bytes for kernel in report.kernels))
    return (
        f"Kernels: {len(report.kernels)}, moving {moved} where eager moves {eager}. "
        f"Left to ATen: {len(report.fallbacks)}. Merges refused: {len(report.refusals)}."
    )


def size_text(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def short(op: str) -> str:
    return re.sub(r"^(?:aten|prims)\._*(?:native_)?(\w+)\.\w+$", r"\1", op)


def op_list(ops: Sequence[str]) -> str:
    return ", ".join(op + f" x{n}" * (n > 1) for op, n in Counter(map(short, ops)).items())


def _table(report: Report) -> Iterator[str]:
    """Repeated layers give equal entries, which stand once with a count."""
    yield summary(report)
    first = {kernel.name: kernel for kernel in reversed(report.kernels)}
    rows = [("calls", "pattern", "kind", "moved", "eager", "ops")]
    for name, count in Counter(kernel.name for kernel in report.kernels).items():
        kernel = first[name]
        sizes = size_text(kernel.bytes_moved), size_text(kernel.eager_bytes)
        ops = textwrap.shorten(op_list(kernel.ops), 64, placeholder=" ...")
        rows.append((str(count), kernel.pattern, kernel.kind, *sizes, ops))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    if report.kernels:
        yield ""
        for row in rows:
            yield "  ".join(
                f"{c:{side}{w}}" for c, side, w in zip(row, "><<>><", widths, strict=True)
            )
    left = [(f"{short(each.op)}: {each.reason}", each.source_line) for each in report.fallbacks]
    refused = [
        (f"{short(each.producer)} with {short(each.consumer)}: {each.reason}", each.source_line)
        for each in report.refusals
    ]
    for heading, entries in (("Left to ATen", left), ("Merges refused", refused)):
        yield from ["", heading] * bool(entries)
        for (text, line), count in Counter(entries).items():
            yield f"{count:>5}  {text}"
            yield from [f"         {_printable(line)}"] * bool(line)


def _printable(line: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)
