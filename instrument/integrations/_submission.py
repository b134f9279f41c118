"""What travels with a Ray or Parsl task from where it is submitted to where it runs, and the span of one try."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from types import TracebackType
from typing import Any, NamedTuple, TypeVar

from opentelemetry.context import Context, get_current

from instrument._capture import engines
from instrument._capture.session.callers import ExportVariables
from instrument._guard import guarded
from instrument._journal import engine

T = TypeVar("T")


class Submission(NamedTuple):
    carrier: engines.Carrier
    attributes: dict[str, Any]
    local: Context | None = None
    """The submitter's own context, while the submission stays in its process. It also names the enclosing task."""

    def __repr__(self) -> str:
        # Parsl logs the arguments of each task.
        return "<instrument submission>"

    def __reduce__(self) -> tuple[Any, ...]:
        # As bytes, because Parsl's pickler is written in Python and takes its time over each object.
        return _unpack, (pickle.dumps((self.carrier, self.attributes)),)

    def with_attributes(self, attributes: Mapping[str, Any]) -> Submission:
        return self._replace(attributes={**self.attributes, **attributes})

    def with_variables(self, variables: ExportVariables | None) -> Submission:
        return self._replace(carrier=self.carrier._replace(variables=variables))


def _unpack(data: bytes) -> Submission:
    return Submission(*pickle.loads(data))


def of_this_call(engine_name: str) -> Submission:
    """For a task that is being submitted here and now. While recording is off, it tells the worker so."""
    if (local := engines.submitter(engine_name)) is None:
        local = get_current()
    return Submission(engines.carrier_for_workers(local, reread=False), {engine.NAME: engine_name}, local)


class TaskTry(engines.TaskWithSpan):
    """One try of a task, under the span that submitted it. `worker` names the process, if it is the engine's."""

    def __init__(self, name: str, submission: Submission, worker: str | None) -> None:
        super().__init__(name, submission.attributes)
        self._submission = submission
        self._worker = worker
        self._under: engines.Under | None = None

    def __enter__(self) -> TaskTry:
        submission = self._submission
        with guarded("joining the submitter's run"):
            under = engines.Under(submission.carrier if submission.local is None else submission.local)
            under.__enter__()
            self._under = under
            if self._worker is not None:
                engines.name_worker(self._worker)
            super().__enter__()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            super().__exit__(kind, error, traceback)
        finally:
            if self._under is not None:
                self._under.__exit__(kind, error, traceback)

    def returned(self, result: T) -> T:
        """Note the size of a result that knows its own. Any other would have to be serialized to find out."""
        with guarded("recording the size of a result"):
            if self.span is not None and (size := _size(result)) is not None:
                self._conclude({engine.RESULT_SIZE: size})
        return result


def _size(result: Any) -> int | None:
    if isinstance(result, bytes | bytearray):
        return len(result)
    try:
        # Asked of the type first, so that a proxy's `__getattr__` does not run.
        size = result.nbytes if hasattr(type(result), "nbytes") else None
    except Exception:
        return None  # A sparse tensor, for one, refuses.
    return size if type(size) is int else None
