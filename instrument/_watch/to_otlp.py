"""Sends each reading over the connection that export uses."""

import logging
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from instrument._export import destinations
from instrument._export.metrics.points import Point
from instrument._watch.loop import Publisher, Stream

_log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_LAST_EXPORT_SECONDS = 2.0


@contextmanager
def publisher() -> Iterator[Publisher]:
    stream, destination = Stream(), destinations.metrics_to("otlp", warn=_log.warning)
    waiting: queue.SimpleQueue[tuple[int, list[Point]] | None] = queue.SimpleQueue()

    def send() -> None:
        problem = ""
        backlog: list[tuple[int, list[Point]] | None] = []
        while None not in backlog:
            backlog = [waiting.get(), *(waiting.get() for _ in range(waiting.qsize()))]
            # After a slow request, only the newest reading is sent.
            batch = [stream.stamp(*reading) for reading in [each for each in backlog if each][-1:]]
            while batch:
                outcome = destination(batch)
                if outcome.reason != problem:
                    problem = outcome.reason
                    _log.log(logging.WARNING if problem else logging.INFO, "OTLP: %s", problem or "sending again")
                if outcome.kind == "retry" and None not in backlog:
                    time.sleep(outcome.retry_after or _RETRY_SECONDS)
                if outcome.kind != "retry" or None in backlog or not waiting.empty():
                    break

    # On a thread, so that a collector that is down delays neither the other publishers nor the exit.
    thread = threading.Thread(target=send, name="instrument-watch-otlp", daemon=True)
    thread.start()
    _log.info("sending to OTLP")
    try:
        yield lambda taken, reading: waiting.put((taken, reading))
    finally:
        waiting.put(None)
        thread.join(_LAST_EXPORT_SECONDS)
        if thread.is_alive():
            _log.warning("the OTLP endpoint has not taken the last reading")
