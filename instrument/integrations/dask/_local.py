"""Records the tasks of Dask's local schedulers, through their callbacks."""

from __future__ import annotations

import itertools
from typing import Any

from dask.callbacks import Callback
from dask.utils import key_split

from instrument._capture import engines
from instrument._guard import guarded
from instrument._journal import engine
from instrument.integrations.dask._task import MOST_DEPENDENTS, Recorded, attributes_of

# Our entry in the scheduler's state, which lasts for one computation.
_OURS = "instrument"
_limits: engines.Limits | None = None


def enable(limits: engines.Limits | None) -> None:
    global _limits
    _limits = limits
    Callback.active.add((None, _start, _before_task, _after_task, None))


def _start(graph: Any, state: dict[str, Any]) -> None:
    with guarded("recording a Dask computation"):
        if (parent := engines.submitter("dask")) is not None:
            state[_OURS] = parent, {}


def _before_task(key: Any, graph: dict[Any, Any], state: dict[str, Any]) -> None:
    if _OURS not in state:
        return
    with guarded("recording a Dask task"):
        parent, spans = state[_OURS]

        def ending(attributes: dict[str, Any], link: str) -> None:
            spans[key] = link

        dependencies = state["dependencies"][key]
        dependents = sorted(map(str, itertools.islice(state["dependents"][key], MOST_DEPENDENTS)))
        attributes = attributes_of(key, dependencies, dependents) | {engine.TRY: 0}
        links = [spans[each] for each in dependencies if each in spans]
        # The graph is the scheduler's own copy.
        graph[key] = Recorded(graph[key], key_split(key), attributes, links, parent, ending, _limits)


def _after_task(key: Any, result: Any, graph: dict[Any, Any], state: Any, worker: Any) -> None:
    if isinstance(node := graph.get(key), Recorded):
        graph[key] = node.node
