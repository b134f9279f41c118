"""The report's table of GPU figures."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from instrument import _units as units
from instrument._analysis import gpu
from instrument._analysis.summary import Node
from instrument._views.screen import Screen

COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "GPU memory": ("peak_gpu_memory", units.size),
    "GPU busy": ("gpu_utilization", units.percent),
    "GPU energy": ("gpu_energy", units.energy),
}


def cell(node: Node, column: str) -> str:
    field, show = COLUMNS[column]
    return "~" * (field in gpu.rough(node)) + show(getattr(node.usage, field))


def footnotes(labels: Mapping[Node, str]) -> list[str]:
    """One line for each reason, however many tasks it holds for."""
    tasks: dict[str, list[str]] = {}
    for node, label in labels.items():
        for reason in gpu.explained(node):
            tasks.setdefault(reason, []).append(label)
    lines = [
        f"{names[0]}{f' (and {len(names) - 1:,} more)' * (len(names) > 1)} {units.printable(reason)}"
        for reason, names in tasks.items()
    ]
    return [gpu.ROUGH] * any(map(gpu.rough, labels)) + lines


def _used_a_gpu(node: Node) -> bool:
    if node.usage is None:
        return False
    return bool(node.gpu_caveats) or any(getattr(node.usage, field) is not None for field, _ in COLUMNS.values())


def longest(nodes: Iterable[Node], most: int) -> list[Node]:
    """Of the tasks that used a GPU."""
    return heapq.nlargest(most, filter(_used_a_gpu, nodes), key=lambda node: node.total_time)


def render(labels: Mapping[Node, str], screen: Screen) -> None:
    rows = [[label, *(cell(node, column) for column in COLUMNS)] for node, label in labels.items() if _used_a_gpu(node)]
    if rows:
        screen.line()
        screen.table(["task", *COLUMNS], rows)
        for line in footnotes(labels):
            screen.paragraph(line, "dim", indent="  ")
