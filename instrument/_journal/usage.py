"""What a task used."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from instrument._journal.format import USAGE_PREFIX


@dataclass(frozen=True)
class Usage:
    """What a task used, subprocesses included, in seconds, bytes and joules. `None` means unknown."""

    # The order of the fields is the order of the numbers in a USAGE record: append only.
    wall_time: float | None = None
    cpu_user: float | None = None
    cpu_system: float | None = None
    cpu_time: float | None = None
    start_memory: int | None = None
    peak_memory: int | None = None
    memory_growth: int | None = None
    peak_exact: bool = False
    read_bytes: int | None = None
    write_bytes: int | None = None
    disk_read_bytes: int | None = None
    disk_write_bytes: int | None = None
    max_children: int | None = None
    max_threads: int | None = None
    peak_gpu_memory: int | None = None
    gpu_utilization: float | None = None
    gpu_energy: float | None = None
    overlapped: bool = False

    # How IPython and notebooks display it.

    def _repr_html_(self) -> str:
        from instrument import _display

        return _display.as_html(_display.of_usage(self))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        from instrument import _display

        printer.text(_display.as_text(_display.of_usage(self)))


FIELDS = tuple(field.name for field in fields(Usage))
_TYPES = [{"f": float, "i": int, "b": bool}[str(field.type)[0]] for field in fields(Usage)]
# A task's attributes: why a GPU figure is missing, and the names of those that are estimates.
GPU_NOTE, GPU_ROUGH = USAGE_PREFIX + "gpu_note", USAGE_PREFIX + "gpu_rough"


def from_numbers(values: Sequence[float | None]) -> Usage:
    typed: dict[str, Any] = {
        name: kind(value) for name, kind, value in zip(FIELDS, _TYPES, values, strict=False) if value is not None
    }
    return Usage(**typed)


def as_attributes(usage: Usage) -> dict[str, bool | int | float]:
    return {USAGE_PREFIX + name: value for name, value in vars(usage).items() if value is not None}


def gpu_caveats(attributes: Mapping[str, object]) -> set[str]:
    """A task's GPU note and the names of its rough figures, in one set so that calls can be merged."""
    rough = attributes.get(GPU_ROUGH)
    found = (attributes.get(GPU_NOTE), *(rough if isinstance(rough, tuple) else ()))
    return {each for each in found if isinstance(each, str)}


def rough_gpu_figures(seconds: float, utilization: float | None, energy: float | None, counted: float) -> list[str]:
    """The names of the figures that may be off by over a tenth.

    `counted` is how many of the task's `seconds` the device's energy counter is sure to have covered.
    """
    # NVML's utilization is a mean over up to a second, so a short task's is partly that of the work before it.
    rough = ["gpu_utilization"] if utilization is not None and seconds < 5 else []
    return rough + ["gpu_energy"] * (energy is not None and counted < 0.9 * seconds)
