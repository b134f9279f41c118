"""Where spans go, by `OTEL_TRACES_EXPORTER`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from instrument import _settings
from instrument._errors import InstrumentError
from instrument._export import endpoint
from instrument._export.outcome import ACCEPTED, Outcome
from instrument._export.shape import Limits
from instrument._journal.attributes import Value
from instrument._journal.model import Span

Destination = Callable[[Mapping[str, Value], Sequence[Span]], Outcome]
Console = Callable[[str], bool]
"""Takes the `console` exporter's text, or returns False if it cannot just now."""

OTLP_NAMES = ("otlp", "otlp_proto_http", "otlp_proto_grpc")
# Collectors take 4 MiB in a gRPC message by default.
_LARGEST_REQUEST = 3 << 20


def from_environment(console: Console) -> list[Destination]:
    limits = Limits.from_environment()
    return [_destination(name, limits, console) for name in _settings.exporters("TRACES")]


def _destination(name: str, limits: Limits, console: Console) -> Destination:
    if name == "console":
        return _to_console(console, limits)
    if name in OTLP_NAMES:
        target = endpoint.from_environment("TRACES", name)
        if not needs_official_exporter():
            return _to_otlp(target, limits)
        name = f"otlp_proto_{target.protocol}"
    return _to_exporter(name, plugin("traces", name), limits)


def needs_official_exporter() -> bool:
    """Credential providers are plug-ins of the official exporters."""
    return any(
        key.startswith("OTEL_PYTHON_EXPORTER_OTLP_") and key.endswith("CREDENTIAL_PROVIDER") for key in os.environ
    )


def plugin(signal: str, name: str) -> Any:
    from importlib.metadata import entry_points

    for entry in entry_points(group=f"opentelemetry_{signal}_exporter", name=name):
        return entry.load()()
    raise InstrumentError(
        f"no exporter named {name!r} is installed. Install it, or correct OTEL_{signal.upper()}_EXPORTER"
    )


def _to_otlp(target: endpoint.Endpoint, limits: Limits) -> Destination:
    from instrument._export import otlp, transport

    connection = transport.connect(target)

    def send(resource: Mapping[str, Value], spans: Sequence[Span]) -> Outcome:
        request = otlp.encode(resource, spans, limits)
        if len(request) > _LARGEST_REQUEST and len(spans) > 1:
            return Outcome("too_large")
        return connection.send(request)

    return send


def _to_console(console: Console, limits: Limits) -> Destination:
    import io

    from opentelemetry.sdk.trace.export import ConsoleSpanExporter

    from instrument._export import sdk

    def send(resource: Mapping[str, Value], spans: Sequence[Span]) -> Outcome:
        ConsoleSpanExporter(out=(text := io.StringIO()), formatter=_as_json).export(
            sdk.readable(resource, spans, limits)
        )
        return ACCEPTED if console(text.getvalue()) else Outcome("retry", "the console output is waiting for flush()")

    return send


def _as_json(span: Any) -> str:
    # The SDK's own formatter fails on an attribute that is bytes.
    for holder in (span, *span.events, *span.links):
        holder._attributes = {k: repr(v) if _has_bytes(v) else v for k, v in (holder.attributes or {}).items()}
    return f"{span.to_json()}\n"


def _has_bytes(value: object) -> bool:
    return isinstance(value, bytes) or (isinstance(value, tuple) and any(isinstance(item, bytes) for item in value))


def _to_exporter(name: str, exporter: Any, limits: Limits) -> Destination:
    from opentelemetry.sdk.trace.export import SpanExportResult

    from instrument._export import sdk

    def send(resource: Mapping[str, Value], spans: Sequence[Span]) -> Outcome:
        # It has done its own retrying, and does not say why it failed.
        try:
            if exporter.export(sdk.readable(resource, spans, limits)) is SpanExportResult.SUCCESS:
                return ACCEPTED
        except Exception as error:
            return Outcome("rejected", f"the exporter {name!r} raised {type(error).__name__}")
        return Outcome("rejected", f"the exporter {name!r} failed")

    return send
