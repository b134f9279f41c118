"""How far a task's GPU figures can be trusted."""

from __future__ import annotations

from instrument._analysis.summary import Node
from instrument._journal.usage import FIELDS

ROUGH = "~ rough: the GPU's sensors were too slow for the task, so it may be off by over a tenth"


def rough(node: Node) -> list[str]:
    """The fields of its usage that are an estimate for at least one call."""
    return [name for name in FIELDS if name in node.gpu_caveats and getattr(node.usage, name, None) is not None]


def notes(node: Node) -> list[str]:
    """Why one of its calls lacks a figure. Its totals are those of the other calls."""
    return sorted(node.gpu_caveats.difference(FIELDS))


def explained(node: Node) -> list[str]:
    """The notes as they follow a task's name."""
    lacks = "lacks a GPU figure" if node.count == 1 else "has calls that lack a GPU figure, and add nothing to it"
    return [f"{lacks}: {note}" for note in notes(node)]
