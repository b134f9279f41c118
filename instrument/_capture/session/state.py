"""All that this process remembers between one span and the next, in one object."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from instrument import _real
from instrument._capture.core.hot import Switch
from instrument._guard import Restarts

if TYPE_CHECKING:
    from collections.abc import Callable

    from opentelemetry.context import Context

    from instrument._capture.monitor import ResourceMonitor
    from instrument._capture.session.callers import Calls, Carrier
    from instrument._capture.session.recorder import Recorder
    from instrument._capture.session.root_process import RootProcess


class Session(Switch):
    """A forked child inherits it, except for what `current.after_fork` resets."""

    def __init__(self) -> None:
        self.recorder, self.off = None, False
        self.recorders: list[Recorder] = []
        """Every recorder that this process has started and not left, the one last used at the end."""
        self.lock = _real.thread.RLock()
        """Held while the recorder changes. A fork waits for it: a child cannot finish another thread's import."""
        self.starting = False
        self.failed_starts = Restarts()
        self.is_wrapper = False
        """This process is `instrument run` or `instrument attach`."""
        self.command: list[str] = []
        """What `instrument run` runs. Only the script is recorded."""
        self.attached: dict[str, Any] = {}
        """For `instrument attach`, the facts of its target, which replace this process's own."""
        self.parent_records: bool | None = None
        self.root_process: RootProcess | None = None
        self.run_folders: dict[tuple[str, str | None], str] = {}
        """By the `dir` and `run_id` settings. Remembered, so that a change of directory does not start a new run."""
        self.unexported: set[str] = set()
        """Folders whose runs are never exported, such as that of `testing.capture()`."""
        self.stoppers: dict[str, int] = {}
        """The modules of multiprocessing that note each worker that they stop, and the pid that made them do so."""
        self.monitors: dict[ResourceMonitor, Recorder] = {}

        # A worker that runs another process's calls.
        self.calls: dict[str | None, Calls] = {}
        """Those that are running, by their caller's run."""
        self.caller: Carrier | None = None
        """The one whose settings are in force."""
        self.borrowed_settings: dict[str, Any] = {}
        self.displaced_settings: dict[str, Any] = {}
        self.has_own_run = False
        self.choose_recorder: Callable[[bool], Recorder | None] | None = None
        """Set while the calls of several callers overlap. `recorder` is then None."""

        # A client that submits tasks outside any span.
        self.engine_roots: dict[tuple[str, str], Context] = {}
        """The span that such tasks go under, by engine and run folder."""
        self.engine_roots_lock = _real.thread.allocate_lock()


session = Session()
