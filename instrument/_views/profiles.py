"""A run's stacks for other tools: speedscope's JSON, and pprof's protocol buffer. Spans are the outermost frames."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from instrument._analysis import functions
from instrument._analysis.summary import Summary
from instrument._stacks.origin import Frame


class Row(NamedTuple):
    frames: tuple[Frame, ...]
    """Outermost first."""
    busy: float
    """Wall time, without that of idle threads."""
    cpu: float
    memory: int
    wall: float
    labels: tuple[tuple[str, str], ...]
    """Its `state` and what it `waits_on`, where they are known."""


_MEASURES = (("wall", "seconds"), ("cpu", "seconds"), ("memory_growth", "bytes"), ("wall_with_idle", "seconds"))


def rows(summary: Summary) -> Iterator[Row]:
    found = functions.of(summary)
    for node, samples in found.by_path.items():
        path = tuple((f"[{name}]", "", 0, 0) for name in node.path)
        for sample in samples:
            known = {"state": sample.state and sample.state.value, "waits_on": sample.waits_on}
            labels = tuple((key, value) for key, value in known.items() if value)
            yield Row(path + sample.place.frames[::-1], sample.busy, sample.cpu, sample.memory, sample.wall, labels)


def speedscope(summary: Summary) -> dict[str, Any]:
    frames: dict[Frame, int] = {}
    listed = sorted(rows(summary))
    stacks = [[frames.setdefault(frame, len(frames)) for frame in row.frames] for row in listed]
    profiles = []
    for column, (name, unit) in enumerate(_MEASURES, 1):
        weights: list[Any] = [row[column] for row in listed]
        if any(weights):
            profiles.append(
                {
                    "type": "sampled",
                    "name": name.replace("_", " "),
                    "unit": unit,
                    "startValue": 0,
                    "endValue": sum(weights),
                    "samples": [stack for stack, weight in zip(stacks, weights, strict=True) if weight],
                    "weights": list(filter(None, weights)),
                }
            )
    shared = [{"name": name} | ({"file": file, "line": line} if file else {}) for name, file, line, _ in frames]
    return {
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "name": summary.id,
        "exporter": "instrument",
        "shared": {"frames": shared},
        "profiles": profiles,
    }


def _varint(number: int) -> bytes:
    number &= (1 << 64) - 1
    encoded = bytearray()
    while number > 127:
        encoded.append(number & 127 | 128)
        number >>= 7
    return bytes([*encoded, number])


def _message(*fields: tuple[int, int | bytes]) -> bytes:
    return b"".join(
        _varint(number << 3) + _varint(value)
        if isinstance(value, int)
        else _varint(number << 3 | 2) + _varint(len(value)) + value
        for number, value in fields
    )


def pprof(summary: Summary) -> bytes:
    """The field numbers are those of pprof's `profile.proto`. It is not yet compressed."""
    strings: dict[str, int] = {"": 0}
    locations: dict[Frame, int] = {}
    routines: dict[tuple[str, str, int], int] = {}

    def text(value: str) -> int:
        return strings.setdefault(value, len(strings))

    fields: list[tuple[int, int | bytes]] = [
        (1, _message((1, text(name)), (2, text(unit.replace("seconds", "nanoseconds"))))) for name, unit in _MEASURES
    ]
    for frames, busy, cpu, memory, wall, labels in rows(summary):
        stack = b"".join(_varint(locations.setdefault(frame, len(locations) + 1)) for frame in reversed(frames))
        values = b"".join(_varint(round(value)) for value in (busy * 1e9, cpu * 1e9, memory, wall * 1e9))
        tags = ((3, _message((1, text(key)), (2, text(value)))) for key, value in labels)
        fields.append((2, _message((1, stack), (2, values), *tags)))
    for (name, file, line, first_line), number in locations.items():
        routine = routines.setdefault((name, file, first_line), len(routines) + 1)
        fields.append((4, _message((1, number), (4, _message((1, routine), (2, line))))))
    for (name, file, first_line), number in routines.items():
        # With a system name, pprof would take "<module>" for a C++ template and strip it.
        fields.append((5, _message((1, number), (2, text(name)), (4, text(file)), (5, first_line))))
    fields += [(9, summary.start_time or 0), (10, round(summary.duration * 1e9)), (14, text("wall"))]
    return _message(*fields, *((6, value.encode(errors="backslashreplace")) for value in strings))
