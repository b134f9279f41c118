"""GPU metrics from DCGM, for every GPU that it supports."""

import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from instrument._errors import InstrumentError
from instrument._export.metrics import points
from instrument._export.metrics.points import Metric, Point, PointAttributes, Series
from instrument._watch.loop import Source
from instrument.gpu import dcgm

_log = logging.getLogger(__name__)

# The fields that NVML gives too, or that the conventions name, each with its change of unit.
_CONVERTED: dict[int, tuple[Series, Callable[[float], float]]] = {
    203: (points.UTILIZATION, lambda percent: percent / 100),
    206: (points.ENCODER_UTILIZATION, lambda percent: percent / 100),
    207: (points.DECODER_UTILIZATION, lambda percent: percent / 100),
    252: (points.MEMORY_USAGE, lambda mebibytes: mebibytes * 2**20),
    250: (points.MEMORY_LIMIT, lambda mebibytes: mebibytes * 2**20),
    155: (points.POWER, float),
    156: (points.ENERGY, lambda millijoules: millijoules / 1000),
    150: (points.TEMPERATURE, float),
    140: (points.MEMORY_TEMPERATURE, float),
    100: (points.SM_CLOCK, lambda megahertz: megahertz * 10**6),
    101: (points.MEMORY_CLOCK, lambda megahertz: megahertz * 10**6),
}

# What DCGM's own reader scripts publish, less PCIe throughput (200, 201), for which DCGM never has a value. Its
# successors (1009, 1010) need the profiling counters, which would lock Nsight out.
_DEFAULT_FIELDS = (
    *(203, 252, 250, 251, 204, 155, 157, 156, 150, 140, 100, 101),  # load, memory, power, heat and clocks
    *(240, 241, 230),  # time throttled for power and for heat, last XID error
    *(310, 311, 312, 313, 390, 391, 392),  # ECC errors and retired pages
    *(393, 394, 395),  # remapped rows, which take the place of retired pages from Ampere on
    *(202, 1501),  # PCIe errors
    *(409, 419, 429, 439, 449),  # NVLink
)

# Watched with the rest, and not read once, because a restarted engine may number the GPUs anew.
_NAME, _UUID = 50, 54

# DCGM records this one when an error happens, so its age says nothing about DCGM.
_LAST_XID = 230


@contextmanager
def source(address: str | None, field_ids: Sequence[int] | None, interval: float) -> Iterator[Source]:
    """Embeds DCGM if there is no address."""
    try:
        # One attempt to reconnect for each reading: the next reading is the retry.
        engine = dcgm.embedded() if address is None else dcgm.connect(address, timeout=2, retry_for=0)
    except ValueError as error:
        raise InstrumentError(f"{error}. Check --hostname and DCGM_HOSTNAME.") from None
    with engine:
        yield _Reader(engine, _publishable(engine, field_ids), interval, _origin(address)).read


def _publishable(engine: dcgm.Engine, field_ids: Sequence[int] | None) -> list[dcgm.Field]:
    fields = []
    for field_id in field_ids or _DEFAULT_FIELDS:
        field = engine.field(field_id)
        if field is None:
            if field_ids:
                raise InstrumentError(f"DCGM has no field {field_id}. List its fields with: dcgmi dmon -l")
        elif field.type in ("str", "bytes"):
            _log.warning("field %d (%s) is not a number, so it is not published", field.id, field.tag)
        else:
            fields.append(field)
    if not fields:
        raise InstrumentError("none of --field-ids is a number. List DCGM's fields with: dcgmi dmon -l")
    return fields


def _origin(address: str | None) -> PointAttributes:
    """The resource names this host, so GPUs that are elsewhere must say where."""
    local = r"/.*|unix://.*|(tcp://)?(localhost|127\.[\d.]+|\[::1\])(:\d+)?"
    return {} if address is None or re.fullmatch(local, address) else {"server.address": address}


def _raw_metric(field: dcgm.Field) -> Metric:
    # A gauge even if it counts, and no unit: DCGM does not say which fields count, and few have units.
    name = "dcgm." + re.sub(r"[^a-z0-9_]", "_", field.tag.lower())
    return Metric(name, "gauge", "", f"DCGM field {field.id}" + (f", in {field.unit}" if field.unit else ""))


class _Reader:
    def __init__(
        self, engine: dcgm.Engine, fields: Sequence[dcgm.Field], interval: float, origin: PointAttributes
    ) -> None:
        self._engine = engine
        self._origin = origin
        self._raw = {field.id: _raw_metric(field) for field in fields if field.id not in _CONVERTED}
        # Twice as often as we read, so that the two clocks' phase never costs a whole interval.
        self._watch = engine.watch([_NAME, _UUID, *(field.id for field in fields)], interval=interval / 2)
        self._patience = max(3 * interval, 1.0)
        self._changed: dict[tuple[int, int], tuple[float | None, float]] = {}
        self._failing = False

    def read(self) -> list[Point]:
        try:
            self._engine.update()
            values = self._watch.latest()
        except dcgm.DcgmError as error:
            _log.log(logging.DEBUG if self._failing else logging.WARNING, "no GPU readings for now: %s", error)
            self._failing = True
            return []
        if self._failing:
            _log.info("DCGM answers again")
            self._failing = False
        texts = {(each.entity.id, each.field_id): each.value for each in values if isinstance(each.value, str)}
        found = []
        for value in values:
            gpu_id = value.entity.id
            uuid = texts.get((gpu_id, _UUID))
            if uuid is None or not isinstance(value.value, int | float) or not self._is_fresh(value):
                continue
            device = {**points.gpu_attributes(uuid, gpu_id, texts.get((gpu_id, _NAME))), **self._origin}
            if value.field_id in _CONVERTED:
                series, convert = _CONVERTED[value.field_id]
                found.append(series.point(convert(value.value), device))
            else:
                found.append(Point(self._raw[value.field_id], value.value, device))
        return found

    def _is_fresh(self, value: dcgm.Value) -> bool:
        """A paused or stuck engine keeps giving its last value. Its clock may differ, so look for change."""
        key, now = (value.entity.id, value.field_id), time.monotonic()
        if key not in self._changed or self._changed[key][0] != value.time:
            self._changed[key] = (value.time, now)
        return value.field_id == _LAST_XID or now - self._changed[key][1] <= self._patience
