"""The spans with which a run opens, of which the stacks may have missed a part.

Without `instrument run`, the sampler starts beside the program, and on a crowded machine half a second later. A line
that ran then would seem to grow or shrink from run to run with the sampler's luck. The span around it knows better.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from instrument._analysis import functions
from instrument._analysis.cpu_wait import Wait
from instrument._analysis.summary import Node, Summary
from instrument._remote.states import State
from instrument._stacks import origin

_FIRST_SECONDS, _MOST_PATHS = 5.0, 20
_NEARLY_ALL, _LEAST_SECONDS = 0.9, 0.02


def rows(summary: Summary, cpu_waits: Mapping[Node, Wait]) -> list[dict[str, Any]]:
    """Each has a `path`, its `unsampled` seconds without waits for a CPU, and its `lines` that were sampled.

    Those are one `[file, line]` if that had nearly all of its samples, and else the first two.
    """
    stacks, zero = functions.of(summary), summary.start_time or 0
    late_by = stacks.time_before_sampler
    early = (node for node in summary.root.walk() if node.first_start < zero + _FIRST_SECONDS * 1e9)
    found = []
    for node in sorted(filter(stacks.is_span, early), key=lambda node: node.first_start):
        in_children = sum(_without_waits(child, cpu_waits) for child in node.children.values())
        own_time = _without_waits(node, cpu_waits) - in_children
        if own_time < _LEAST_SECONDS:
            continue
        seconds: dict[tuple[str, int], float] = defaultdict(float)
        for sample in stacks.by_path.get(node, ()):
            if sample.state is not State.RUNNABLE and sample.wall:
                seconds[origin.as_shown(sample.place.frame[1]), sample.place.frame[2]] += sample.wall
        sampled, lines = sum(seconds.values()), sorted(seconds, key=seconds.__getitem__, reverse=True)[:2]
        if lines and seconds[lines[0]] >= _NEARLY_ALL * sampled:
            del lines[1:]
        began_unseen = late_by and node.first_start < zero + (late_by + _LEAST_SECONDS) * 1e9
        unsampled = max(0.0, own_time - sampled) if began_unseen else 0.0
        found.append({"path": list(node.path), "unsampled": unsampled, "lines": list(map(list, lines))})
    return found[:_MOST_PATHS]


def _without_waits(node: Node, cpu_waits: Mapping[Node, Wait]) -> float:
    return node.total_time - (cpu_waits[node].seconds if node in cpu_waits else 0.0)
