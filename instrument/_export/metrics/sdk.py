"""Metrics as the SDK's objects, for the `console` exporter and for those of third parties."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opentelemetry.sdk.metrics import export
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from instrument._export.metrics.data import Datum, Group, Histogram, is_delta
from instrument._export.metrics.points import Metric
from instrument._export.spans.shape import SCOPE


def metrics_data(groups: Sequence[Group]) -> export.MetricsData:
    found = []
    for group in groups:
        metrics = [export.Metric(m.name, m.description, m.unit, _body(m, data)) for m, data in group.metrics.items()]
        scope = export.ScopeMetrics(InstrumentationScope(SCOPE), metrics, "")
        found.append(export.ResourceMetrics(Resource(group.resource), [scope], ""))
    return export.MetricsData(found)


def _body(metric: Metric, data: list[Datum]) -> export.Gauge | export.Sum | export.Histogram:
    temporality = export.AggregationTemporality["DELTA" if is_delta(metric) else "CUMULATIVE"]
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
