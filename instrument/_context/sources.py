"""Fingerprints of source files, by which a line is followed through an edit after the old source has gone.

Source can hold secrets, so none is stored. A line becomes three characters. Two are a hash of its shape, which is the
line without its strings, numbers and comment. The third is six bits of a hash of the whole line: enough to tell
`sleep(1)` from `sleep(3)` beside it, and far too few to confirm a guess at a password.
"""

from __future__ import annotations

import difflib
import re
import string
import zlib
from collections import Counter
from collections.abc import Sequence

from instrument._context.files import has_changed, text_of

WIDTH = 3
_DIGITS = string.ascii_letters + string.digits + "+/"
_LARGEST_FILE = 1 << 19
_LITERAL = re.compile(
    r"""
    \#.*
    | \"\"\"(?:\\[\s\S]|[^\\])*?\"\"\" | '''(?:\\[\s\S]|[^\\])*?'''
    | "(?:\\[\s\S]|[^\\"\n])*" | '(?:\\[\s\S]|[^\\'\n])*'
    | \b\d[\w.]*
    """,
    re.VERBOSE,
)


def fingerprint(path: str, since: int) -> str | None:
    """None if the file cannot be read, or has been edited since that moment."""
    text = unedited_text(path, since)
    return fingerprint_of(text) if text else None


def unedited_text(path: str, since: int) -> str:
    """Empty if the file cannot be read, or has been edited since that moment."""
    text = text_of(path, _LARGEST_FILE).replace("\r\n", "\n")
    return "" if has_changed(path, since) else text


def fingerprint_of(text: str) -> str:
    shapes = _LITERAL.sub(lambda literal: "\n" * literal[0].count("\n"), text)
    pairs = zip(shapes.split("\n"), text.split("\n"), strict=True)
    return "".join([_hash(shape, 2) + _hash(line, 1) for shape, line in pairs])


def _hash(line: str, length: int) -> str:
    # Spaces are left out, so that a line stays itself when it is indented or reformatted.
    number = zlib.crc32("".join(line.split()).encode())
    return (_DIGITS[number & 63] + _DIGITS[number >> 6 & 63])[:length]


def moves(before: str, after: str) -> dict[int, int]:
    """From the fingerprints of two versions of a file, the new number of each old line that is still there."""
    old, new = _lines(before), _lines(after)
    if old == new:
        return {number: number for number in range(1, len(old) + 1)}
    matched: dict[int, int] = {}
    gaps = _match_in_order(old, new, range(len(old)), range(len(new)), matched)
    _match_moved(old, new, matched)
    old_shapes, new_shapes = [line[:2] for line in old], [line[:2] for line in new]
    _match_moved(old_shapes, new_shapes, matched)
    taken = set(matched.values())
    for old_gap, new_gap in gaps:
        old_left, new_left = [at for at in old_gap if at not in matched], [at for at in new_gap if at not in taken]
        # Lines of which only a literal has changed, and then those that were rewritten in their place.
        for old_rest, new_rest in _match_in_order(old_shapes, new_shapes, old_left, new_left, matched):
            if len(old_rest) == len(new_rest):
                matched.update(zip(old_rest, new_rest, strict=True))
    return {old_at + 1: new_at + 1 for old_at, new_at in matched.items()}


def _lines(fingerprint: str) -> list[str]:
    return [fingerprint[at : at + WIDTH] for at in range(0, len(fingerprint), WIDTH)]


def _match_in_order(
    old: list[str], new: list[str], old_part: Sequence[int], new_part: Sequence[int], matched: dict[int, int]
) -> list[tuple[Sequence[int], Sequence[int]]]:
    """Add the equal lines of two parts to `matched`, and return the stretches between them."""
    matcher = difflib.SequenceMatcher(None, [old[at] for at in old_part], [new[at] for at in new_part])
    gaps = []
    for kind, old_from, old_to, new_from, new_to in matcher.get_opcodes():
        stretches = old_part[old_from:old_to], new_part[new_from:new_to]
        if kind == "equal":
            matched.update(zip(*stretches, strict=True))
        else:
            gaps.append(stretches)
    return gaps


def _match_moved(old: list[str], new: list[str], matched: dict[int, int]) -> None:
    """A function that was moved past another is out of order. Its lines are those that are left once on each side."""
    taken = set(matched.values())
    old_left = [at for at in range(len(old)) if at not in matched]
    new_left = [at for at in range(len(new)) if at not in taken]
    old_counts, new_counts = Counter(old[at] for at in old_left), Counter(new[at] for at in new_left)
    places = {new[at]: at for at in new_left}
    matched.update({at: places[old[at]] for at in old_left if old_counts[old[at]] == new_counts[old[at]] == 1})
