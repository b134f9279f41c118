"""Numbers for the source lines and programs that the page lists, so that each label and text is stored once."""

from __future__ import annotations

from typing import NamedTuple

from instrument._findings.labels import label_at
from instrument._views.html.text import clip

_MOST_PLACES, _LONGEST_LABEL = 3000, 200


class Place(NamedTuple):
    label: str
    file: str | None = None
    line: int = 0
    function: str = ""


class Places:
    """Number 0 stands for those that did not fit."""

    def __init__(self) -> None:
        self._numbers = {Place("other lines"): 0}

    def number(self, file: str, line: int, function: str, call: str | None) -> int:
        """`file` is as `origin.as_shown` gives it."""
        return self._number(Place(clip(label_at(function, file, line, call), _LONGEST_LABEL), file, line, function))

    def program(self, name: str) -> int:
        """Also for any other row that is no line of Python."""
        return self._number(Place(clip(name, _LONGEST_LABEL)))

    def _number(self, place: Place) -> int:
        if place not in self._numbers and len(self._numbers) < _MOST_PLACES:
            self._numbers[place] = len(self._numbers)
        return self._numbers.get(place, 0)

    @property
    def values(self) -> list[Place]:
        return list(self._numbers)
