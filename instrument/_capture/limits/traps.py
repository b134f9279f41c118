"""Makes a thread call us before each instruction of chosen frames. What we raise there is raised in that frame.

A trap is set only once a task has passed its limit, so a task that keeps within it runs at full speed.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any, ClassVar

from instrument import _real
from instrument._capture.limits import frames
from instrument._guard import is_our_frame

OnInstruction = Callable[[FrameType, int], None]
"""It gets the frame, and the offset of the instruction that is about to run."""
OnException = Callable[[FrameType, BaseException], None]
"""It hears of the exceptions in trapped frames, at least while `report_exceptions` is on, and may raise another."""


class MonitoringTrap:
    """From Python 3.12. `sys.monitoring` chooses functions and not frames, so other threads' calls are passed over."""

    _by_thread: ClassVar[dict[int, MonitoringTrap]] = {}
    _users: ClassVar[Counter[int]] = Counter()
    """How many traps are set in each code object, by its `id`."""

    def __init__(self, on_instruction: OnInstruction, on_exception: OnException) -> None:
        self._on_instruction, self._on_exception = on_instruction, on_exception
        self._reports_exceptions = False
        self._thread = _real.thread.get_ident()
        self._codes: dict[int, CodeType] = {}
        self._tool = _tool_for_traps()

    def set(self, chosen: Iterable[FrameType]) -> None:
        monitoring = frames.monitoring()
        self._by_thread[self._thread] = self
        for code in (frame.f_code for frame in chosen if not is_our_frame(frame)):
            if id(code) not in self._codes:
                self._codes[id(code)] = code
                self._users[id(code)] += 1
                monitoring.set_local_events(self._tool, code, monitoring.events.INSTRUCTION)

    def report_exceptions(self, wanted: bool) -> None:
        """This event can only be had for the whole process."""
        if wanted != self._reports_exceptions:
            self._reports_exceptions = wanted
            is_needed = any(trap._reports_exceptions for trap in self._by_thread.values())
            frames.monitoring().set_events(self._tool, frames.monitoring().events.RAISE if is_needed else 0)

    def remove(self) -> None:
        self.report_exceptions(False)
        if self._by_thread.get(self._thread) is self:
            del self._by_thread[self._thread]
        while self._codes:
            key, code = self._codes.popitem()
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key]
                frames.monitoring().set_local_events(self._tool, code, 0)

    @classmethod
    def _dispatch_instruction(cls, code: CodeType, offset: int) -> None:
        trap = cls._by_thread.get(_real.thread.get_ident())
        if trap is not None:
            trap._on_instruction(sys._getframe(1), offset)

    @classmethod
    def _dispatch_exception(cls, code: CodeType, offset: int, error: BaseException) -> None:
        trap = cls._by_thread.get(_real.thread.get_ident())
        if trap is not None and id(code) in trap._codes:
            trap._on_exception(sys._getframe(1), error)


@functools.cache
def _tool_for_traps() -> int:
    tool, monitoring = frames.monitoring_tool(), frames.monitoring()
    monitoring.register_callback(tool, monitoring.events.INSTRUCTION, MonitoringTrap._dispatch_instruction)
    monitoring.register_callback(tool, monitoring.events.RAISE, MonitoringTrap._dispatch_exception)
    return tool


class TracingTrap:
    """For Python 3.10 and 3.11, through the thread's trace function. One that was there before still gets its events.

    Make it on the thread that it is for. It can then be set and removed from any other, while that one lives.
    """

    installing: ClassVar[Any] = _real.thread.RLock()
    """Held to change a thread's or a frame's trace function.

    Python refuses one change while an audit hook hears of another, and nobody else may get hold of a `_Token`.
    """

    def __init__(self, on_instruction: OnInstruction, on_exception: OnException) -> None:
        self.on_instruction, self.on_exception = on_instruction, on_exception
        self.is_set = False
        self._state = _thread_state()
        self._ours = self._on_call
        self._theirs: Any = None
        self._their_dispatcher: int | None = None
        self._python_dispatcher = self._function_at = 0

    @property
    def has_replaced_another(self) -> bool:
        """If not, the frames' own trace functions are left over from earlier, and expect no events."""
        return self._theirs is not None

    def set(self, chosen: Iterable[FrameType]) -> None:
        with self.installing:
            for frame in chosen:
                if not is_our_frame(frame) and not isinstance(frame.f_trace, _FrameTrace):
                    frame.f_trace = _FrameTrace(self, frame.f_trace)
                    frame.f_trace_opcodes = True
            self._python_dispatcher, self._function_at = _tracing_layout()
            if self._installed() is not self._ours:
                self._theirs = self._installed()
                self._their_dispatcher = ctypes.c_void_p.from_address(self._state + self._function_at - _GAP).value
            self.is_set = True
            self.install()

    def report_exceptions(self, wanted: bool) -> None:
        """A trace function hears of them in any case."""

    def remove(self) -> None:
        if not self.is_set:
            return
        with self.installing:
            self.is_set = False
            if self._installed() is self._ours:
                theirs = ctypes.py_object() if self._theirs is None else self._theirs
                _set_trace()(self._state, self._their_dispatcher, theirs)
        for frame in frames.stack(sys._getframe()):
            if isinstance(frame.f_trace, _FrameTrace) and frame.f_trace.trap is self:
                frame.f_trace.leave(frame)

    def install(self) -> None:
        if self.is_set and self._installed() is not self._ours:
            _set_trace()(self._state, self._python_dispatcher, self._ours)

    def _installed(self) -> Any:
        """What `sys.gettrace()` would return on the trap's thread."""
        slot = ctypes.py_object.from_address(self._state + self._function_at)
        return slot.value if slot else None

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        theirs = self._theirs
        if theirs is None:
            return None
        trapped = frame.f_trace  # A generator that resumes has kept its own.
        with self.installing:
            their_frame_trace = theirs(frame, event, argument)
            self.install()  # coverage.py puts itself back at each call.
        if isinstance(trapped, _FrameTrace):
            trapped.theirs = their_frame_trace
            return trapped
        return their_frame_trace


class _FrameTrace:
    """The `f_trace` of a frame with a `TracingTrap` in it."""

    def __init__(self, trap: TracingTrap, theirs: Any) -> None:
        self.trap, self.theirs = trap, theirs

    def leave(self, frame: FrameType) -> None:
        frame.f_trace, frame.f_trace_opcodes = self.theirs, False

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        if event != "opcode" and self.theirs is not None and self.trap.has_replaced_another:
            self.theirs = self.theirs(frame, event, argument) or self.theirs
        try:
            if not self.trap.is_set:
                self.leave(frame)
            elif event == "opcode":
                self.trap.on_instruction(frame, frame.f_lasti)
            elif event == "exception":
                self.trap.on_exception(frame, argument[1])
        except BaseException:
            self._survive_raising(frame)
            raise
        if sys.version_info < (3, 11):
            # Python 3.10 now copies `f_locals` back into the frame, which would undo what other threads have
            # meanwhile done to its closure's variables. Reading it brings the copy up to date.
            frame.f_locals  # noqa: B018

    def _survive_raising(self, frame: FrameType) -> None:
        """When a trace function raises, Python turns tracing off and then drops the frame's `f_trace`.

        The trap must stay, to see whether the task swallows the exception. So we put a token there, whose end sets the
        trap again. It must be in no variable: another thread that read our frame would keep it alive.
        """
        TracingTrap.installing.acquire()
        frame.f_trace = _Token()  # type: ignore[assignment]
        self._token = weakref.ref(frame.f_trace, functools.partial(self._set_again, frame))

    def _set_again(self, frame: FrameType, token: object) -> None:
        try:
            frame.f_trace = self
            self.trap.install()
        finally:
            TracingTrap.installing.release()


class _Token:
    pass


# A thread's state has four pointers in a row: the C functions that dispatch profiling and tracing, then their objects.
_WORD = ctypes.sizeof(ctypes.c_void_p)
_GAP = 2 * _WORD


def _thread_state() -> int:
    return int(ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))())


@functools.cache
def _set_trace() -> Any:
    signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.py_object)
    return signature(("_PyEval_SetTrace", ctypes.pythonapi))


@functools.cache
def _tracing_layout() -> tuple[int, int]:
    """The address of the C function behind `sys.settrace`, and where a thread's state keeps the trace function.

    Python exports neither, so this sets a trace function and looks for it in the thread's state. The watcher is the
    first to call it, and has no trace function to lose.
    """

    def marker(frame: FrameType, event: str, argument: object) -> None:
        return None

    sys.settrace(marker)
    words = (ctypes.c_size_t * 20).from_address(_thread_state())[:]
    sys.settrace(None)
    index = words.index(id(marker))
    return words[index - 2], index * _WORD


def reset_after_fork() -> None:
    TracingTrap.installing = _real.thread.RLock()


Trap = MonitoringTrap if sys.version_info >= (3, 12) else TracingTrap
