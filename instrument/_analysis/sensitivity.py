"""How much a path's computing depends on the speed of the CPU, from whether it held the GIL.

The interpreter slows down nearly as much as the sampler's own work in `_sampler/speed.py` does. The native code for
which libraries release the GIL hardly does. docs/cli.md has the measurements.
"""

from __future__ import annotations

from typing import NamedTuple

from instrument._analysis import functions
from instrument._analysis.summary import Node, Summary


class Sensitivity(NamedTuple):
    """Exponents: on a CPU that is `x` times as fast, the work goes from `x ** least` to `x ** most` times as fast."""

    least: float
    most: float


_WITH_GIL, _WITHOUT_GIL, _NOT_KNOWN = Sensitivity(0.55, 0.9), Sensitivity(0.0, 0.5), Sensitivity(0.0, 0.75)


class SampledCpu(NamedTuple):
    """In seconds, of a path and all below it."""

    with_gil: float
    without_gil: float


def as_json(cpu: SampledCpu | None) -> dict[str, float | None]:
    """The fields that a path has for it in `report --json`, and in a summary."""
    return dict(zip(("cpu_with_gil", "cpu_without_gil"), cpu or (None, None), strict=True))


def by_path(summary: Summary) -> dict[Node, SampledCpu]:
    """A path has none if no sample of it tells."""
    samples = functions.of(summary).by_path
    found: dict[Node, SampledCpu] = {}
    for node in reversed(list(summary.root.walk())):
        parts = [SampledCpu(sample.cpu_with_gil, sample.cpu_without_gil) for sample in samples.get(node, ())]
        parts += [found[child] for child in node.children.values() if child in found]
        total = SampledCpu(sum(part.with_gil for part in parts), sum(part.without_gil for part in parts))
        if any(total):
            found[node] = total
    return found


def of(sampled: SampledCpu, cpu: float) -> Sensitivity:
    """`cpu` is all that the path used. Samples miss some, such as another program's."""
    with_gil, without_gil = max(0.0, sampled.with_gil), max(0.0, sampled.without_gil)
    not_known = max(0.0, cpu - (with_gil + without_gil))
    total = with_gil + without_gil + not_known
    if not total:
        return _NOT_KNOWN
    parts = (_WITH_GIL, with_gil), (_WITHOUT_GIL, without_gil), (_NOT_KNOWN, not_known)
    return Sensitivity(
        sum(kind.least * seconds for kind, seconds in parts) / total,
        sum(kind.most * seconds for kind, seconds in parts) / total,
    )
