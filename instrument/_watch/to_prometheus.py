"""Serves the latest reading for Prometheus to scrape. A scrape never touches the driver."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from instrument._errors import InstrumentError
from instrument._watch.loop import Sink
from instrument._watch.sdk import Instruments

_log = logging.getLogger(__name__)


@contextmanager
def sink(hostname: str, port: int, interval: float) -> Iterator[Sink]:
    try:
        from opentelemetry.exporter.prometheus import PrometheusMetricReader
        from prometheus_client import REGISTRY, CollectorRegistry, start_http_server
    except ImportError:
        raise InstrumentError("the Prometheus exporter is not installed. Install instrument-sdk[prometheus].") from None

    instruments = Instruments(PrometheusMetricReader(), interval)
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
        yield instruments.show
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
