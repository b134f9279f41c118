"""Finds the real source of code whose file name says nothing: a notebook's cell, or a function sent to a worker.

Both are looked up while the job runs, and checked against the text that is on disk. What does not match keeps a name
that claims nothing.
"""

from __future__ import annotations

import ast
import json
import re
import struct
from collections.abc import Iterator, Sequence

from instrument._journal import layout
from instrument._kernel.refusals import tolerated
from instrument._real import os
from instrument._stacks import origin
from instrument._stacks.origin import Frame

SENT = "<dynamic-code>"
"""What cloudpickle, and so Dask, Ray and joblib, put in place of the file of a script's function."""

# A Jupyter kernel names a cell by a hash of its text.
_CELL = re.compile(r".*/ipykernel_\d+/(\d{1,10})\.py")
_CELL_SEED, _MURMUR = 0xC70F6907, 0x5BD1E995
_MOST_NOTEBOOKS, _LARGEST_NOTEBOOK, _LONGEST_CELL = 8, 8 << 20, 20_000
_LONGEST_SCRIPT, _LONGEST_PARSED = 1 << 20, 100_000
# A function's first line is that of its first decorator.
_MOST_LINES_OF_DECORATORS = 20


def is_cell(file: str) -> bool:
    return _CELL.fullmatch(file) is not None


def unplaced_cell(file: str) -> str:
    """The name of a cell that no saved notebook has."""
    return f"<cell {_hash_in(file) >> 16:04x}>"


class Notebooks:
    def __init__(self) -> None:
        self._cells: dict[tuple[str, int], dict[int, int]] = {}
        """For a notebook and the time of its last change, the number of each code cell by its hash."""

    def name_of(self, file: str, folder: str) -> str:
        """Of a cell's file, where `folder` is its kernel's working directory. Code cells count from 1."""
        wanted = _hash_in(file)
        self._cells = {each: self._cells.get(each) or _code_cells(each[0]) for each in _latest_notebooks(folder)}
        for (path, _), cells in self._cells.items():
            if wanted in cells:
                return f"{os.path.basename(path)}[cell {cells[wanted]}]"
        return unplaced_cell(file)


def _hash_in(file: str) -> int:
    return int(os.path.basename(file).removesuffix(".py"))


def _latest_notebooks(folder: str) -> list[tuple[str, int]]:
    found = []
    for name in layout.names_in(folder):
        if name.endswith(".ipynb"):
            with tolerated():
                path = os.path.join(folder, name)
                found.append((path, os.stat(path).st_mtime_ns))
    return sorted(found, key=lambda each: -each[1])[:_MOST_NOTEBOOKS]


def _code_cells(path: str) -> dict[int, int]:
    numbers: dict[int, int] = {}
    for number, source in enumerate(_sources_in(path), 1):
        if source.startswith("%%monitored"):  # Our magic compiles the body, with an empty line in place of its own.
            source = "\n" + source.partition("\n")[2].removesuffix("\n") + "\n"
        if len(source) <= _LONGEST_CELL:
            numbers.setdefault(_murmur_hash_2(source.encode(errors="replace")), number)
    return numbers


def _sources_in(path: str) -> Iterator[str]:
    text = b""
    with tolerated():
        if os.path.getsize(path) <= _LARGEST_NOTEBOOK:
            text = layout.read_file(path, _LARGEST_NOTEBOOK)
    try:
        sources = ["".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    except (ValueError, TypeError, LookupError, RecursionError):
        return
    yield from sources


def _murmur_hash_2(data: bytes) -> int:
    def mixed(value: int) -> int:
        return value * _MURMUR & 0xFFFFFFFF

    whole = len(data) - len(data) % 4
    result = _CELL_SEED ^ len(data)
    for (word,) in struct.iter_unpack("<I", data[:whole]):
        once = mixed(word)
        result = mixed(result) ^ mixed(once ^ once >> 24)
    if whole < len(data):
        result = mixed(result ^ int.from_bytes(data[whole:], "little"))
    result = mixed(result ^ result >> 13)
    return result ^ result >> 15


def lines_of(script: str) -> Sequence[str]:
    with tolerated():
        return layout.read_file(script, _LONGEST_SCRIPT).decode(errors="replace").split("\n")
    return ()


def is_translated(file: str, folder: str) -> bool:
    """True of a file that is not Python, such as a Snakefile. Its frames give the lines of the code made from it."""
    if file.endswith(".py") or file.startswith("<"):
        return False
    text = "\n".join(lines_of(os.path.join(folder, file)))
    try:
        ast.parse(text if len(text) <= _LONGEST_PARSED else "")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return True
    return False


def defines(lines: Sequence[str], frame: Frame) -> bool:
    """Whether this frame's function begins at its first line in this text."""
    name, first_line = origin.plain_name(frame[0]), frame[3]
    if not 0 < first_line <= len(lines):
        return False
    first = lines[first_line - 1]
    if name == "<lambda>":
        return "lambda" in first
    if name.startswith("<"):  # A comprehension.
        return any(bracket in first for bracket in "([{")
    count = _MOST_LINES_OF_DECORATORS if first.lstrip().startswith("@") else 1
    definition = re.compile(rf"\s*(async\s+)?def\s+{re.escape(name)}\b")
    return any(map(definition.match, lines[first_line - 1 : first_line - 1 + count]))
