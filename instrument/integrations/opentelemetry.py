"""Records the spans of every library that uses the OpenTelemetry API."""

from __future__ import annotations

from opentelemetry import trace

from instrument._capture import spans
from instrument._capture.core import context
from instrument._capture.provider import the_provider as _TracerProvider
from instrument._errors import InstrumentError

__all__ = ["enable"]


def enable() -> None:
    """Become the global `TracerProvider`, or add a processor to the SDK's if the program has set that one."""
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        trace.set_tracer_provider(_TracerProvider())
    provider = trace.get_tracer_provider()
    if provider is context.own_provider or spans.processed is not None:
        return
    if not hasattr(provider, "add_span_processor"):
        raise InstrumentError(
            f"the global TracerProvider is already a {type(provider).__name__}, which takes no span processors. "
            "Call enable() before it is set, or set the SDK's provider."
        )
    from instrument._capture.processor import Processor

    provider.add_span_processor(Processor(provider))
