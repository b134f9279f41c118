"""The spans that ended processes left open. Their usage comes from the samples, which are read once for them all."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator

from instrument._journal.model import Sample, Span
from instrument._recording import unended
from instrument._recording.journal import Journal

# A sampler writes a process's last samples before it notes its death. With no such note, a reading may be this old.
_FRESH_NS = 2_000_000_000


class _Samples:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._reading: tuple[int, dict[str, list[Sample]]] = 0, {}

    def including(self, journal: Journal) -> dict[str, list[Sample]]:
        now, (read_at, found) = time.time_ns(), self._reading
        seen = max(journal.liveness.time, journal.last_time + journal.clock_ahead)
        # A host whose clock is ahead must not cause a reading for each of its processes.
        if read_at < (seen if journal.liveness.witnessed and seen <= now else now - _FRESH_NS):
            self._reading = now, (found := unended.key_samples(self._folder, None))
        return found


_samples_of = functools.lru_cache(maxsize=1)(_Samples)


def spans(journal: Journal) -> Iterator[Span]:
    """Of a journal that has been read to its end."""
    if journal.open:
        yield from unended.spans([journal], samples=_samples_of(journal.folder).including(journal))
