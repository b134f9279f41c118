"""Finds the interpreter in another process, and gives the reader a checked layout for it or says why there is none."""

from __future__ import annotations

import os
import sys

from instrument._remote import access, frames, layout, layouts, symbols
from instrument._remote.thread_ids import ThreadIds

_NEEDED = "_PyRuntime", "PyType_Type", "PyCode_Type", "PyUnicode_Type", "PyBytes_Type"
_OLDEST, _NEWEST = layouts.BUILDS[0], layouts.BUILDS[-1].removesuffix("t")
_RELEASE_CANDIDATE = 0xC
# The lists and stacks of a running process may be changing at any one try.
_TRIES = 8
_NOT_RUNNING = "its interpreter has not started, or has finished"
_FROM_INSIDE = "install instrument in it and set INSTRUMENT_STACKS=thread"


class NoInterpreter(Exception):
    """Its text is one line: why the process's stacks cannot be read, and what would help."""


class NotPython(NoInterpreter):
    """It runs another program, or has ended."""


class Starting(NoInterpreter):
    """Its interpreter has yet to start, or has finished. A later try may succeed."""


class Unreadable(NoInterpreter):
    """It is a Python that we do not know."""


class Forbidden(Unreadable):
    """The kernel refuses."""

    def __init__(self, pid: int, *, is_python: bool) -> None:
        super().__init__(access.why_refused(pid))
        self.is_python = is_python
        """The names of its files say so. False if even those are hidden."""


class Interpreter(frames.Process):
    """The CPython that a process runs. Making one raises a kind of `NoInterpreter` unless its stacks can be read."""

    def __init__(self, pid: int) -> None:
        super().__init__(pid)
        self.pid = pid
        self._thread_ids = ThreadIds(pid)
        self._symbols = symbols.Symbols(self.copy, _files_of(pid))
        try:
            if self.symbol("Py_GetVersion") is None:
                raise self._why_no_cpython()
            self.version = 3, self._minor_version()
            self._take_layout()
        except PermissionError:
            raise Forbidden(pid, is_python=self._symbols.is_named_python) from None
        except Unreadable:
            # A process that ends, calls `exec` or loads its interpreter while it is checked fails for no fault.
            if _files_of(pid) != self._symbols.files:
                raise Starting("it is starting or ending") from None
            raise
        self._symbols.remember()

    def symbol(self, name: str) -> int | None:
        """The address of something that the interpreter exports."""
        return self._symbols.address_of(name)

    def native_id(self, ident: int) -> int:
        """The id under which `/proc/PID/task` lists a thread that `threads` gave, if it is still there."""
        return self._thread_ids.find(self.copy, ident)

    def use(self, candidate: layout.Layout) -> None:
        """Read by this layout from now on. Raises ValueError if it does not fit the process."""
        runtime, type_type, code_type, text_type, bytes_type = map(self._needed_symbol, _NEEDED)
        layout.check_alone(candidate, self.version[1])
        self.set_layout(candidate, runtime, type_type, code_type, text_type, bytes_type)
        # Until then the dynamic linker may not have filled in the types either.
        if not self._word(runtime + candidate["runtime_interpreters"]):
            raise Starting(_NOT_RUNNING)
        layout.check_types(self.copy, candidate, type_type, code_type, bytes_type)
        self.layout = candidate
        self._check_threads()

    def _needed_symbol(self, name: str) -> int:
        address = self.symbol(name)
        if address is None:
            raise ValueError(f"it exports no {name}")
        return address

    def _why_no_cpython(self) -> NoInterpreter:
        if not self._symbols.is_named_python:
            return NotPython("it does not run Python")
        if any(b"pypy" in os.path.basename(file.path) for file in self._symbols.files):
            return Unreadable(f"it runs PyPy, and only CPython can be read from outside; {_FROM_INSIDE}")
        if self._symbols.needs_libpython():
            return Starting("its interpreter has not been loaded yet")
        return Unreadable(f"its Python is not a 64-bit CPython that exports its symbols; {_FROM_INSIDE}")

    def _minor_version(self) -> int:
        address = self.symbol("Py_Version")
        if address is None:
            # That symbol came with 3.11, and this one with 3.10.
            if self.symbol("Py_NewRef") is None:
                raise Unreadable(f"it runs a Python older than {_OLDEST}; run it with {_OLDEST} to {_NEWEST}")
            return 10
        *_, major, minor, _, release = self._word(address).to_bytes(8, "big")
        if f"{major}.{minor}" not in layouts.BUILDS:
            raise Unreadable(
                f"it runs Python {major}.{minor}, and this instrument reads {_OLDEST} to {_NEWEST}; "
                f"upgrade instrument, or {_FROM_INSIDE}"
            )
        if release >> 4 < _RELEASE_CANDIDATE:
            raise Unreadable(f"it runs an alpha or beta of Python 3.{minor}; use a final release, or {_FROM_INSIDE}")
        return minor

    def _take_layout(self) -> None:
        minor = self.version[1]
        try:
            self.use(layout.choose(self.copy, self._needed_symbol("_PyRuntime"), minor))
        except ValueError as error:
            raise Unreadable(f"its Python 3.{minor} is built in an unknown way ({error}); {_FROM_INSIDE}") from None

    def _check_threads(self) -> None:
        """The runtime, interpreters and threads must point at each other, and lead to a whole stack."""
        for _ in range(_TRIES):
            try:
                threads = self.threads()
            except OSError:
                raise Starting(_NOT_RUNNING) from None
            if threads is None:
                continue
            # A child between `vfork` and `exec` lists only its parent's threads.
            if not any(os.path.exists(f"/proc/{self.pid}/task/{self.native_id(ident)}") for _, ident in threads):
                raise Starting("its interpreter has no thread of its own")
            if any(self.stack(address, True) for address, _ in threads):
                return
            # A program that embeds Python may have none of it running.
            if all(self.stack(address, True) == () and not self._has_frames(address) for address, _ in threads):
                return
        raise ValueError("its threads lead to no stack")

    def _has_frames(self, thread: int) -> bool:
        """By the use of the memory that holds them, which 3.10 does not show."""
        if "thread_chunk" not in self.layout:
            return False
        start, top = (self._word(thread + self.layout[name]) for name in ("thread_chunk", "thread_chunk_top"))
        return top - start >= self.layout["frame_size"]

    def _word(self, address: int) -> int:
        return int.from_bytes(self.copy(address, 8) or b"", sys.byteorder)


def _files_of(pid: int) -> list[symbols.File]:
    try:
        return symbols.candidate_files(pid)
    except PermissionError:
        raise Forbidden(pid, is_python=False) from None
    except OSError:
        raise NotPython("it has ended, or runs no program") from None
