"""One handle for a journal: it finds the segments, judges whether the process is alive, and reads."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator

from instrument._journal import layout
from instrument._journal.liveness import Liveness, judge
from instrument._journal.model import State, facts_of
from instrument._journal.reader import Item, Reader
from instrument._kernel.refusals import exists
from instrument._real import time
from instrument._recording import clocks, inference


class Journal(Reader):
    """`process` and `facts` start out as the latest segment restates them, and reading brings them up to date."""

    def __init__(self, folder: str, name: str, segments: list[int], shifts: clocks.Shifts | None = None) -> None:
        super().__init__(folder, name)
        self.segments = segments
        self.is_program = name.startswith(layout.PROGRAM)
        self.liveness = Liveness("unknown")
        self.heartbeats = inference.Heartbeats(folder)
        self.facts = facts_of(self.process)
        if segments:
            self.peek(segments[-1])
        self.set_clock(shifts or {})

    def set_clock(self, shifts: clocks.Shifts) -> None:
        """Once its facts have told which host it was on."""
        self.facts.shift = shifts.get(clocks.clock_of(self.process), 0)
        self.clock_ahead = clocks.ahead(self.folder, self.process)
        if self.process.start_time is not None:
            self.process.start_time -= self.clock_ahead

    def judge(self) -> State:
        """Whether the process is alive now, if it is on this host. Only reading tells the rest."""
        self.liveness = judge(self.folder, self.process)
        return self.liveness.state

    def read(
        self,
        wanted: Callable[[int], bool] | None = None,
        *,
        alive: bool = False,
        progress: Callable[[], object] | None = None,
    ) -> Iterator[Item]:
        """What was written since the last call. Afterwards `process.state` is set, and `open` has the unended spans.

        `wanted` picks segments by number, and the latest is always read. `alive` spares the check on the process.
        """
        began = self.look(alive=alive)
        yield from self.read_segments([*filter(wanted, self.segments[:-1]), *self.segments[-1:]], progress)
        self.conclude(began)

    def look(self, *, alive: bool = False) -> int:
        """The first step of a reading: judge the process, and find new segments. Returns the time, for `conclude`."""
        began = time.time_ns()
        # In this order, or a span that ended just before its process died would pass for killed.
        self.liveness = Liveness("running") if alive else judge(self.folder, self.process)
        self._find_new_segments()
        if not self.segments:  # The size cap has removed the whole journal.
            self.liveness = Liveness("dead")
            self.open.clear()
        return began

    def conclude(self, began: int) -> None:
        """Set `process.state` after a reading that began at this time, with `liveness` as it was judged then."""
        exited = self.facts.exited and self.liveness.state != "running"
        if self.is_program and self.segments and not exited:
            self.liveness = inference.infer(self, self.liveness, began, self.heartbeats)
        self.process.state = "exited" if exited else self.liveness.state

    def skim(self) -> Journal:
        """Read only the latest segment, which has the process's facts and its open spans."""
        for _ in self.read(lambda number: False):
            pass
        return self

    def _find_new_segments(self) -> None:
        # Listing the folder for each journal would make a run of many processes quadratic.
        if self.segments and exists(layout.segment_path(self.folder, self.name, self.segments[-1])):
            while exists(layout.segment_path(self.folder, self.name, following := self.segments[-1] + 1)):
                self.segments.append(following)
        else:
            self.segments = layout.journals(self.folder).get(self.name, [])


def journals(
    folder: str, role: str = "", *, skip: Container[str] = (), shifts: clocks.Shifts | None = None
) -> list[Journal]:
    """A run's journals, or only those of programs or of samplers."""
    found = [
        Journal(folder, name, segments, shifts)
        for name, segments in layout.journals(folder).items()
        if name.startswith(role) and name not in skip
    ]
    for journal in found[1:]:
        journal.heartbeats = found[0].heartbeats
    return found
