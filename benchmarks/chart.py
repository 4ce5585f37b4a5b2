"""Draw the kernel benchmark's JSON file as a PNG beside it."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.workloads import SIZES

BARS = {"torchfuse": "#1f6feb", "eager": "#c4c9d0"}
BAR_HEIGHT = 0.38


def draw(path: Path) -> None:
    content = json.loads(path.read_text())
    panels = defaultdict(list)
    for result in content["results"]:
        panels[f"{result['dtype']}, {SIZES[result['size']] / 1e6:g} MB"].append(result)
    names = list(dict.fromkeys(result["workload"] for result in content["results"]))

    figure = Figure(figsize=(2.5 + 4 * len(panels), 1.8 + 0.3 * len(names)), layout="constrained")
    row = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (title, results) in zip(row, panels.items(), strict=True):
        _draw_panel(axes, title, results, names)
    row[0].set_yticks(range(len(names)), [name.replace("_", " ") for name in names])
    row[0].set_ylim(len(names) - 0.4, -0.6)
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside upper right", ncols=3)
    figure.supxlabel(f"Speed relative to Inductor ({content['machine']})", fontsize=9)
    figure.savefig(path.with_suffix(".png"), dpi=130)


def _draw_panel(axes: Axes, title: str, results: list[dict[str, Any]], names: list[str]) -> None:
    for position, (side, color) in enumerate(BARS.items()):
        speeds = [result["seconds"]["inductor"] / result["seconds"][side] for result in results]
        offset = (position - 0.5) * BAR_HEIGHT
        rows = [names.index(result["workload"]) + offset for result in results]
        bars = axes.barh(rows, speeds, BAR_HEIGHT, color=color, label=side)
        if side == "torchfuse":
            axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
            axes.set_title(f"{title}: geomean {geometric_mean(speeds):.2f}x", fontsize=11)
    axes.axvline(1, color="#24292f", linewidth=1, label="Inductor")
    axes.margins(x=0.1)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    draw(parser.parse_args().path)
