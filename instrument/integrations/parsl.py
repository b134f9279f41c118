"""Parsl: `enable(dfk)` makes each try of each app a monitored span, under the span that called the app.

Parsl has no hook around a task, so three methods are wrapped, on the objects that were given:
the kernel's `submit`, which runs in the caller's thread and so knows the parent; its `launch_task`, which runs later
in another thread and knows the task; and the executor's `submit`, which comes after the memoizer has had its look.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import parsl
from parsl.app.errors import RemoteExceptionWrapper
from parsl.app.futures import DataFuture
from parsl.dataflow.dflow import DataFlowKernel
from parsl.dataflow.futures import AppFuture
from parsl.executors import HighThroughputExecutor, ThreadPoolExecutor

from instrument import _settings
from instrument._capture import engines
from instrument._guard import guarded, warn_once
from instrument._journal import engine
from instrument._real import os
from instrument.integrations import _gather, _submission
from instrument.integrations._submission import Submission

__all__ = ["enable", "gather"]

# A task goes to a worker pool at random. After this many tries for each pool, one is missed with odds of 1 in 160,000.
_ASKS_PER_POOL = 12
_MARK = "_instrument_wrapped"
_LIMITS = "_instrument_limits"
_launching = threading.local()


def enable(
    dfk: DataFlowKernel | None = None, *, max_memory: int | str | None = None, max_time: float | str | None = None
) -> DataFlowKernel:
    """Record the apps that are called on `dfk` from now on, and return it. By default it is the loaded one.

    `max_memory` and `max_time` hold for each try, as in `monitored`.
    """
    dfk = _kernel("enable", dfk)
    vars(dfk)[_LIMITS] = engines.limits_for("Parsl", max_memory, max_time)
    if not _is_wrapped(dfk):
        _replace(dfk, submit=_noting_the_parent(dfk), launch_task=_noting_the_task(dfk.launch_task))
    return dfk


def _kernel(caller: str, dfk: object) -> DataFlowKernel:
    dfk = parsl.dfk() if dfk is None else dfk
    if not isinstance(dfk, DataFlowKernel):
        raise TypeError(f"{caller}() takes what parsl.load(config) returns, not {type(dfk).__name__}")
    return dfk


def _is_wrapped(target: object) -> bool:
    return _MARK in vars(target)


def _replace(target: object, **methods: Callable[..., Any]) -> None:
    vars(target).update({**methods, _MARK: True})


class _Keywords(dict[str, Any]):
    """An app's keyword arguments, which Parsl keeps in the task's record from before any thread can launch it."""

    submission: Submission | None = None
    limits: engines.Limits | None = None


def _noting_the_parent(dfk: DataFlowKernel) -> Callable[..., Any]:
    submit = dfk.submit

    @functools.wraps(submit)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with guarded("noting who called a Parsl app"):
            keywords = _Keywords(kwargs["app_kwargs"] if "app_kwargs" in kwargs else args[5])
            keywords.submission, keywords.limits = _submission.of_this_call("parsl"), vars(dfk)[_LIMITS]
            if "app_kwargs" in kwargs:
                kwargs["app_kwargs"] = keywords
            else:
                args = (*args[:5], keywords, *args[6:])
        return submit(*args, **kwargs)

    return wrapper


def _noting_the_task(launch_task: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(launch_task)
    def wrapper(task_record: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        with guarded("describing a Parsl task"):
            submission = getattr(task_record["kwargs"], "submission", None)
            if submission is not None and _prepare(task_record["dfk"].executors.get(task_record["executor"])):
                described = submission.with_attributes(_describe(task_record))
                _launching.task = task_record["func_name"], described, task_record["kwargs"].limits
        try:
            return launch_task(task_record, *args, **kwargs)
        finally:
            _launching.task = None

    return wrapper


def _describe(record: Mapping[str, Any]) -> dict[str, Any]:
    attributes = {
        engine.TASK_ID: _task_id(record),
        engine.TRY: record["try_id"],
        "instrument.parsl.run_id": record["dfk"].run_id,
        "instrument.parsl.task_id": record["id"],
        "instrument.parsl.executor": record["executor"],
    }
    if dependencies := dict.fromkeys(_task_id(each) for future in record["depends"] for each in _sources(future)):
        attributes[engine.DEPENDENCIES] = tuple(dependencies)
    return attributes


def _sources(future: Future[Any]) -> Iterator[Mapping[str, Any]]:
    """The future of a file stands for the task that writes or stages it, and a join app's also for those it joins."""
    waiting, seen = [future], set()
    for each in waiting:
        if isinstance(each, DataFuture):
            waiting.append(each.parent)
        elif isinstance(each, AppFuture) and each not in seen:
            seen.add(each)
            yield each.task_record
            joins = each.task_record.get("joins")
            waiting += [joins] if isinstance(joins, Future) else joins or ()


def _task_id(record: Mapping[str, Any]) -> str:
    """Each kernel counts from 0, and a run may have several."""
    return f"{record['dfk'].run_id[:8]}-{record['id']}"


def _prepare(executor: Any) -> bool:
    """Done at launch, because executors can be added to a running kernel."""
    if not isinstance(executor, HighThroughputExecutor | ThreadPoolExecutor):
        # Some others look into a task's function and arguments, to find files or source code.
        if executor is not None:
            kind = type(executor).__name__
            warn_once(
                kind,
                f"tasks on Parsl's {kind} are not recorded, and have no limits. "
                "Put @monitored on their functions instead.",
            )
        return False
    if not _is_wrapped(executor):
        _replace(executor, submit=_running_monitored(executor.submit))
    return True


def _running_monitored(submit: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(submit)
    def wrapper(func: Any, resource_specification: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (task := getattr(_launching, "task", None)) is None:
            return submit(func, resource_specification, *args, **kwargs)
        name, submission, limits = task
        return submit(_Monitored(func, name, limits), resource_specification, submission, *args, **kwargs)

    return wrapper


class _Monitored:
    """Runs an app on the worker. Equal for the same app, so that Parsl's cache still pickles each app once."""

    def __init__(self, function: Callable[..., Any], name: str, limits: engines.Limits | None) -> None:
        self._limits = limits
        self._function = function
        self.__name__ = name

    def __hash__(self) -> int:
        return hash(self._function)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Monitored) and (other._function, other._limits) == (self._function, self._limits)

    def __repr__(self) -> str:
        return repr(self._function)

    def __call__(self, submission: Submission, /, *args: Any, **kwargs: Any) -> Any:
        worker, attributes = _describe_worker(submission)
        attempt = _submission.TaskTry(self.__name__, submission.with_attributes(attributes), worker).__enter__()
        error = None
        try:
            result = engines.limited(self._function, self._limits, self.__name__)(*args, **kwargs)
            # An app does not raise: it returns its exception, for the kernel to raise.
            if isinstance(result, RemoteExceptionWrapper):
                error = result.e_value
            return attempt.returned(result)
        except BaseException as raised:
            error = raised
            raise
        finally:
            attempt.__exit__(None if error is None else type(error), error, None)
            del error  # Its traceback holds this frame.


def _describe_worker(submission: Submission) -> tuple[str | None, dict[str, str]]:
    """The name of this process, if it is a worker, and the attributes that only the worker knows."""
    if submission.local is not None:
        return None, {engine.WORKER: threading.current_thread().name}
    block, pool, rank = (os.environ.get(f"PARSL_WORKER_{name}") for name in ("BLOCK_ID", "POOL_ID", "RANK"))
    worker = f"{pool}-{rank}" if pool and rank else None
    return worker, {"instrument.parsl.block_id": block} if block else {}


def gather(dfk: DataFlowKernel | None = None, *, timeout: float | str = 60) -> bool:
    """Copy what the workers recorded into this process's run, where they share no folder. True if all of it came.

    Call it when the tasks are done, and before the blocks end. `timeout` is for each reply.
    """
    executors, seconds = _kernel("gather", dfk).executors, _settings.parse_duration(timeout)
    whole = False
    with guarded("gathering from Parsl's workers"):
        remote = [each for each in executors.values() if isinstance(each, HighThroughputExecutor) and _is_wrapped(each)]
        results = [_gather_from(executor, seconds) for executor in remote]
        whole = all(results)
    return whole


def _gather_from(executor: HighThroughputExecutor, timeout: float) -> bool:
    pools = executor.connected_managers()
    unheard = {pool["manager"] for pool in pools}
    if not unheard:
        warn_once("gather", f"executor {executor.label!r} has no workers left. Call gather() before its blocks end.")
        return False

    def ask(request: _gather.GatherRequest) -> _gather.Reply:
        # Straight to the executor, so that the kernel does not count it as a task.
        future: Future[tuple[str, _gather.Reply]] = executor.submit(_serve, {}, request)
        pool, reply = future.result(timeout)
        unheard.discard(pool)
        return reply

    patience = _ASKS_PER_POOL * len(unheard) if len(unheard) > 1 else 1
    # With the variables: a request may be what starts a worker's recorder, and tasks may follow.
    whole = _gather.gather({executor.label: ask}, engines.carrier_for_workers(), patience=patience)
    if whole and unheard:
        warn_once(
            "gather",
            f"{len(unheard)} of the worker pools of executor {executor.label!r} took no request. "
            "Call gather() again when they are idle.",
        )
    missed = _missed_blocks(set(executor.connected_blocks()) - {pool["block_id"] for pool in pools})
    if missed:
        _gather.warn_of_departed("block", missed)
    return whole and not unheard and not missed


def _missed_blocks(departed: set[str]) -> set[str]:
    if not departed:
        return departed
    finished = [each for each in _gather.finished_processes() if each.process.block_id is not None]
    # Where blocks write to this very folder, one that left no journal has run no task.
    if not all(each.is_copy for each in finished):
        return set()
    return departed - {each.process.block_id for each in finished}


def _serve(request: _gather.GatherRequest) -> tuple[str, _gather.Reply]:
    return os.environ.get("PARSL_WORKER_POOL_ID", ""), _gather.serve(request)
