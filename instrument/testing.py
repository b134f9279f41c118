"""Lets a program's tests assert on its own spans."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator

from instrument import _settings
from instrument._capture.session import flush
from instrument._capture.session.current import reconsider, start
from instrument._capture.session.recorder import Recorder
from instrument._capture.session.state import session
from instrument._journal.model import Mark, Span
from instrument._load.recording import Recording

__all__ = ["capture"]


class Captured:
    """What has been recorded so far, and after the block all of it."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._final: Recording | None = None

    def _read(self) -> Recording:
        if self._final is not None:
            return self._final
        flush.copy_spool(self._recorder)
        return Recording(self._recorder.folder)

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
    folder, before = tempfile.mkdtemp(prefix="instrument-capture-"), dict(_settings.configured)
    _settings.update({"enabled": True, "dir": folder, "run_id": "capture"})
    try:
        session.unexported.add(_settings.current().root)
        recorder = Recorder(_settings.current())
        reconsider()
        start(recorder, _settings.current(), sampled=False)
        captured = Captured(recorder)
        try:
            yield captured
        finally:
            if recorder.unforked[0]:
                captured._final = captured._read()
                recorder.leave()
    finally:
        _settings.update(dict.fromkeys(_settings.configured) | before)
        reconsider()
        shutil.rmtree(folder, ignore_errors=True)
