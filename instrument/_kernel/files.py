"""Small reads of the kernel's text files."""

from __future__ import annotations

import sys

from instrument._guard import pass_on_if_the_programs
from instrument._real import os

HAS_PROC = sys.platform == "linux" and os.path.exists("/proc/self/stat")


def raise_unless_the_kernels(error: OSError) -> None:
    """A `TimeoutError` from the program's signal handler is an `OSError` too, and mostly has no number."""
    pass_on_if_the_programs(error)
    if error.errno is None:
        raise error


def read(path: str) -> bytes | None:
    """The whole file, or None if it cannot be read.

    Only an empty read is the end. In the middle of a list in `/proc` a read is short whenever the next entry does
    not fit, and one entry can be of any length.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise_unless_the_kernels(error)
        return None
    try:
        chunks = []
        while chunk := os.read(descriptor, 4096):
            chunks.append(chunk)
        return b"".join(chunks)
    except OSError as error:
        raise_unless_the_kernels(error)
        return None
    finally:
        os.close(descriptor)


def number(path: str) -> int | None:
    """The integer that a file holds."""
    try:
        return int(read(path) or b"")
    except ValueError as error:
        pass_on_if_the_programs(error)
        return None


def field(text: bytes | None, label: bytes) -> int | None:
    """The integer after `label`, on the line that starts with it."""
    if not text:
        return None
    start = (b"\n" + text).find(b"\n" + label)
    if start < 0:
        return None
    try:
        return int(text[start + len(label) : start + len(label) + 40].split(None, 1)[0])
    except (ValueError, IndexError) as error:
        pass_on_if_the_programs(error)
        return None


def kibibytes(text: bytes | None, label: bytes) -> int | None:
    value = field(text, label)
    return None if value is None else value * 1024
