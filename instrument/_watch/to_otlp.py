"""Sends each reading with the official OTLP exporter, which the standard variables configure."""

import logging
import math
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from opentelemetry.sdk.metrics.export import MetricExporter, PeriodicExportingMetricReader

from instrument._errors import InstrumentError
from instrument._export.metrics.points import Point
from instrument._settings import variable
from instrument._watch.loop import Sink
from instrument._watch.sdk import Instruments

_log = logging.getLogger(__name__)

_LAST_EXPORT_SECONDS = 2.0


@contextmanager
def sink(interval: float) -> Iterator[Sink]:
    # The reader keeps no clock of its own: on one, it would repeat some readings and skip others.
    reader = PeriodicExportingMetricReader(_exporter(), export_interval_millis=math.inf)
    instruments = Instruments(reader, interval)
    waiting: queue.SimpleQueue[list[Point] | None] = queue.SimpleQueue()

    def send() -> None:
        while True:
            batch = [waiting.get()]
            while not waiting.empty():
                batch.append(waiting.get())
            # Readings are stamped when they are sent, so after a slow export only the newest is true.
            if readings := [each for each in batch if each is not None]:
                instruments.show(readings[-1])
                reader.collect()
            if None in batch:
                return

    # On a thread, so that a collector that is down delays neither the other sinks nor the exit.
    thread = threading.Thread(target=send, name="instrument-watch-otlp", daemon=True)
    thread.start()
    _log.info("sending to OTLP")
    try:
        yield waiting.put
    finally:
        waiting.put(None)
        thread.join(_LAST_EXPORT_SECONDS)
        if thread.is_alive():
            _log.warning("the OTLP endpoint has not taken the last reading")


def _exporter() -> MetricExporter:
    logging.getLogger("opentelemetry.util.re").addFilter(_hide_header)
    protocol = variable("OTEL_EXPORTER_OTLP_METRICS_PROTOCOL") or variable("OTEL_EXPORTER_OTLP_PROTOCOL")
    create = _exporter_class(protocol.lower())
    try:
        return create()
    except Exception as error:  # Each bad variable has its own type, and some have a bare Exception.
        message = f"cannot set up OTLP: {error}. Check the OTEL_EXPORTER_OTLP_* variables."
        raise InstrumentError(message) from None


def _exporter_class(protocol: str) -> Callable[[], MetricExporter]:
    if protocol in ("", "http/protobuf"):
        from opentelemetry.exporter.otlp.proto.http import metric_exporter as http

        return http.OTLPMetricExporter
    if protocol != "grpc":
        raise InstrumentError(f"the OTLP protocol {protocol!r} is not supported. Use http/protobuf or grpc.")
    try:
        from opentelemetry.exporter.otlp.proto.grpc import metric_exporter as grpc
    except ImportError:
        raise InstrumentError("OTLP over gRPC is not installed. Install instrument-sdk[grpc].") from None
    return grpc.OTLPMetricExporter


def _hide_header(record: logging.LogRecord) -> bool:
    """The SDK quotes a header that it cannot parse, and headers hold tokens."""
    record.msg, record.args = "ignoring a malformed header in OTEL_EXPORTER_OTLP_*HEADERS", ()
    return True
