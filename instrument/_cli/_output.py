"""The files that commands write."""

from __future__ import annotations

import contextlib
import gzip
import os
import sys
from collections.abc import Iterator
from typing import TextIO


@contextlib.contextmanager
def written(path: str) -> Iterator[TextIO]:
    """Text for `path`, compressed if it ends in `.gz`. An earlier file stays until the new one is whole."""
    if path == "-":
        yield sys.stdout
        return
    replaces = os.path.isfile(path) and not os.path.islink(path) and os.access(os.path.dirname(path) or ".", os.W_OK)
    draft = f"{path}.{os.getpid()}.tmp" if replaces else path
    try:
        compressed = path.lower().endswith(".gz")
        with gzip.open(draft, "wt", 3, "utf-8") if compressed else open(draft, "w", encoding="utf-8") as file:
            if replaces:
                os.chmod(draft, os.stat(path).st_mode)
            yield file
        if replaces:
            os.replace(draft, path)
    finally:
        if replaces and os.path.exists(draft):
            os.remove(draft)
