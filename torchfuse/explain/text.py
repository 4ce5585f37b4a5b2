"""The report as a table of text, and the wording that the page shares with it."""

from __future__ import annotations

import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from torchfuse.explain.findings import Findings


def summary(report: Findings) -> str:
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


def table(report: Findings) -> Iterator[str]:
    """Gives its lines. Equal entries, as from repeated layers, are shown once with a count."""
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
