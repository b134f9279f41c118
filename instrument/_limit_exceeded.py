"""The exceptions that we raise in a program's own code."""

from __future__ import annotations


class LimitExceeded(Exception):
    """Raised by a task that has passed its `max_memory` or `max_time`.

    `name` is which of the two. `limit` and `value` are in bytes or seconds. `file` and `line` are where the task was.
    """

    __module__ = "instrument"

    def __init__(
        self, message: str = "", name: str = "", limit: float = 0, value: float = 0, file: str = "", line: int = 0
    ) -> None:
        # Pickling calls the class with the message, and then restores the rest.
        super().__init__(message)
        self.name, self.limit, self.value, self.file, self.line = name, limit, value, file, line


class TaskStopped(BaseException):
    """Unwinds a task that has passed its limit, and becomes `LimitExceeded` as it leaves that task.

    It is no `Exception`, so that code which logs errors or tries again lets it through.
    """
