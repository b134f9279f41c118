"""An exception's stack trace as text, in the form of Python's own but without its carets.

`traceback` is not used: it parses each line of source again for every span, reads files through whatever the program
has put in place of `open`, and swallows an exception that a signal handler raises meanwhile.
"""

from __future__ import annotations

import linecache
from importlib.util import decode_source
from types import TracebackType
from typing import NamedTuple

from instrument._capture.core import values
from instrument._capture.core.hot import BaseRecorder
from instrument._guard import is_our_frame, pass_on_if_the_programs
from instrument._journal import format
from instrument._real import open_file
from instrument._secrets import mask

_HEADING = "Traceback (most recent call last):\n"
_CAUSE = "\nThe above exception was the direct cause of the following exception:\n\n"
_CONTEXT = "\nDuring handling of the above exception, another exception occurred:\n\n"
# Each of the first so many spans that an exception leaves gets the whole trace. In all of them it would be quadratic.
_WHOLE_SPANS = 16
_TAIL = 2048  # characters
_MOST_EXCEPTIONS = 32
_REPEATS = 3
_LONGEST_LINE = 1004  # characters of source, with its indent
# Only the start of a long message is stored, and the end of its trace. With twice that, no secret is cut in two.
_KEPT_OF_EACH_END = 2 * format.MAX_VALUE

_frames: dict[tuple[str, int, str], str] = {}
_sources: dict[str, list[str]] = {}


class _Passage(NamedTuple):
    """How far an exception has come. Only ids are kept: a traceback would keep its frames' variables alive."""

    error: int
    frame: int
    spans: int
    tail: str


_passages: dict[int, _Passage] = {}
"""By the id of the span that the exception will leave next."""


def type_name(error: BaseException) -> str:
    kind = type(error)
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"


def message_of(error: object) -> str:
    """The text of an exception or of one of its notes, with secrets masked."""
    text = values.describe(error)
    if len(text) > 2 * _KEPT_OF_EACH_END:
        text = f"{text[:_KEPT_OF_EACH_END]}\n{text[-_KEPT_OF_EACH_END:]}"
    return mask(text)


def whole(error: BaseException, message: str, recorder: BaseRecorder) -> str:
    return _chain(error, message, recorder, set())[-format.MAX_VALUE :]


def leaving(error: BaseException, message: str, recorder: BaseRecorder, span: int, parent: int) -> str:
    """For an exception that is leaving a span. Past many spans: the frames since the last, and the trace's end."""
    first = _visible(error.__traceback__)
    before, spans = _passages.pop(span, None), 0
    if before is not None and before.error == id(error):
        last = first
        while last is not None and id(last) != before.frame:
            last = last.tb_next
        spans = 0 if last is None else before.spans
    if before is not None and spans >= _WHOLE_SPANS:
        tail = before.tail
        text = f"{_HEADING}{_stack(first, last, recorder)}  [The spans inside this one have the frames between]\n{tail}"
    else:
        text = whole(error, message, recorder)
        tail = _tail(error, message, text) if spans + 1 == _WHOLE_SPANS else ""
    if len(_passages) > 1024:
        _passages.clear()  # Most exceptions are caught, and never come for their entry.
    _passages[parent] = _Passage(id(error), id(first), spans + 1, tail)
    return text[-format.MAX_VALUE :]


def _tail(error: BaseException, message: str, text: str) -> str:
    start = text.find('  File "', -_TAIL)
    return text[start:] if start >= 0 else _last_lines(error, message[:_TAIL])


def _chain(error: BaseException, message: str | None, recorder: BaseRecorder, seen: set[int]) -> str:
    text = ""
    while True:
        seen.add(id(error))
        text = _one(error, message, recorder, seen) + text
        earlier = error.__cause__
        link = _CONTEXT if earlier is None else _CAUSE
        if earlier is None and not error.__suppress_context__:
            earlier = error.__context__
        if earlier is None or id(earlier) in seen:
            return text
        if len(seen) >= _MOST_EXCEPTIONS:
            return f"[Earlier exceptions are left out]\n{link}{text}"
        error, message, text = earlier, None, link + text


def _one(error: BaseException, message: str | None, recorder: BaseRecorder, seen: set[int]) -> str:
    stack = _stack(_visible(error.__traceback__), None, recorder)
    text = (stack and _HEADING + stack) + _last_lines(error, message_of(error) if message is None else message)
    members = getattr(error, "exceptions", None)
    if isinstance(members, tuple) and any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__):
        for number, member in enumerate(members, 1):
            if len(seen) >= _MOST_EXCEPTIONS:
                return f"{text}  | and {len(members) - number + 1} more exceptions\n"
            lines = _chain(member, None, recorder, seen).splitlines()
            text += f"  +---------------- {number} ----------------\n" + "".join(f"  | {line}\n" for line in lines)
    return text


def _last_lines(error: BaseException, message: str) -> str:
    name = type_name(error).removeprefix("__main__.")
    text = f"{name}: {message}\n" if message else f"{name}\n"
    if isinstance(notes := getattr(error, "__notes__", None), list | tuple):
        text += "".join(f"{message_of(note)}\n" for note in notes)
    return text


def _visible(entry: TracebackType | None) -> TracebackType | None:
    """Past our decorator's frames, which the program does not get either."""
    while entry is not None and entry.tb_next is not None and is_our_frame(entry.tb_frame):
        entry = entry.tb_next
    return entry


def _stack(entry: TracebackType | None, stop: TracebackType | None, recorder: BaseRecorder) -> str:
    lines: list[str] = []
    previous, count = None, 0
    while entry is not None and entry is not stop:
        code = entry.tb_frame.f_code
        place = code.co_filename, entry.tb_lineno, code.co_name
        if place != previous:
            if count > _REPEATS:
                lines.append(_repeated(count))
            previous, count = place, 0
        count += 1
        if count <= _REPEATS:
            lines.append(_frames.get(place) or _describe_frame(place, recorder))
        entry = entry.tb_next
    if count > _REPEATS:
        lines.append(_repeated(count))
    return "".join(lines)


def _repeated(count: int) -> str:
    return f"  [Previous line repeated {count - _REPEATS} more time{'s' * (count - _REPEATS > 1)}]\n"


def _describe_frame(place: tuple[str, int, str], recorder: BaseRecorder) -> str:
    file, line, function = place
    lines = _source(file, recorder)
    source = lines[line - 1].strip() if line and 0 < line <= len(lines) else ""
    if len(_frames) >= 4096:
        _frames.clear()
    text = f'  File "{file}", line {line}, in {function}\n'
    if source:
        text = mask(f"{text}    {source}")[: len(text) + _LONGEST_LINE] + "\n"
    _frames[place] = text
    return text


def _source(file: str, recorder: BaseRecorder) -> list[str]:
    # Notebooks and doctests keep their code there.
    if len(known := linecache.cache.get(file, ())) == 4:
        return known[2]  # type: ignore[misc,no-any-return,unused-ignore]
    if (lines := _sources.get(file)) is None:
        try:
            # Reading it is not the enclosing task's I/O.
            with recorder.edges.aside(), open_file(file) as source:
                lines = decode_source(source.read()).split("\n")
        except (OSError, SyntaxError, ValueError) as error:
            pass_on_if_the_programs(error)
            lines = []
        if len(_sources) >= 4:
            _sources.clear()
        _sources[file] = lines
    return lines
