"""The files that commands write."""

from __future__ import annotations

import contextlib
import gzip
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO


@contextlib.contextmanager
def written(path: str) -> Iterator[TextIO]:
    """Text for `path`, compressed if it ends in `.gz`."""
    if path == "-":
        yield sys.stdout
        return
    compressed = path.lower().endswith(".gz")
    with (
        replacing(path) as draft,
        gzip.open(draft, "wt", 3, "utf-8") if compressed else open(draft, "w", encoding="utf-8") as file,
    ):
        yield file


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """The name to write to, so that an earlier file at `path` stays until the new one is whole."""
    if not os.path.isfile(path) or os.path.islink(path) or not os.access(os.path.dirname(path) or ".", os.W_OK):
        yield path
        return
    draft = Path(f"{path}.{os.getpid()}.tmp")
    try:
        draft.touch(0o600)
        yield str(draft)
        shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
