"""Prints each reading: a line for the host and one for each GPU."""

import time
from collections.abc import Iterator

from instrument._export.metrics import points
from instrument._export.metrics.points import Metric, Point, Series

# A label, a divisor and a format.
_GPU_COLUMNS = {
    points.UTILIZATION: ("busy", 0.01, "{:.0f}%"),
    points.ENCODER_UTILIZATION: ("encoder", 0.01, "{:.0f}%"),
    points.DECODER_UTILIZATION: ("decoder", 0.01, "{:.0f}%"),
    points.MEMORY_USAGE: ("memory", 2**30, "{:.1f} GiB"),
    points.MEMORY_LIMIT: ("total", 2**30, "{:.1f} GiB"),
    points.POWER: ("power", 1, "{:.0f} W"),
    points.ENERGY: ("energy", 1000, "{:.1f} kJ"),
    points.TEMPERATURE: ("temp", 1, "{:.0f} C"),
    points.MEMORY_TEMPERATURE: ("memory-temp", 1, "{:.0f} C"),
    points.SM_CLOCK: ("sm-clock", 1e6, "{:.0f} MHz"),
    points.MEMORY_CLOCK: ("memory-clock", 1e6, "{:.0f} MHz"),
}


def publish(taken: int, reading: list[Point]) -> None:
    rows = {"host": list(_host_cells(reading))}
    for point in reading:
        if "hw.name" in point.attributes:
            rows.setdefault(str(point.attributes["hw.name"]), []).append(_gpu_cell(point))
    now = time.strftime("%H:%M:%S", time.localtime(taken / 1e9))
    print("\n".join("  ".join([now, name, *cells]) for name, cells in rows.items()), flush=True)


def _host_cells(reading: list[Point]) -> Iterator[str]:
    def values(metric: Metric) -> dict[str, float]:
        return {"".join(map(str, p.attributes.values())): p.value for p in reading if p.metric == metric}

    if modes := values(points.HOST_CPU_UTILIZATION):
        yield f"cpu {sum(share for mode, share in modes.items() if mode not in ('idle', 'iowait')):.0%}"
    if memory := values(points.HOST_MEMORY_USAGE):
        yield f"memory {memory['used'] / 2**30:.1f} GiB"
        yield f"total {values(points.HOST_MEMORY_LIMIT)[''] / 2**30:.1f} GiB"


def _gpu_cell(point: Point) -> str:
    for series, (label, divisor, form) in _GPU_COLUMNS.items():
        if _belongs(point, series):
            return f"{label} {form.format(point.value / divisor)}"
    return f"{point.metric.name.removeprefix('dcgm.')} {round(point.value, 3)}"


def _belongs(point: Point, series: Series) -> bool:
    return point.metric == series.metric and series.attribute in (None, *point.attributes.items())
