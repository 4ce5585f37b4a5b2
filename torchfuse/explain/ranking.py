"""Joins equal entries of a report, as from repeated layers, and puts the costliest first."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from torchfuse.explain.findings import Fallback, Findings, KernelReport, RefusedMerge
from torchfuse.explain.wording import short


@dataclass(frozen=True)
class Cost:
    """All the calls of one kernel, or of one ATen op."""

    #: As the profiler shows it.
    name: str
    units: list[Any]
    bytes_moved: int
    seconds: float | None
    #: Of the time, or of the bytes if nothing was measured.
    share: float


@dataclass(frozen=True)
class Remark:
    count: int
    text: str
    source_line: str
    #: What it costs: the time of an ATen call if that was measured, and else bytes.
    seconds: float | None = None
    size: int | None = None


def costs(report: Findings) -> list[Cost]:
    units: list[Any] = [*report.kernels, *report.fallbacks]
    total_seconds, total_bytes = _seconds(units), sum(each.bytes_moved for each in units)
    found = []
    for name, group in _grouped(units, profiler_name).items():
        seconds, moved = _seconds(group), sum(each.bytes_moved for each in group)
        share = (seconds or 0) / total_seconds if total_seconds else moved / (total_bytes or 1)
        found.append(Cost(name, group, moved, seconds, share))
    return sorted(found, key=lambda each: -each.share)


def remarks(report: Findings) -> dict[str, list[Remark]]:
    """What kept the compiler from doing more, under each heading that has any."""
    left = _grouped(report.fallbacks, lambda x: (f"{short(x.op)}: {x.reason}", x.source_line))
    refused = _grouped(report.refusals, lambda x: (x.producer, x.consumer, x.source_line))
    found = {
        "Graph breaks": [Remark(1, each.reason, each.source_line) for each in report.graph_breaks],
        "Left to ATen": [
            Remark(len(group), text, line, _seconds(group), sum(x.bytes_moved for x in group))
            for (text, line), group in left.items()
        ],
        "Merges refused": [*map(_refused, refused.values())],
    }
    return {
        heading: sorted(listed, key=lambda each: (-(each.seconds or 0), -(each.size or 0)))
        for heading, listed in found.items()
        if listed
    }


def _refused(group: list[RefusedMerge]) -> Remark:
    """A pair may be refused both as one nest and as a chain, but its value is stored once."""
    first, reasons = group[0], _grouped(group, lambda each: each.reason)
    text = f"{short(first.producer)} with {short(first.consumer)}: {'; '.join(reasons)}"
    size = max(sum(x.stored_bytes for x in each) for each in reasons.values())
    return Remark(len(group), text, first.source_line, size=size)


def profiler_name(unit: KernelReport | Fallback) -> str:
    if isinstance(unit, KernelReport):
        return f"torchfuse::{unit.name}"
    return re.sub(r"^(\w+)\.(\w+)\.\w+$", r"\1::\2", unit.op)


def _seconds(units: Iterable[Any]) -> float | None:
    times = [each.seconds for each in units if each.seconds is not None]
    return sum(times) if times else None


def _grouped(entries: Iterable[Any], key: Callable[[Any], Hashable]) -> dict[Any, list[Any]]:
    groups = defaultdict(list)
    for each in entries:
        groups[key(each)].append(each)
    return groups
