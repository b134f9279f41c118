"""Where a trace starts: the parent that the environment names, and the standard samplers."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from opentelemetry.context import Context
from opentelemetry.trace import SpanContext, get_current_span, set_span_in_context

from instrument._capture.core.context import RemoteParent
from instrument._guard import guarded, warn_once
from instrument._settings import variable

CARRIED = ("traceparent", "tracestate", "baggage")


def extract(carrier: Mapping[str, str]) -> Context:
    found = Context()
    if carrier.get("traceparent"):
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        found = TraceContextTextMapPropagator().extract(carrier, found)
        if (parent := get_current_span(found).get_span_context()).is_valid and not parent.trace_state:
            found = set_span_in_context(RemoteParent(parent), found)
    if carrier.get("baggage"):
        from opentelemetry.baggage.propagation import W3CBaggagePropagator

        found = W3CBaggagePropagator().extract(carrier, found)
    return found


def can_inject() -> bool:
    """Whether `inject` has nothing left to import."""
    return "opentelemetry.baggage.propagation" in sys.modules


def inject(context: Context) -> dict[str, str]:
    from opentelemetry.baggage.propagation import W3CBaggagePropagator
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier, context)
    W3CBaggagePropagator().inject(carrier, context)
    return carrier


def inherited() -> Context:
    """The context that `TRACEPARENT`, `TRACESTATE` and `BAGGAGE` describe."""
    return extract({name: value for name in CARRIED if (value := variable(name.upper()))})


class TraceSampler(NamedTuple):
    """`OTEL_TRACES_SAMPLER`, without importing the SDK. It decides what is exported; everything is recorded."""

    ratio: float = 1.0
    parent_based: bool = True

    def keeps(self, trace_id: int, parent: SpanContext | None) -> bool:
        if parent is not None and self.parent_based:
            return parent.trace_flags.sampled
        return trace_id & 0xFFFFFFFFFFFFFFFF < round(self.ratio * 2**64)


def trace_sampler() -> TraceSampler:
    name = variable("OTEL_TRACES_SAMPLER").lower() or "parentbased_always_on"
    kind = name.removeprefix("parentbased_")
    ratio = 0.0 if kind == "always_off" else 1.0
    if kind == "traceidratio":
        text = variable("OTEL_TRACES_SAMPLER_ARG") or "1"
        try:
            ratio = float(text)
        except ValueError:
            ratio = -1
        if not 0 <= ratio <= 1:
            warn_once("sampler ratio", f"ignoring OTEL_TRACES_SAMPLER_ARG={text!r}: expected a number from 0 to 1")
            ratio = 1.0
    elif kind not in ("always_on", "always_off"):
        warn_once(
            "sampler name",
            f"OTEL_TRACES_SAMPLER={name!r} applies only to a TracerProvider's spans; every other trace is exported",
        )
        return TraceSampler()
    return TraceSampler(ratio, kind != name)


def installed_sampler() -> Any:
    """The SDK sampler of another package that `OTEL_TRACES_SAMPLER` names, if any."""
    name = variable("OTEL_TRACES_SAMPLER")
    if name.lower().removeprefix("parentbased_") in ("", "always_on", "always_off", "traceidratio"):
        return None
    from importlib.metadata import entry_points

    with guarded(f"loading the sampler {name!r}"):
        for entry in entry_points(group="opentelemetry_traces_sampler", name=name):
            return entry.load()(variable("OTEL_TRACES_SAMPLER_ARG") or None)
    return None
