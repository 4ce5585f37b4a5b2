"""The report as one offline page."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jinja2
import networkx
import pygments
from pygments.formatters import HtmlFormatter
from pygments.lexers import CudaLexer

from torchfuse.explain.findings import Fallback, Findings, GraphOutline, KernelReport
from torchfuse.explain.ranking import costs, profiler_name, remarks
from torchfuse.explain.wording import op_list, short, short_line, size_text, summary, time_text

_WIDTH, _HEIGHT, _COLUMN, _ROW = 180, 42, 192, 62
#: A layer with more units than this wraps onto further rows.
_UNITS_ACROSS = 3
_NEAR_ROWS = 8


@dataclass(frozen=True)
class _Box:
    x: float
    y: float
    unit: Any


def render(report: Findings) -> str:
    formatter = HtmlFormatter(nowrap=True)
    units = [*report.kernels, *report.fallbacks]
    numbers = {id(unit): k for k, unit in enumerate(units)}
    bodies = {kernel.name: kernel.body for kernel in report.kernels}
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    environment.filters.update(
        size=size_text,
        time=time_text,
        short=short,
        short_line=short_line,
        profiler_name=profiler_name,
        number=lambda unit: numbers[id(unit)],
        op_list=op_list,
        label=_label,
        highlight=lambda text: pygments.highlight(text, CudaLexer(), formatter),
    )
    return environment.get_template("page.html").render(
        units=units,
        costs=costs(report),
        summary=summary(report),
        drawings=[_drawing(graph) for graph in report.graphs if graph.units],
        bodies=bodies,
        remarks=remarks(report),
        code_style=formatter.get_style_defs("pre"),
        box=(_WIDTH, _HEIGHT),
    )


def _label(unit: KernelReport | Fallback) -> str:
    """A box has room for few ops, so the one that stands for the kernel comes first."""
    if isinstance(unit, Fallback):
        text = short(unit.op)
    else:
        text = op_list(sorted(unit.ops, key=lambda op: op != unit.dominant_op))
    return text if len(text) <= 24 else text[:23] + "…"


def _drawing(outline: GraphOutline) -> dict[str, Any]:
    graph = networkx.DiGraph()
    graph.add_nodes_from(range(len(outline.units)))
    graph.add_edges_from(outline.edges)
    layers = map(sorted, networkx.topological_generations(graph))
    rows = [
        layer[k : k + _UNITS_ACROSS]
        for layer in layers
        for k in range(0, len(layer), _UNITS_ACROSS)
    ]
    width = max(map(len, rows)) * _COLUMN + 48
    boxes = {}
    for y, row in enumerate(rows):
        for x, k in enumerate(row):
            unit, centre = outline.units[k], width / 2 + (x - (len(row) - 1) / 2) * _COLUMN
            boxes[k] = _Box(centre, y * _ROW + 4, unit)
    return {
        "title": outline.title,
        "size": (width, len(rows) * _ROW),
        "boxes": boxes.values(),
        "edges": [_edge(boxes[start], boxes[end]) for start, end in outline.edges],
    }


def _edge(start: _Box, end: _Box) -> dict[str, Any]:
    """A mask that every layer reads would hide the rest, so its far edges are drawn on demand."""
    is_far = end.y - start.y > _NEAR_ROWS * _ROW
    return {"path": _path(start, end), "ends": (start.unit, end.unit), "is_far": is_far}


def _path(start: _Box, end: _Box) -> str:
    """An edge that skips rows bows out to the side, around the boxes between."""
    top, bottom = start.y + _HEIGHT, end.y
    if bottom - top < _ROW:
        middle = (top + bottom) / 2
        return f"M{start.x},{top} C{start.x},{middle} {end.x},{middle} {end.x},{bottom}"
    left, right = start.x + _WIDTH / 2, end.x + _WIDTH / 2
    bow, top, bottom = max(left, right) + 36, top - _HEIGHT / 2, bottom + _HEIGHT / 2
    return f"M{left},{top} C{bow},{top} {bow},{bottom} {right},{bottom}"
