"""Describes the exception that is ending the program.

`sitecustomize.py` loads this into any Python 3, which may lack instrument. It imports nothing, since by the end the
script's own files come first on the path.
"""

import sys

_MOST_FRAMES, _MOST_TEXT, _MOST_REMOTE_TEXT, _MOST_CAUSES = 12, 1024, 4096, 2
_OUTERMOST = ("<module>", "_run_module_as_main")
_CAUSE = "\nThe above exception was the direct cause of the following exception:\n\n"


def uncaught() -> "dict[str, str] | None":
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
        text += "".join(_frames(member)) + f"  | {_type_name(member)}: {_message(member)[:300]}\n"
    return {"type": _type_name(error), "message": _message(error)[:_MOST_TEXT], "stacktrace": text}


def _type_name(error: BaseException) -> str:
    kind = type(error)
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return f"<{type(error).__name__}>"


def _traceback(error: BaseException) -> str:
    name, frames = _type_name(error), _frames(error)
    # A pool gives a worker's traceback as the message of a cause.
    message = _message(error)[-_MOST_REMOTE_TEXT:] if name.endswith("RemoteTraceback") else _message(error)[:_MOST_TEXT]
    last = f"{name}: {message}" if message else name
    return "Traceback (most recent call last):\n" * bool(frames) + "".join(frames) + last + "\n"


def _frames(error: BaseException) -> "list[str]":
    places, trace = [], error.__traceback__
    while trace is not None:
        places.append((trace.tb_frame.f_code.co_filename, trace.tb_lineno, trace.tb_frame.f_code.co_name))
        trace = trace.tb_next
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        places.append((str(error.filename), error.lineno, "<module>"))
    del places[_MOST_FRAMES:-_MOST_FRAMES]
    return [f'  File "{file[-200:]}", line {line}, in {name[:100]}\n' for file, line, name in places]
