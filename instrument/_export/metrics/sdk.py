"""Metrics as the SDK's objects, for the `console` exporter, Prometheus's and those of third parties."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opentelemetry.sdk.metrics import export
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from instrument._export.metrics.data import Datum, Histogram, ResourceData, is_delta
from instrument._export.metrics.points import Metric


def metrics_data(groups: Sequence[ResourceData], cumulative: bool = False) -> export.MetricsData:
    found = []
    for group in groups:
        bodies = {metric: _body(metric, data, cumulative) for metric, data in group.metrics.items()}
        metrics = [export.Metric(m.name, m.description, m.unit, body) for m, body in bodies.items()]
        scope = export.ScopeMetrics(InstrumentationScope(group.scope), metrics, "")
        found.append(export.ResourceMetrics(Resource(group.resource), [scope], ""))
    return export.MetricsData(found)


def _body(metric: Metric, data: list[Datum], cumulative: bool) -> export.Gauge | export.Sum | export.Histogram:
    temporality = export.AggregationTemporality["DELTA" if is_delta(metric) and not cumulative else "CUMULATIVE"]
    found = [_point(metric, datum) for datum in data]
    if metric.kind == "gauge":
        return export.Gauge(found)
    if metric.kind == "histogram":
        return export.Histogram(found, temporality)
    return export.Sum(found, temporality, metric.kind == "counter")


def _point(metric: Metric, datum: Datum) -> Any:
    head, value = (dict(datum.attributes), datum.start, datum.time), datum.value
    if not isinstance(value, Histogram):
        return export.NumberDataPoint(*head, value)
    count = sum(value.buckets)
    return export.HistogramDataPoint(*head, count, value.sum, value.buckets, metric.bounds, value.min, value.max)
