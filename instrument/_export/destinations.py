"""Where spans and metrics go, by `OTEL_TRACES_EXPORTER` and `OTEL_METRICS_EXPORTER`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from instrument import _settings
from instrument._errors import InstrumentError
from instrument._export.metrics.data import MetricDestination
from instrument._export.metrics.halving import Halving
from instrument._export.otlp import endpoint
from instrument._export.otlp.outcome import ACCEPTED, Outcome
from instrument._export.otlp.transport import Transport, connect
from instrument._export.spans.shape import Limits
from instrument._export.spans.shipper import Destination
from instrument._journal.attributes import Value
from instrument._journal.delivery import Signal
from instrument._journal.model import Span

Console = Callable[[str], bool]
"""Takes the `console` exporter's text, or returns False if it cannot just now."""

# Collectors take 4 MiB in a gRPC message by default.
_LARGEST_REQUEST = 3 << 20


def for_spans(console: Console) -> list[Destination]:
    limits = Limits.from_environment()

    def destination(name: str) -> Destination:
        if connection := _connection("TRACES", name):
            return _spans_to_otlp(connection, limits)
        from instrument._export.spans import sdk

        export = _to_console(console, sdk.as_json) if name == "console" else _to_plugin("TRACES", name)
        return lambda resource, spans: export(sdk.readable(resource, spans, limits))

    return [destination(name) for name in _settings.exporters("TRACES")]


def for_metrics(console: Console) -> list[MetricDestination]:
    return [metrics_to(name, console) for name in _settings.exporters("METRICS")]


def metrics_to(name: str, console: Console = bool, warn: Callable[[str], None] | None = None) -> MetricDestination:
    if connection := _connection("METRICS", name, warn):
        from instrument._export.metrics import protobuf

        return Halving(lambda groups: connection.send(protobuf.encode(groups)))
    from instrument._export.metrics import sdk

    if name == "console":
        export = _to_console(console, lambda data: f"{data.to_json()}\n")
    else:
        export = _to_plugin("METRICS", name)
    return lambda groups: export(sdk.metrics_data(groups))


def _connection(signal: Signal, name: str, warn: Callable[[str], None] | None = None) -> Transport | None:
    # Credential providers are plug-ins of the official exporters, so only those can use them.
    provided = any(k.startswith("OTEL_PYTHON_EXPORTER_OTLP_") and k.endswith("CREDENTIAL_PROVIDER") for k in os.environ)
    if name in ("otlp", "otlp_proto_http", "otlp_proto_grpc") and not provided:
        return connect(endpoint.from_environment(signal, name, warn))
    return None


def _spans_to_otlp(connection: Transport, limits: Limits) -> Destination:
    from instrument._export.spans import protobuf

    def send(resource: Mapping[str, Value], spans: Sequence[Span]) -> Outcome:
        request = protobuf.encode(resource, spans, limits)
        if len(request) > _LARGEST_REQUEST and len(spans) > 1:
            return Outcome("too_large", size=len(request))
        return connection.send(request)

    return send


def _to_console(console: Console, as_text: Callable[[Any], str]) -> Callable[[Any], Outcome]:
    waiting = Outcome("retry", "the console output is waiting for flush()")
    return lambda data: ACCEPTED if console(as_text(data)) else waiting


def _to_plugin(signal: Signal, name: str) -> Callable[[Any], Outcome]:
    if name == "otlp":
        name = f"otlp_proto_{endpoint.from_environment(signal).protocol}"
    exporter = _load(signal, name)

    def send(data: Any) -> Outcome:
        # The exporter has done its own retrying. An error's text may hold a token, so only its type is shown.
        try:
            # Flushed at once, since the cursor moves on and this process may be ended at any moment.
            if exporter.export(data).name == "SUCCESS" and getattr(exporter, "force_flush", list)() is not False:
                return ACCEPTED
        except Exception as error:
            return Outcome("rejected", f"the exporter {name!r} raised {type(error).__name__}")
        return Outcome("rejected", f"the exporter {name!r} failed")

    return send


def _load(signal: Signal, name: str) -> Any:
    import site
    import sys
    from importlib.metadata import entry_points

    # Our child starts without `.pth` files, and a package that is installed for editing is found through one.
    if sys.flags.no_site:
        for folder in [each for each in sys.path if each.endswith(("site-packages", "dist-packages"))]:
            site.addsitedir(folder)
    remedy = f"correct OTEL_{signal}_EXPORTER"
    for entry in entry_points(group=f"opentelemetry_{signal.lower()}_exporter"):
        if entry.name.lower() != name:
            continue
        try:
            kind = entry.load()
            # Check before making one: Prometheus's reader would open the program's own port.
            if not isinstance(kind, type) or hasattr(kind, "export"):
                return kind()
        except Exception as error:
            raise InstrumentError(
                f"the exporter {name!r} raised {type(error).__name__} as it started. Check its settings, or {remedy}"
            ) from None
        raise InstrumentError(f"{name!r} is scraped, and a recording's metrics can only be sent. Use otlp for them")
    raise InstrumentError(f"no exporter named {name!r} is installed. Install it, or {remedy}")
