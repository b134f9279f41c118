"""Sees the ways in which a program ends itself: an uncaught exception, `sys.exit` and `exec`.

`sitecustomize.py` loads this into any Python 3, which may lack instrument. It imports only what every Python has
loaded already, since by the end the script's own files come first on the path.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_MOST_FRAMES, _MOST_TEXT, _MOST_REMOTE_TEXT, _MOST_CAUSES = 12, 1024, 4096, 2
_OUTERMOST = ("<module>", "_run_module_as_main")
_HEADING = "Traceback (most recent call last):\n"
_CAUSE = "\nThe above exception was the direct cause of the following exception:\n\n"


class StandIn:
    """Takes the place of a function of the interpreter's. Like that, it pickles by name and never becomes a method."""

    stands_in = True

    def __init__(self, module: "Any", name: str) -> None:
        self.__wrapped__ = getattr(module, name)
        self.__name__ = self.__qualname__ = name
        self.__module__, self.__doc__ = module.__name__, self.__wrapped__.__doc__

    @classmethod
    def install(cls, module: "Any", name: str, *arguments: "Any") -> bool:
        """False if something else has replaced the function, such as a test's mock, which must stay as it is."""
        present = getattr(module, name, None)
        if type(present) is cls:
            return True
        is_the_interpreters = type(present) is type(len) or type(present).__module__ == "_sitebuiltins"
        if not is_the_interpreters and getattr(type(present), "stands_in", None) is not True:
            return False
        stand_in: Any = cls(module, name, *arguments)
        setattr(module, name, stand_in)
        if present in os.supports_fd:
            os.supports_fd.add(stand_in)
        return True

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


class Exec(StandIn):
    """For `os.execv` and `os.execve`, which all the others call.

    `prepare` is given the call's arguments. It returns those to use, and what to call if the `exec` fails.
    """

    def __init__(self, module: "Any", name: str, prepare: "Callable[[Any], tuple[Any, Callable[[], None]]]") -> None:
        super().__init__(module, name)
        self._prepare = prepare

    def __call__(self, *arguments: "Any", **named: "Any") -> "Any":
        arguments, undo = self._prepare(arguments)
        try:
            return self.__wrapped__(*arguments, **named)
        except BaseException as error:
            undo()
            # The program's traceback ends at its own call.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise


class _ExitCall:
    """One call of `sys.exit`, which the program may yet catch.

    The interpreter tells nobody which `SystemExit` it exits for. But this object is a local variable of the frame that
    raises, so it lives as long as the exception's traceback. A program that catches the exception lets go of that
    while its own code is running. The interpreter does so after the last frame is gone.
    """

    made = 0
    final: "tuple[int, object, list[tuple[str, int, str]]] | None" = None
    """Of the call that ended the program: its number, its argument and its stack."""

    def __init__(self, code: object, frame: "Any") -> None:
        places = []
        while frame is not None:
            if frame.f_code.co_filename != __file__:
                places.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
            frame = frame.f_back
        _ExitCall.made += 1
        self._call = _ExitCall.made, code, places[::-1]

    def __del__(self, this_frame: "Any" = sys._getframe, outermost: "tuple[str, ...]" = _OUTERMOST) -> None:
        number, _, places = self._call
        is_of_the_main_thread = bool(places) and places[0][2] in outermost
        # One that was raised while an earlier one was being handled keeps that alive, and both go together.
        earlier = type(self).final
        if this_frame().f_back is None and is_of_the_main_thread and (earlier is None or earlier[0] < number):
            type(self).final = self._call


class _Exit(StandIn):
    def __call__(self, *arguments: "Any", **named: "Any") -> "Any":
        held_by_the_traceback = _ExitCall(arguments[0] if arguments else named.get("code"), sys._getframe())  # noqa: F841
        return self.__wrapped__(*arguments, **named)


def watch_sys_exit() -> None:
    _Exit.install(sys, "exit")
    for name in ("exit", "quit"):
        _Exit.install(sys.modules["builtins"], name)


def failure() -> "dict[str, Any] | None":
    """The `type`, `message` and `stacktrace` of what is ending the program, if it is not ending well."""
    return _uncaught() or _failing_exit()


def _failing_exit() -> "dict[str, Any] | None":
    if _ExitCall.final is None:
        return None
    _, code, places = _ExitCall.final
    if code is None:
        return None
    # The interpreter prints anything but a number, and exits with 1.
    status = (code if os.name == "nt" else code & 0xFF) if isinstance(code, int) else 1
    if status == 0:
        return None
    message = f"exit status {status}" if isinstance(code, int) else _start_of(_message(code))
    stacktrace = _HEADING + "".join(_lines(places)) + f"SystemExit: {message}\n"
    return {"type": "SystemExit", "message": message, "stacktrace": stacktrace, "status": status}


def _uncaught() -> "dict[str, Any] | None":
    """The interpreter leaves it in `sys`, so no hook is needed."""
    error, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    # A prompt, pytest and Tk also leave one there, and carry on. Theirs did not reach the outermost frame.
    outermost = trace and not trace.tb_frame.f_back and trace.tb_frame.f_code.co_name in _OUTERMOST
    never_ran = trace is None and isinstance(error, SyntaxError)
    if not isinstance(error, BaseException) or not (outermost or never_ran) or hasattr(sys, "ps1"):
        return None
    chain = [error]
    while chain[0].__cause__ is not None and len(chain) <= _MOST_CAUSES:
        chain.insert(0, chain[0].__cause__)
    text = _CAUSE.join(map(_traceback, chain))
    # An exception group's own message says only how many errors it holds.
    member = error
    while any(kind.__name__ == "BaseExceptionGroup" for kind in type(member).__mro__):
        member = member.exceptions[-1]  # type: ignore[attr-defined]
    if member is not error:
        text += "".join(_frames(member)) + f"  | {_type_name(member)}: {_start_of(_message(member), 300)}\n"
    return {"type": _type_name(error), "message": _start_of(_message(error)), "stacktrace": text}


def _type_name(error: BaseException) -> str:
    kind = type(error)
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"


def _message(error: object) -> str:
    try:
        return str(error)
    except Exception:
        return f"<{type(error).__name__}>"


def _start_of(text: str, length: int = _MOST_TEXT) -> str:
    """Cut between words where there are any. Secrets are masked afterwards, and half of one cannot be recognized."""
    if len(text) <= length:
        return text
    last_space = text.rfind(" ", 0, length + 1)
    return text[: last_space if last_space > length // 2 else length]


def _end_of(text: str) -> str:
    if len(text) <= _MOST_REMOTE_TEXT:
        return text
    return text[-_MOST_REMOTE_TEXT:].partition("\n")[2]


def _traceback(error: BaseException) -> str:
    name, frames = _type_name(error), _frames(error)
    # A pool gives a worker's traceback as the message of a cause.
    message = _end_of(_message(error)) if name.endswith("RemoteTraceback") else _start_of(_message(error))
    last = f"{name}: {message}" if message else name
    return (_HEADING if frames else "") + "".join(frames) + last + "\n"


def _frames(error: BaseException) -> "list[str]":
    places, trace = [], error.__traceback__
    while trace is not None:
        places.append((trace.tb_frame.f_code.co_filename, trace.tb_lineno, trace.tb_frame.f_code.co_name))
        trace = trace.tb_next
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        places.append((str(error.filename), error.lineno, "<module>"))
    return _lines(places)


def _lines(places: "list[tuple[str, int, str]]") -> "list[str]":
    del places[_MOST_FRAMES:-_MOST_FRAMES]
    return [f'  File "{file[-200:]}", line {line}, in {name[:100]}\n' for file, line, name in places]
