"""The numbers among the standard `OTEL_*` variables. One that cannot be understood is named, and the default used."""

from __future__ import annotations

import math
from collections.abc import Callable

from instrument._guard import warn_once
from instrument._settings import parse_duration, variable

# Sockets and locks take no longer timeout on every system.
_LONGEST = 1e6


def first_set(*names: str) -> str:
    """The first of these variables that is set, or else the last."""
    return next(filter(variable, names), names[-1])


def _from_milliseconds(number: float) -> float:
    return number / 1000


def duration(name: str, default: float, of_bare_number: Callable[[float], float] = _from_milliseconds) -> float:
    """In seconds. The specification has only milliseconds, but people also write `30s`, as the Collector takes it."""
    if not (text := variable(name)):
        return default
    try:
        seconds = of_bare_number(float(text))
    except ValueError:
        try:
            seconds = parse_duration(text)
        except ValueError:
            seconds = math.nan
    if seconds > 0:
        return min(seconds, _LONGEST)
    warn_once(name, f"ignoring {name}={text!r}: expected a duration above 0, such as 30s or 500ms")
    return default


def count(name: str) -> int | None:
    if not (text := variable(name)):
        return None
    if text.isdecimal() and len(text) < 20:
        return int(text)
    warn_once(name, f"ignoring {name}={text!r}: expected a whole number")
    return None
