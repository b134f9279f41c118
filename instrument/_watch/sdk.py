"""Shows the latest reading to an OpenTelemetry metric reader, through observable instruments."""

import socket
import time
from collections.abc import Callable, Iterable
from functools import partial

from opentelemetry.metrics import CallbackOptions, NoOpMeter, Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource

from instrument._errors import InstrumentError
from instrument._export.metrics.points import Metric, Point


class Instruments:
    def __init__(self, reader: MetricReader, interval: float) -> None:
        # The detector comes again, last, so that the user's variables beat our defaults.
        defaults = Resource.create({"service.name": "instrument-watch", "host.name": socket.gethostname()})
        resource = defaults.merge(OTELResourceDetector().detect())
        self._provider = MeterProvider([reader], resource, shutdown_on_exit=False)
        self._meter = self._provider.get_meter("instrument.watch")
        if isinstance(self._meter, NoOpMeter):
            raise InstrumentError("OTEL_SDK_DISABLED is set, so nothing would be published. Unset it.")
        self._made: set[Metric] = set()
        self._lifetime = max(3 * interval, 2.0)
        self._latest: tuple[list[Point], float] = ([], 0.0)

    def show(self, reading: list[Point]) -> None:
        self._latest = (reading, time.monotonic() + self._lifetime)
        for metric in dict.fromkeys(point.metric for point in reading if point.metric not in self._made):
            creators: dict[str, Callable[..., object]] = {
                "gauge": self._meter.create_observable_gauge,
                "counter": self._meter.create_observable_counter,
                "updowncounter": self._meter.create_observable_up_down_counter,
            }
            create = creators[metric.kind]
            create(metric.name, [partial(self._observe, metric)], metric.unit, metric.description)
            self._made.add(metric)

    def _observe(self, metric: Metric, options: CallbackOptions) -> Iterable[Observation]:
        reading, expiry = self._latest
        # While a driver call hangs there is no new reading, and the old one must not pass for new.
        if time.monotonic() > expiry:
            return []
        return [Observation(point.value, point.attributes) for point in reading if point.metric == metric]
