"""Markdown tables and JSON files that say where their figures were measured."""

import json
import platform
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

_SIDE_NAMES = {"inductor": "Inductor", "onednn": "oneDNN"}


def machine(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return (
        f"{model[1] if model else platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{torch.get_num_threads()} threads, torch {torch.__version__}"
    )


class Table:
    """Prints each row as it arrives, so that an interrupted run still leaves its figures."""

    _NAME_WIDTH = 21

    def __init__(self, title: str, columns: Sequence[str], name_width: int = 0) -> None:
        self._name_width = max(name_width, self._NAME_WIDTH)
        self._widths = [self._name_width, *(max(len(column), 7) for column in columns[1:])]
        print(f"\n{title}\n")
        self.row(columns)
        self.row(["-" * self._name_width, *("-" * (width - 1) + ":" for width in self._widths[1:])])

    def row(self, cells: Sequence[str]) -> None:
        name, *figures = [*cells, *[""] * (len(self._widths) - len(cells))]
        padded = map(str.rjust, figures, self._widths[1:])
        print("|", " | ".join([name.ljust(self._name_width), *padded]), "|", flush=True)


def side_name(side: str) -> str:
    return _SIDE_NAMES.get(side, side)


def label(name: str, noisy: bool) -> str:
    return f"{name} (noisy)" if noisy else name


def save(stem: Path | None, device: str, records: Iterable[dict[str, Any]]) -> None:
    if stem is not None:
        stem.parent.mkdir(parents=True, exist_ok=True)
        content = {"machine": machine(device), "arguments": sys.argv[1:], "results": list(records)}
        Path(f"{stem}.json").write_text(json.dumps(content, indent=1) + "\n")
