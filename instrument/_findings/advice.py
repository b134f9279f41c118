"""Advice, as findings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from instrument._analysis.advice import Advice
from instrument._findings.finding import Finding, Kind, SourceLine
from instrument._units import printable

_GROWTH = {"still_growing", "memory_growth"}
_RISKS = {*_GROWTH, "copied_pages", "trend", "near_limit"}
_REQUESTS = {"request", "task_request"}


def findings(advice: Sequence[Advice], where_memory_grew: str) -> Iterator[Finding]:
    """`where_memory_grew` is a sentence, or "". It joins the evidence for the first advice on growth."""
    first_on_growth = next((each for each in advice if each.kind in _GROWTH), None)
    for each in advice:
        found = _finding(each)
        if each is first_on_growth and where_memory_grew:
            found = found._replace(evidence=[*found.evidence, where_memory_grew])
        if each.kind == "task_request" and _repeats_the_spill(each, advice):
            found = found._replace(kind=Kind.NOTE)
        yield found


def tells_of_growth(advice: Sequence[Advice]) -> bool:
    return any(each.kind in _GROWTH for each in advice)


def _finding(advice: Advice) -> Finding:
    function = advice.figures.get("function")
    return Finding(
        _kind(advice),
        printable(advice.headline),
        evidence=[printable(advice.evidence)] if advice.evidence else (),
        remedy=printable(advice.remedy),
        share=advice.share or 0.0,
        background=[printable(advice.background)] if advice.background else (),
        spellings=advice.spellings,
        scheduler=advice.scheduler,
        lines=[SourceLine(function["file"], function["line"], function["name"])] if function else (),
    )


def _kind(advice: Advice) -> Kind:
    if advice.kind in _REQUESTS:
        return Kind.REQUEST
    if advice.kind in _RISKS:
        return Kind.RISK
    return Kind.ADVICE if advice.share is None else Kind.CAUSE


def _repeats_the_spill(request: Advice, advice: Sequence[Advice]) -> bool:
    """Whether the remedy for Dask's spilling is the same limit."""
    return any(each.kind == "spilling" and each.spellings == request.spellings for each in advice)
