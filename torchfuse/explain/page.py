"""The report as one offline page."""

from __future__ import annotations

import textwrap
from collections import Counter
from dataclasses import dataclass
from typing import Any

import jinja2
import networkx
import pygments
from pygments.formatters import HtmlFormatter
from pygments.lexers import CudaLexer

from torchfuse.explain.findings import Findings, GraphOutline, KernelReport
from torchfuse.explain.text import op_list, short, size_text, summary

_WIDTH, _HEIGHT, _COLUMN, _ROW = 200, 44, 216, 68
#: A layer with more units than this wraps onto further rows.
_UNITS_ACROSS = 3


@dataclass(frozen=True)
class _Box:
    x: float
    y: float
    unit: Any
    #: Its place in `Report.kernels`, if it is a kernel.
    number: int | None


def render(report: Findings) -> str:
    formatter = HtmlFormatter(nowrap=True)
    numbers = {id(kernel): k for k, kernel in enumerate(report.kernels)}
    bodies = {kernel.name: kernel.body for kernel in report.kernels}
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    environment.filters.update(
        size=size_text,
        short=short,
        op_list=op_list,
        shorten=lambda text: (
            textwrap.shorten(text, 30, placeholder=" …") if " " in text else text[:30]
        ),
        highlight=lambda text: pygments.highlight(text, CudaLexer(), formatter),
    )
    return environment.get_template("page.html").render(
        report=report,
        summary=summary(report),
        drawings=[_drawing(graph, numbers) for graph in report.graphs if graph.units],
        bodies=bodies,
        fallbacks=Counter(report.fallbacks),
        refusals=Counter(report.refusals),
        code_style=formatter.get_style_defs("pre"),
        box=(_WIDTH, _HEIGHT),
    )


def _drawing(outline: GraphOutline, numbers: dict[int, int]) -> dict[str, Any]:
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
            number = numbers[id(unit)] if isinstance(unit, KernelReport) else None
            boxes[k] = _Box(centre, y * _ROW + 4, unit, number)
    return {
        "title": outline.title,
        "size": (width, len(rows) * _ROW),
        "boxes": boxes.values(),
        "edges": [_path(boxes[start], boxes[end]) for start, end in outline.edges],
    }


def _path(start: _Box, end: _Box) -> str:
    """An edge that skips rows bows out to the side, around the boxes between."""
    top, bottom = start.y + _HEIGHT, end.y
    if bottom - top < _ROW:
        middle = (top + bottom) / 2
        return f"M{start.x},{top} C{start.x},{middle} {end.x},{middle} {end.x},{bottom}"
    left, right = start.x + _WIDTH / 2, end.x + _WIDTH / 2
    bow, top, bottom = max(left, right) + 36, top - _HEIGHT / 2, bottom + _HEIGHT / 2
    return f"M{left},{top} C{bow},{top} {bow},{bottom} {right},{bottom}"
