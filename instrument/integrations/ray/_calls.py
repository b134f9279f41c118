"""Both ends of one call in Ray: the caller adds a `Submission` to the arguments, and the worker takes it out again."""

from __future__ import annotations

import contextlib
import functools
import inspect
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import ray

from instrument._capture import decorators, engines
from instrument._capture.session.callers import ExportVariables
from instrument._guard import guarded
from instrument._journal import engine
from instrument.integrations import _submission
from instrument.integrations._submission import Submission, TaskTry

_KEYWORD = "_instrument_submission"
# An object's id ends in an index. A task's results come first, and what it `put` comes after this one.
_LAST_RESULT = 100_000_000
_FETCH_TIMEOUT = 30

Invocation = Callable[[Sequence[Any], Mapping[str, Any]], Any]


def accept_submissions(function: Any) -> None:
    """Have Ray add a submission to each call of `function`, and allow it when it checks the arguments."""
    signature = inspect.signature(function)
    submission = inspect.Parameter(_KEYWORD, inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = sorted([*signature.parameters.values(), submission], key=lambda parameter: parameter.kind)
    function.__signature__ = signature.replace(parameters=parameters)
    theirs = getattr(function, "__ray_invocation_decorator__", None)
    function.__ray_invocation_decorator__ = functools.partial(_adding_a_submission, theirs)


def _adding_a_submission(theirs: Callable[[Invocation], Invocation] | None, invoke: Invocation) -> Invocation:
    def ours(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return invoke(args, with_submission(args, kwargs))

    return ours if theirs is None else theirs(ours)


def with_submission(args: Sequence[Any], kwargs: Mapping[str, Any], *, is_stored: bool = False) -> Mapping[str, Any]:
    """`is_stored` is for a constructor, whose arguments Ray keeps in its control store for as long as the actor."""
    with guarded("noting who submitted a Ray task"):
        submission = _submission.of_this_call("ray")
        # Ray waits only for the references that are arguments themselves, not for those inside one.
        references = (each for each in (*args, *kwargs.values()) if isinstance(each, ray.ObjectRef))
        if dependencies := dict.fromkeys(each.task_id().hex() for each in references if _is_result(each)):
            submission = submission.with_attributes({engine.DEPENDENCIES: tuple(dependencies)})
        if is_stored and submission.carrier.variables:
            return {**kwargs, _KEYWORD: _StorableSubmission.of(submission)}
        return {**kwargs, _KEYWORD: submission}
    return kwargs


class _StorableSubmission(NamedTuple):
    """One whose variables, which may hold tokens, are in an object that ends with the process that put it."""

    submission: Submission
    reference: bytes
    """Pickled apart, because Ray warns of a reference among the arguments of an actor that may restart."""

    @classmethod
    def of(cls, submission: Submission) -> _StorableSubmission:
        variables = tuple(sorted((submission.carrier.variables or {}).items()))
        reference = _put(ray.get_runtime_context().get_worker_id(), variables)
        return cls(submission.with_variables(None), reference)

    def with_its_variables(self) -> Submission:
        try:
            variables = ray.get(pickle.loads(self.reference), timeout=_FETCH_TIMEOUT)
        except ray.exceptions.RayError:
            return self.submission  # A detached actor has restarted after its creator ended.
        return self.submission.with_variables(ExportVariables(variables))


@functools.lru_cache(maxsize=4)
def _put(connection: str, variables: tuple[tuple[str, str], ...]) -> bytes:
    """Once for each connection to a cluster. Ray keeps an object whose reference was pickled until its owner ends."""
    return bytes(ray.cloudpickle.dumps(ray.put(variables)))  # type: ignore[no-untyped-call]


def _is_result(reference: Any) -> bool:
    return int.from_bytes(reference.binary()[-4:], "little") <= _LAST_RESULT


def recorded(function: Any, name: str, actor_class: str | None = None, limits: engines.Limits | None = None) -> Any:
    """A function of the same kind, name and attributes, which records the calls that come with a submission."""
    call = _Call(function)
    call.name, call.actor_class, call.limits = name, actor_class, limits
    wrapper = decorators.wrap(call, contextlib.nullcontext, stepped=False)
    vars(wrapper).clear()
    return functools.update_wrapper(wrapper, function)


class _Call(functools.partial[Any]):
    """A `partial`, because `inspect` gives one the kind of its function."""

    name: str
    actor_class: str | None
    limits: engines.Limits | None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        submission, function, attempt = kwargs.pop(_KEYWORD, None), self.func, None
        # An actor that calls its own method passes no submission, and that is no task.
        if submission is not None:
            with guarded("describing a Ray task"):
                if isinstance(submission, _StorableSubmission):
                    submission = submission.with_its_variables()
                attempt = self._try(submission)
        try:
            if attempt is None:
                return function(*args, **kwargs)
            function = engines.limited(function, self.limits, self.name)
            if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
                return decorators.wrap(function, lambda: attempt, stepped=True)(*args, **kwargs)
            if inspect.iscoroutinefunction(function):
                return decorators.wrap(_awaited, lambda: attempt, stepped=True)(attempt, function, args, kwargs)
            with attempt:
                return attempt.returned(function(*args, **kwargs))
        except BaseException as error:
            decorators.hide_our_frames(error)
            raise

    def _try(self, submission: Submission) -> TaskTry:
        here: Any = ray.get_runtime_context()
        attributes = {
            engine.TASK_ID: here.get_task_id(),
            engine.TRY: _attempt(here),
            "instrument.ray.job_id": here.get_job_id(),
            "instrument.ray.node_id": here.get_node_id(),
            "instrument.ray.task_name": here.get_task_name() if hasattr(here, "get_task_name") else None,
            "instrument.ray.actor_id": here.get_actor_id(),
            "instrument.ray.actor_class": self.actor_class,
            "code.function.name": f"{self.func.__module__}.{self.name}",
            **{f"instrument.ray.resources.{name}": amount for name, amount in here.get_assigned_resources().items()},
        }
        known = {key: value for key, value in attributes.items() if value is not None}
        return TaskTry(self.name, submission.with_attributes(known), here.get_worker_id()[:12])


def _attempt(here: Any) -> int | None:
    """Ray has no public call for this. On an async actor's event loop its private one says 0 whatever the attempt."""
    try:
        core = here.worker.core_worker
        return None if core.current_actor_is_asyncio() else int(core.get_current_task_attempt_number())
    except AttributeError:
        return None


async def _awaited(attempt: TaskTry, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    try:
        return attempt.returned(await function(*args, **kwargs))
    except BaseException as error:
        decorators.hide_our_frames(error)
        raise
