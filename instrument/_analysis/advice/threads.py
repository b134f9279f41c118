"""Tasks in a thread pool that lost their parent."""

from __future__ import annotations

import re
from collections.abc import Iterator

from instrument import _units as units
from instrument._analysis.advice.wording import Advice, short
from instrument._analysis.summary import Node, Summary
from instrument._journal.model import Span

_LEAST_CPU, _TIMES_THE_PARENTS = 0.05, 2
_POOL = re.compile(r"pool|executor|worker|asyncio", re.IGNORECASE)
_MOST_STRAYS = 20


def unbound(summary: Summary) -> Iterator[Advice]:
    tasks = ((node, node.usage) for node in summary.root.walk() if not node.engine_tasks)
    cpu = {node: usage.cpu_time or 0.0 for node, usage in tasks if usage and usage.overlapped}
    strays = sorted((node for node in cpu if cpu[node] >= _LEAST_CPU), key=cpu.__getitem__, reverse=True)
    for stray in strays[:_MOST_STRAYS]:
        if parents := [
            node for node in cpu if _TIMES_THE_PARENTS * cpu[node] <= cpu[stray] and _waited_for(node, stray)
        ]:
            parent = max(parents, key=lambda node: node.depth)
            name, above = short(stray.name), short(parent.name)
            yield Advice(
                "unbound",
                f"{above} lacks the CPU of {name}, which ran on other threads.",
                f"{above} shows only its own "
                f"{units.duration(parent.usage.cpu_time if parent.usage else None)} of CPU, and the "
                f"{units.duration(cpu[stray])} of {name} stand beside it.",
                remedy=f"If it started that work, pass instrument.bind({name if name.isidentifier() else 'function'}) "
                "to the pool or thread.",
                background="A thread does not inherit the current span.",
            )
            return


def _waited_for(parent: Node, stray: Node) -> bool:
    if not parent.first_start <= stray.first_start <= stray.last_end <= parent.last_end:
        return False
    if stray.path[: parent.depth] == parent.path or parent.path[: stray.depth] == stray.path:
        return False
    return any(_is_inside(call, outer) for call in stray.slowest for outer in parent.slowest)


def _is_inside(call: Span, outer: Span) -> bool:
    if call.process is not outer.process or call.thread == outer.thread:
        return False
    # Two tasks that each have a thread of one pool are peers.
    ours, theirs = (call.process.threads.get(span.thread, "") for span in (outer, call))
    handed_over = ours == "MainThread" or (bool(_POOL.search(theirs)) and not _POOL.search(ours))
    return handed_over and outer.start_time <= call.start_time and call.end_time <= outer.end_time
