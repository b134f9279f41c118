from typing import Final, final

from instrument._remote.rows import Look, Reading
from instrument._remote.states import Cause

class Process:
    """The memory of another process. Each method gives None where the bytes are not what they should be."""

    def __init__(self, pid: int, /) -> None: ...
    def copy(self, address: int, size: int, /) -> bytes | None:
        """Raises PermissionError if the kernel refuses. This is the one method that needs no layout."""

    def set_layout(
        self, layout: dict[str, int], runtime: int, type_type: int, code_type: int, text_type: int, bytes_type: int, /
    ) -> None:
        """The rest are its addresses of `_PyRuntime` and four types. Raises ValueError for a value out of range."""

    def threads(self) -> list[tuple[int, int]] | None:
        """For each thread, its outermost state's address and `threading.get_ident()`. None if the list was changing.

        Raises OSError if the process cannot be read, or has no such interpreter now.
        """

    def interpreters(self) -> list[int]:
        """Their addresses when `threads` was last called. The main one is the first."""

    def has_new_threads(self) -> bool:
        """Since `threads` was called, or it cannot be read. This is cheaper."""

    def stack(self, address: int, running: bool, /) -> tuple[tuple[str, str, int, int], ...] | None:
        """Of a thread that `threads` gave. Outermost first, each frame's name, file, line and first line."""

    def frame(self, address: int, /) -> tuple[str, str, int, int] | None:
        """One frame, such as a suspended coroutine's."""

    def words(self, addresses: list[int], offset: int, /) -> list[int]:
        """The word at that offset from each address, or 0. Hundreds cost one system call."""

    def linked(self, head: int, most: int, /) -> list[int]:
        """The nodes of a circular list, each of which begins with the address of the next."""

    def text(self, address: int, /) -> str | None:
        """The first 1,024 characters of a `str`. Any other object gives "?"."""

def allow_reader(pid: int, /) -> bool:
    """Tell Yama that this process may be read by that one and its descendants."""

# The sampling loop. All times are nanoseconds, and moments are those of the monotonic clock.

@final
class Thread:
    """One Python thread, with its files in `/proc` held open."""

    native: Final[int]
    address: Final[int]
    """Of its outermost thread state."""
    ident: Final[int]
    is_gone: bool
    call: Final[bytes]
    """The latest text of its `syscall` in `/proc`. Empty if that cannot be read."""
    cpu_time: Final[int]
    """The CPU that it has used since it was met."""
    lately_ran: Final[int]
    lately_waited: Final[int]
    """Of the latest 0.1 to 0.2 s in which it was ready, the time on a CPU and the time in the queue for one."""
    turns: Final[int]
    """How often it has been given a CPU."""
    look: Final[Look | None]

    def __new__(cls, pid: int, native: int, address: int, ident: int, /) -> Thread: ...

class Tracker:
    """Follows a process's threads from round to round. A subclass gives `list_threads` and `explain`."""

    readings: Final[list[Reading]]
    """One for each round in which there was something to tell. Whoever takes them empties the list."""
    has_ended: bool
    """The process has ended, or has called `exec`."""
    must_list: bool
    """Have the next round call `list_threads`."""
    counts_faults: bool
    """Have each reading of its memory count its page faults too."""
    is_stopped: Final[bool]
    """By a signal or a debugger. It is known 0.2 s after the process last ran."""
    seen_at: Final[int]
    other_cpu: Final[int]
    """The process's CPU time that no Python thread's counter has shown."""
    dropped: Final[int]
    """How many stacks changed under us, however often they were read."""

    def __init__(self, process: Process, cpu: Cause, gc: Cause, gil: Cause, /) -> None: ...
    def visit(self) -> None:
        """Take one round now."""

    def is_urgent(self) -> bool:
        """Whether its readings should be written at once: it has ended, or its memory soars."""

    def look_again(self, thread: Thread, /) -> None:
        """Have the next round read this thread as if it had run."""

def shorten_time_slice() -> None:
    """Have the calling thread run as soon as it wakes, on a core that it shares with the job. It gets no more CPU.

    Otherwise it waits for the end of a brief burst of work, and so sees mostly the sleep that follows. Linux honours
    this from 6.12, and it needs no privilege.
    """

def take_rounds(
    trackers: tuple[Tracker, ...],
    rounds: list[int],
    interval: int,
    until: int,
    stop_signal: int,
    folder: int,
    newest_pid: int,
    /,
) -> bool:
    """Visit them all about every `interval`, and add each round's time to `rounds`. True if the signal came.

    It returns from the round that is nearest to `until`. It does so sooner when a tracker is urgent, when the folder
    with that descriptor has changed (-1 for none), or when the system has handed out a pid after that one (0 for never
    mind). The caller blocks the signal.
    """
