"""How high a path's true peak can have been, where its figure is a lower bound."""

from __future__ import annotations

from instrument._analysis import functions
from instrument._analysis.summary import Node, Summary


def by_path(summary: Summary) -> dict[Node, int]:
    """No higher than the exact peak of a task around it, or than its process's. Empty if those are not known."""
    peaks = [process.peak_memory for process in summary.processes if summary.tree.is_the_jobs(process)]
    is_known = None not in peaks and not summary.retired_processes
    bounds: dict[Node, int | None] = {summary.root: max(filter(None, peaks), default=None) if is_known else None}
    found = {}
    for node in (summary.root, *summary.root.walk()):
        bound, usage = bounds[node], node.usage
        if usage is not None and usage.peak_exact:
            bound = usage.peak_memory
        elif usage is not None and usage.peak_memory and not functions.of(summary).is_span(node):
            found[node] = usage.peak_memory  # A whole command has no earlier high below which a spike could hide.
        elif usage is not None and bound is not None and not usage.max_children:
            found[node] = bound
        bounds |= dict.fromkeys(node.children.values(), bound)
    return found
