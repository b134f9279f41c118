"""The text of the lines that a run executed. No recording holds any, so it is read from the files that are here now.

A recording only names a file, and may come from anyone. So a line is given only if all of this holds:

- The file is as it was when the run began. `context.Notes` decides that.
- It is a Python program, and has the function that was sampled around that line. A program can give any file's name
  to the code that it compiles, as template engines do.
- Its secrets are masked.
"""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator

from instrument import _secrets
from instrument._analysis import secret_literals
from instrument._analysis.context import Notes
from instrument._analysis.summary import Summary
from instrument._stacks import origin

# Parsing takes about a second for a megabyte.
_MOST_CHARACTERS = 1 << 20
_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
_STARTS_PYTHON = re.compile(r"#!.*(?:python|\buv\b)")


class _File:
    def __init__(self, text: str, tree: ast.Module) -> None:
        self._lines = text.split("\n")
        self._tree = tree
        self._secrets = secret_literals.find(tree)

    def line(self, number: int, function: str) -> str:
        if not self._runs_in(number, function):
            return ""
        return _secrets.mask_source(self._without_secret_literals(number)).strip()

    def _runs_in(self, number: int, function: str) -> bool:
        name = origin.plain_name(function)
        around = list(_statements_around(self._tree, number))
        # Such as "<module>" and "<lambda>", which any statement can be part of.
        if name.startswith("<"):
            return bool(around)
        return any(isinstance(each, _SCOPES) and each.name == name for each in around)

    def _without_secret_literals(self, number: int) -> str:
        # The parser counts columns in bytes.
        line = self._lines[number - 1].encode()
        ranges = []
        for literal in self._secrets:
            if literal.lineno <= number <= (literal.end_lineno or 0):
                start = literal.col_offset if literal.lineno == number else 0
                end = literal.end_col_offset if literal.end_lineno == number else None
                ranges.append((start, end or len(line)))
        pieces, done = [], 0
        for start, end in sorted(ranges):
            if start >= done:
                pieces += [line[done:start], f'"{_secrets.MASK}"'.encode()]
            done = max(done, end)
        return b"".join([*pieces, line[done:]]).decode(errors="replace")


def _statements_around(node: ast.AST, number: int) -> Iterator[ast.stmt]:
    """The outermost first."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            first = min(each.lineno for each in [child, *getattr(child, "decorator_list", ())])
            if first <= number <= (child.end_lineno or 0):
                yield child
                yield from _statements_around(child, number)
        elif isinstance(child, (ast.ExceptHandler, ast.match_case)):
            yield from _statements_around(child, number)


class SourceText:
    """Only so much source is read, so ask for the most wanted lines first."""

    def __init__(self, summary: Summary) -> None:
        self._notes = Notes(summary)
        self._files: dict[str, _File | None] = {}
        self._characters_left = _MOST_CHARACTERS

    def line(self, file: str, number: int, function: str) -> str:
        """Without its indentation. "" where it cannot be given. `file` is as `origin.as_shown` gives it."""
        if file not in self._files:
            self._files[file] = self._read(file)
        found = self._files[file]
        return found.line(number, function) if found else ""

    def _read(self, file: str) -> _File | None:
        if self._characters_left <= 0 or file.startswith("<"):
            return None
        text = self._notes.unchanged_text(file).removeprefix("\ufeff").replace("\r", "\n")
        is_a_program = file.endswith((".py", ".pyw")) or _STARTS_PYTHON.match(text)
        if not text or not is_a_program:
            return None
        self._characters_left -= len(text)
        try:
            # A warning about the user's code, such as of an invalid escape, is not ours to give.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return _File(text, ast.parse(text))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None
