"""Ray: write `@remote` for `@ray.remote`, and each try of a task or actor call is a monitored span.

Ray's only hook around a task is its own tracing. That needs a global `TracerProvider`, is chosen when the cluster
starts, and passes over generators. So the function is wrapped before Ray sees it, and the parent travels as one more
keyword argument, which only Ray's own check of the arguments is told about.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from instrument import _settings
from instrument._capture import engines
from instrument._guard import guarded
from instrument.integrations import _gather
from instrument.integrations.ray import _calls

__all__ = ["gather", "remote"]

# Python calls these by itself: on every attribute, to make a class or an object, or when modules are already gone.
_LEFT_ALONE = frozenset(
    f"__{name}__"
    for name in "class_getitem del delattr getattr getattribute init_subclass new setattr subclasshook".split()  # noqa: SIM905
)


def remote(
    target: Any = None, /, *, max_memory: int | str | None = None, max_time: float | str | None = None, **options: Any
) -> Any:
    """`ray.remote`, with the same options and the same result, for a function or class whose calls are recorded.

    `max_memory` and `max_time` hold for each call, as in `monitored`.
    """
    limits = engines.limits_for("Ray", max_memory, max_time)
    decorate: Any = ray.remote
    if target is None:
        return functools.partial(_make_remote, decorate(**options) if options or limits is None else decorate, limits)
    return _make_remote(functools.partial(decorate, **options), limits, target)


def _make_remote(decorate: Callable[[Any], Any], limits: engines.Limits | None, target: Any) -> Any:
    if inspect.isclass(target):
        return _carrying_to_init(decorate(_recording_subclass(target, limits)))
    if not inspect.isfunction(target):
        return decorate(target)  # Ray has the error for it.
    function = _calls.recorded(target, target.__qualname__.rpartition("<locals>.")[2], limits=limits)
    _calls.accept_submissions(function)
    made = decorate(function)
    made.remote.__signature__ = inspect.signature(target)
    return made


def _recording_subclass(cls: type, limits: engines.Limits | None) -> type:
    """A subclass, so that the class and its bases stay as they are."""

    class Recording(cls):  # type: ignore[misc]
        pass

    for name in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(Recording, name, getattr(cls, name))
    # Ray gives an actor an empty constructor where it has none, and runs it as a task.
    members = {"__init__": _no_init} | dict(inspect.getmembers(cls, _is_method))
    for name, member in members.items():
        declared: Any = member if member is _no_init else inspect.getattr_static(cls, name)
        kind = type(declared) if isinstance(declared, staticmethod | classmethod) else None
        function = declared.__func__ if kind else declared
        if name not in _LEFT_ALONE and inspect.isfunction(function):
            method = _recorded_method(function, cls.__name__, name, limits)
            setattr(Recording, name, kind(method) if kind else method)
    return Recording


def _is_method(member: object) -> bool:
    return inspect.isfunction(member) or inspect.ismethod(member)


def _no_init(self: object) -> None:
    pass


def _recorded_method(function: Any, class_name: str, name: str, limits: engines.Limits | None) -> Any:
    method = _calls.recorded(function, f"{class_name}.{name}", class_name, limits)
    # Ray takes a method's signature, kind and options from the end of the `__wrapped__` chain, and `inspect.signature`
    # stops at the first `__signature__`. So only the end of the chain has to declare our keyword.
    innermost = _calls.recorded(inspect.unwrap(function), name)
    _calls.accept_submissions(innermost)
    del innermost.__wrapped__
    method.__signature__, method.__wrapped__, method.__name__ = inspect.signature(function), innermost, name
    return method


def _carrying_to_init(actor_class: Any) -> Any:
    """Ray has no hook on the creation of an actor, so the object that was just made gets the two ways to create one."""
    options = actor_class.options

    @functools.wraps(options)
    def with_options(**actor_options: Any) -> Any:
        return _carrying(options(**actor_options))

    actor_class.options = with_options
    return _carrying(actor_class)


def _carrying(creator: Any) -> Any:
    create = creator.remote

    @functools.wraps(create)
    def with_submission(*args: Any, **kwargs: Any) -> Any:
        return create(*args, **_calls.with_submission(args, kwargs, is_stored=True))

    creator.remote = with_submission
    return creator


def gather(*, timeout: float | str = 60) -> bool:
    """Copy what the living nodes recorded into this process's run, where they share no folder. True if all of it came.

    `timeout` is for each reply.
    """
    seconds = _settings.parse_duration(timeout)
    nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    serve: Any = ray.remote(_gather.serve)

    def ask(node: str, request: _gather.GatherRequest) -> Any:
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        # No CPU, so that it runs on a node that is full.
        task = serve.options(name="instrument.gather", num_cpus=0, scheduling_strategy=there)
        return ray.get(task.remote(request), timeout=seconds)

    whole = False
    with guarded("gathering from Ray's nodes"):
        workers = {f"node {node['NodeID']}": functools.partial(ask, node["NodeID"]) for node in nodes}
        # With the variables: a request may be what starts a worker's recorder, and tasks may follow.
        whole = _gather.gather(workers, engines.carrier_for_workers())
    return whole
