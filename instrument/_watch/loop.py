"""Reads and publishes at an interval, until a signal or a count ends it."""

import logging
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress

from instrument._errors import InstrumentError
from instrument._export.metrics.data import Counters, ResourceData
from instrument._export.metrics.points import Point
from instrument._export.otlp import resource
from instrument._settings import sdk_disabled

Source = Callable[[], Iterable[Point]]
Publisher = Callable[[int, list[Point]], None]
"""Takes the time of a reading, and its points."""

_log = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_FIRST_READING_SECONDS = 0.2  # CPU utilization is a difference, so it needs some time behind it.
_STOP_SECONDS = 3.0


class Stream:
    """The readings of one publisher, as they are handed to a destination."""

    def __init__(self, cumulative: bool = False) -> None:
        if sdk_disabled():
            raise InstrumentError("OTEL_SDK_DISABLED is set, so nothing would be published. Unset it.")
        self._cumulative = cumulative
        self._counters = Counters(0, {})
        self._resource = resource.of_watch()

    def stamp(self, taken: int, reading: list[Point]) -> ResourceData:
        group = ResourceData(self._resource, {}, "instrument.watch")
        found = {f"{point.metric.name} {point.attributes}": point for point in reading}
        for metric, datum in self._counters.stamp(found, taken, self._cumulative):
            group.metrics.setdefault(metric, []).append(datum)
        return group


def run(
    sources: Sequence[AbstractContextManager[Source]],
    outputs: Sequence[AbstractContextManager[Publisher]],
    interval: float,
    count: int | None,
) -> None:
    """The work is on a thread: Python handles no signal while its main thread is stuck in the driver."""
    stop = threading.Event()
    # Unlike an event, this may be used from a signal handler.
    wake: queue.SimpleQueue[None] = queue.SimpleQueue()
    failures: list[BaseException] = []

    def work() -> None:
        try:
            with ExitStack() as stack:
                publishers = [stack.enter_context(output) for output in outputs]
                readers = [stack.enter_context(source) for source in sources]
                _repeat(readers, publishers, interval, count, stop)
        except BaseException as error:
            failures.append(error)
        finally:
            wake.put(None)

    thread = threading.Thread(target=work, name="instrument-watch", daemon=True)
    with ExitStack() as handlers:
        for number in _SIGNALS:
            handlers.callback(signal.signal, number, signal.signal(number, lambda *_: wake.put(None)))
        thread.start()
        _wait(wake)
        stop.set()
        thread.join(_STOP_SECONDS)
    if thread.is_alive():
        _log.warning("a reading has not returned; leaving without it")
    if failures:
        raise failures[0]


def _wait(wake: queue.SimpleQueue[None]) -> None:
    # With a timeout, because a signal that lands on another thread does not interrupt this one.
    while True:
        with suppress(queue.Empty):
            return wake.get(timeout=0.5)


def _repeat(
    readers: Sequence[Source],
    publishers: Sequence[Publisher],
    interval: float,
    count: int | None,
    stop: threading.Event,
) -> None:
    due = time.monotonic() + min(interval, _FIRST_READING_SECONDS)
    done = 0
    while done != count and not stop.wait(max(0.0, due - time.monotonic())):
        reading = [point for read in readers for point in read()]
        for publish in publishers:
            publish(time.time_ns(), reading)
        for point in reading:
            _log.debug("%s %s = %s", point.metric.name, point.attributes, point.value)
        done += 1
        # After a stall, keep the pace and do not catch up in a burst.
        due = max(due + interval, time.monotonic())
