"""Metrics as an OTLP request. The SDK's metrics would double the time that the exporter takes to start."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_CUMULATIVE, AGGREGATION_TEMPORALITY_DELTA

from instrument._export.metrics.data import Datum, Histogram, ResourceData, is_delta
from instrument._export.metrics.points import Metric

_FIELDS = {str: "string_value", bool: "bool_value", int: "int_value", float: "double_value"}


def encode(groups: Sequence[ResourceData]) -> bytes:
    request = ExportMetricsServiceRequest()
    for group in groups:
        out = request.resource_metrics.add()
        _fill(out.resource.attributes, group.resource)
        scope = out.scope_metrics.add(scope={"name": group.scope})
        for metric, data in group.metrics.items():
            _add(scope.metrics.add(name=metric.name, unit=metric.unit, description=metric.description), metric, data)
    return request.SerializeToString()


def _add(out: Any, metric: Metric, data: list[Datum]) -> None:
    body = getattr(out, metric.kind if metric.kind in ("gauge", "histogram") else "sum")
    if metric.kind != "gauge":
        delta = is_delta(metric)
        body.aggregation_temporality = AGGREGATION_TEMPORALITY_DELTA if delta else AGGREGATION_TEMPORALITY_CUMULATIVE
    if metric.kind == "counter":
        body.is_monotonic = True
    for attributes, start, time, value in data:
        point = body.data_points.add(start_time_unix_nano=start, time_unix_nano=time)
        _fill(point.attributes, attributes)
        if isinstance(value, Histogram):
            point.count, point.sum, point.min, point.max = sum(value.buckets), value.sum, value.min, value.max
            point.bucket_counts.extend(value.buckets)
            point.explicit_bounds.extend(metric.bounds)
        elif isinstance(value, int) and abs(value) < 1 << 63:
            point.as_int = value
        else:
            point.as_double = value


def _fill(target: Any, attributes: Mapping[str, Any]) -> None:
    for key, value in attributes.items():
        setattr(target.add(key=key).value, _FIELDS[type(value)], value)
