"""Serves the latest reading for Prometheus to scrape. A scrape never touches the driver."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from instrument._errors import InstrumentError
from instrument._export.metrics import sdk
from instrument._export.metrics.data import ResourceData
from instrument._export.metrics.points import Point
from instrument._watch.loop import Publisher, Stream

_log = logging.getLogger(__name__)


@contextmanager
def publisher(hostname: str, port: int, interval: float) -> Iterator[Publisher]:
    try:
        from opentelemetry.exporter.prometheus import PrometheusMetricReader
        from prometheus_client import REGISTRY, CollectorRegistry, start_http_server
    except ImportError:
        raise InstrumentError("the Prometheus exporter is not installed. Install instrument-sdk[prometheus].") from None

    stream = Stream(cumulative=True)
    latest: tuple[list[ResourceData], float] = ([], 0.0)

    def publish(taken: int, reading: list[Point]) -> None:
        nonlocal latest
        latest = [stream.stamp(taken, reading)], time.monotonic() + max(3 * interval, 2.0)

    def collect(*_: object, **__: object) -> object:
        groups, expiry = latest
        # While a driver call hangs there is no new reading, and the old one must not pass for new.
        return sdk.metrics_data(groups, cumulative=True) if time.monotonic() < expiry else None

    # This is how a `MeterProvider` attaches itself to a reader.
    PrometheusMetricReader()._set_collect_callback(collect)  # type: ignore[arg-type]
    registry = CollectorRegistry()
    registry.register(_OneAtATime(REGISTRY))
    try:
        server, _ = start_http_server(port, hostname.strip("[]"), registry)
    except (OSError, UnicodeError) as error:
        raise InstrumentError(
            f"cannot listen on {hostname}:{port}: {error}. Choose another --publish-port or --publish-hostname."
        ) from None
    bound = str(server.server_address[0])
    _log.info("serving http://%s:%d/metrics", f"[{bound}]" if ":" in bound else bound, server.server_port)
    try:
        yield publish
    finally:
        server.shutdown()
        server.server_close()


class _OneAtATime:
    """The exporter passes data through one queue, so scrapes that overlap would take each other's."""

    def __init__(self, registry: Any) -> None:
        self._registry = registry
        self._lock = threading.Lock()

    def collect(self) -> list[Any]:
        with self._lock:
            return list(self._registry.collect())
