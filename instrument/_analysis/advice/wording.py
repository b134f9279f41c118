"""One piece of advice, and the words and units that the rules share."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from instrument import _units as units
from instrument._analysis import shares
from instrument._analysis.curves import Allocation, Curves
from instrument._analysis.summary import Summary

MIB, GIB = 1 << 20, 1 << 30
SHORT, LONG_ENOUGH_TO_IDLE = 2.0, 5.0
"""Seconds."""

Spellings = tuple[tuple[str, str], ...]


class Advice(NamedTuple):
    kind: str
    headline: str
    """What was found. This, the evidence and the remedy should each fit a line of 80 columns."""
    evidence: str
    spellings: Spellings = ()
    """For a request, each scheduler's name and how it is written there."""
    figures: Mapping[str, Any] = {}
    """What JSON has beside the words."""
    remedy: str = ""
    background: str = ""
    """The rest of the evidence, which a short report leaves out."""
    share: float | None = None
    """How much of the run's wall clock it explains, if it is about where the job's time goes."""
    scheduler: str = ""
    """Which of `spellings` the job ran under, if that is known."""

    @property
    def text(self) -> str:
        spelled = " · ".join(f"{system}: {flags}" for system, flags in self.spellings)
        return sentences(self.headline, self.remedy, spelled)

    @property
    def all_evidence(self) -> str:
        return sentences(self.evidence, self.background)


def sentences(*parts: str) -> str:
    """Those that are not empty, one after another."""
    return " ".join(filter(None, parts))


def share_of_the_run(seconds: float, summary: Summary) -> float:
    duration = shares.of(summary).duration
    return min(1.0, seconds / duration) if duration else 0.0


def short(name: str) -> str:
    return name if len(name) <= 40 else name[:39] + "…"


def several_hosts(curves: Curves) -> bool:
    return len({allocation.host for allocation in curves.allocations}) > 1


def on_host(allocation: Allocation, curves: Curves) -> str:
    return f" on {allocation.host}" if several_hosts(curves) else ""


def round_up(size: float) -> int:
    unit = 64 * MIB if size <= GIB else 256 * MIB if size <= 4 * GIB else GIB
    return math.ceil(size / unit) * unit


def _amount(memory: int) -> str:
    return f"{memory // GIB}G" if memory % GIB == 0 else f"{memory // MIB}M"


def _slurm_time(seconds: int) -> str:
    days, seconds = divmod(seconds, 86400)
    clock = f"{seconds // 3600:02d}:{seconds // 60 % 60:02d}:{seconds % 60:02d}"
    return f"{days}-{clock}" if days else clock


def scheduler_of(allocation: Allocation) -> str:
    """Its name in `spell`, or "" if its processes ran under none that we know."""
    names = {"slurm": "Slurm", "kubernetes": "Kubernetes"}
    return next((names[each.scheduler] for each in allocation.processes if each.scheduler in names), "")


def spell(memory: int, cores: int | None, time: int | None = None, slurm_tasks: int = 1) -> Spellings:
    slurm, kubernetes, ray = f"--mem={_amount(memory)}", f"memory: {_amount(memory)}i", f"memory={memory}"
    if cores is not None:
        slurm += f" --cpus-per-task={math.ceil(cores / slurm_tasks)}"
        kubernetes += f", cpu: {cores}"
        ray += f", num_cpus={cores}"
    if time is not None:
        slurm += f" --time={_slurm_time(time)}"
        kubernetes += f", activeDeadlineSeconds: {time}"
    return ("Slurm", slurm), ("Kubernetes", kubernetes), ("Ray", ray)


def spell_for_dask(memory: int) -> Spellings:
    return (("Dask", f"memory_limit='{_amount(memory)}iB'"),)


def for_time(seconds: int | None) -> str:
    """The end of a request's sentence."""
    if seconds is None:
        return ""
    hours, minutes = divmod(seconds // 60, 60)
    parts = [f"{count} {unit}" for count, unit in ((hours, "h"), (minutes, "min")) if count]
    return f" for {' '.join(parts)}"


def amounts(memory: int, cores: int | None, time: int | None = None) -> str:
    size = f"{memory / GIB:g} GiB" if memory >= GIB else f"{memory // MIB} MiB"
    return (size if cores is None else f"{size} and {units.plural(cores, 'core')}") + for_time(time)


def function_at(name: str, file: str, line: int) -> str:
    """Such as "load (etl.py:12)"."""
    return f"{short(name)} ({file.rpartition('/')[2]}:{line})"
