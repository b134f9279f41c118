"""What the gate needs to know of each path beyond its totals. `report --json` and a run's summary both store it."""

from __future__ import annotations

from typing import Any

from instrument._analysis import cpu_speed, cpu_wait, peak_bound, sensitivity
from instrument._analysis.curves import Curves
from instrument._analysis.summary import Node, Summary


class GateFigures:
    def __init__(self, summary: Summary, curves: Curves) -> None:
        self.waits = cpu_wait.by_path(summary, curves)
        self._speeds = cpu_speed.by_path(summary, curves)
        self._sampled_cpu = sensitivity.by_path(summary)
        self._peak_bounds = peak_bound.by_path(summary)

    def of(self, node: Node) -> dict[str, Any]:
        """With None for what is not known."""
        wait, speed = cpu_wait.as_json(self.waits.get(node)), cpu_speed.as_json(self._speeds.get(node))
        sampled_cpu = sensitivity.as_json(self._sampled_cpu.get(node))
        return wait | speed | sampled_cpu | {"peak_at_most": self._peak_bounds.get(node)}
