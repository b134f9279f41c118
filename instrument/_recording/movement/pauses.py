"""A pause is a time in which nothing of a run moved. One rule says which pauses are stalls, live and afterwards."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from instrument._recording.stacks.places import Stack
from instrument._remote.states import Cause

SHORTEST_STALL = 5.0
SHORTEST_RECOVERED_STALL = 60.0
"""Both are seconds."""
TIMES_THE_LONGEST_EARLIER = 5
RUN_WORK_ELSEWHERE = "srun", "ssh", "docker", "podman", "kubectl"
"""These have a daemon start their command, so it is no descendant of ours. They sit still however hard it works."""


@dataclass(frozen=True, eq=False)
class PausedProcess:
    """A process that was alive in a pause. It need not be Python."""

    host: str | None
    space: str
    """Its pid namespace. The pids in a `Cause` are of the same one."""
    pid: int
    parent: int | None
    rank: int | None
    program: str | None
    """The name of its executable, or of an interpreter's script or module."""
    python: bool
    cores: float
    """The CPU that it used in the pause, with its native threads."""
    stopped: bool = False
    """By a signal, a debugger or a cgroup's freezer."""
    cause: Cause | None = None
    """For one that has no stacks or has an idle event loop, what its main thread is blocked on."""


@dataclass(frozen=True, eq=False)
class PausedThread:
    """Where a thread spent a pause. For one that polls, that is where it sleeps."""

    process: PausedProcess
    ident: int
    native: int
    main: bool
    stack: Stack
    """Innermost first. It ends with the thread's role, as `places.place` takes it."""
    cause: Cause | None
    since: int
    """When it came here, in nanoseconds since the epoch. That may be long before the pause began."""
    cores: float
    """The CPU that it used in the pause."""
    woke: bool = False
    """It has run in the pause, as a poll or a timer does."""
    awaits: tuple[tuple[Stack, Cause], ...] = ()
    """For an idle event loop, all that it waits for, in the form of `stack` and `cause`. Those two are the first."""


@dataclass(frozen=True)
class Snapshot:
    """It is taken within the pause, so the handlers of a signal that ended the run have not disturbed it."""

    processes: tuple[PausedProcess, ...] = ()
    threads: tuple[PausedThread, ...] = ()


@dataclass(frozen=True, eq=False)
class Pause:
    start_time: int
    """When the run last moved, in nanoseconds since the epoch."""
    end_time: int
    duration: float
    """The seconds for which it was seen to stand still. Time in which it was suspended is left out."""
    ended: bool
    """The run moved again. What it did while it was being stopped does not count."""
    longest_earlier: float = 0.0
    """The duration of the run's longest pause before this one. Those under a second are not recorded."""
    read_snapshot: Callable[[], Snapshot] = field(default=Snapshot, repr=False)

    @property
    def is_stall(self) -> bool:
        shortest = SHORTEST_RECOVERED_STALL if self.ended else SHORTEST_STALL
        return self.duration >= max(shortest, TIMES_THE_LONGEST_EARLIER * self.longest_earlier)

    @functools.cached_property
    def snapshot(self) -> Snapshot:
        """It is read when first asked for. A pause of under a second has an empty one."""
        return self.read_snapshot()


@dataclass(frozen=True)
class LongWaits:
    """The threads that did not run at all at the end of a run that moved, for a time that is long as a stall is."""

    snapshot: Snapshot = Snapshot()
    durations: Mapping[PausedThread, float] = field(default_factory=dict)
    """Seconds, for those threads of the snapshot."""
    has_all_hosts: bool = True
    """A host on which no thread has waited for long has no snapshot."""


@dataclass(frozen=True)
class Movement:
    """What is known of a run's movement, on all of its hosts together."""

    stalls: tuple[Pause, ...] = ()
    """In order of time. Only the last can be one that has not ended."""
    last_pause: Pause | None = None
    """The time since the run last moved, however short, if it is still going or was stopped from outside.

    It is None for a run that came to its end by itself, and where `not_known` is set.
    """
    watched_until: int | None = None
    """The last moment of which there is evidence, in nanoseconds since the epoch."""
    not_known: str | None = None
    """Why nobody can say whether the run is moving, or was at its end. It completes "not known, because ..."."""
    long_waits: LongWaits = field(default_factory=LongWaits)
    """Of a run that was stopped from outside, and not in a stall."""

    @property
    def stall(self) -> Pause | None:
        """The one that the run is in, or ended in."""
        return self.stalls[-1] if self.stalls and not self.stalls[-1].ended else None
