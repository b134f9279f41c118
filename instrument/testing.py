"""Lets a program's tests assert on its own spans."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator

from instrument import _settings
from instrument._capture import flush
from instrument._capture.session import current as recorder
from instrument._capture.session.recorder import Recorder
from instrument._journal.model import Mark, Span
from instrument._load.recording import Recording

__all__ = ["capture"]


class Captured:
    """What has been recorded so far, and after the block all of it."""

    def __init__(self, own: Recorder) -> None:
        self._own = own
        self._final: Recording | None = None

    def _read(self) -> Recording:
        if self._final is not None:
            return self._final
        flush.copy_spool(self._own)
        return Recording(self._own.place.folder)

    @property
    def spans(self) -> list[Span]:
        return self._read().spans

    @property
    def tasks(self) -> list[Span]:
        return self._read().tasks

    @property
    def marks(self) -> list[Mark]:
        return self._read().marks

    def task(self, name: str) -> Span:
        """The latest task of this name."""
        return self._read().task(name)


@contextlib.contextmanager
def capture() -> Iterator[Captured]:
    """Record the block into a temporary run, even if recording is off. Nothing is exported."""
    folder, before = tempfile.mkdtemp(prefix=_settings.CAPTURE_PREFIX), dict(_settings.configured)
    _settings.update({"enabled": True, "dir": folder, "run_id": "capture"})
    try:
        own = Recorder(_settings.current(), exports=False)
        recorder.reconsider()
        recorder.start(own, _settings.current(), sampled=False)
        captured = Captured(own)
        try:
            yield captured
        finally:
            if own.unforked[0]:
                captured._final = captured._read()
                own.leave()
    finally:
        _settings.update(dict.fromkeys(_settings.configured) | before)
        recorder.reconsider()
        shutil.rmtree(folder, ignore_errors=True)
