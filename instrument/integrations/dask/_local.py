"""Records the tasks of Dask's local schedulers, through their callbacks."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import dask.local
from dask.utils import key_split

from instrument._capture import engines
from instrument._guard import guarded
from instrument._journal import engine
from instrument.integrations.dask._task import MOST_DEPENDENTS, RecordedNode, attributes_of

# Our entry in the scheduler's state, which lasts for one computation.
_OURS = "instrument"
_limits: engines.Limits | None = None
_dasks_callbacks = vars(dask.local)["local_callbacks"]


def enable(limits: engines.Limits | None) -> None:
    """A registered callback would not do: Dask hides all of those while any computation runs, on any thread."""
    global _limits
    _limits = limits
    vars(dask.local)["local_callbacks"] = _with_our_callbacks


@contextlib.contextmanager
def _with_our_callbacks(callbacks: Any = None) -> Iterator[list[Any]]:
    # Each is (start, start_state, pretask, posttask, finish). In this order the program's own never see our wrapper.
    first = None, None, None, _after_task, _finish
    last = None, _start, _before_task, None, None
    with _dasks_callbacks(callbacks) as theirs:
        yield [first, *theirs, last]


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
        graph[key] = RecordedNode(graph[key], key_split(key), attributes, links, parent, ending, _limits)


def _after_task(key: Any, result: Any, graph: dict[Any, Any], state: Any, worker: Any) -> None:
    _unwrap(key, graph)


def _finish(graph: dict[Any, Any], state: dict[str, Any], failed: bool) -> None:
    for key in state.get("running", ()):
        _unwrap(key, graph)


def _unwrap(key: Any, graph: dict[Any, Any]) -> None:
    if isinstance(node := graph.get(key), RecordedNode):
        graph[key] = node.node
