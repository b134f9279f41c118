"""The order of a report's findings, and which few of them open it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from instrument._findings.finding import Finding, Kind


class _Tier(NamedTuple):
    kinds: tuple[Kind, ...]
    opens_with: int | None
    """How many of its findings may open the report. None stands for all."""
    after_an_ending: int | None
    """The same for a run that did not survive, whose reader first wants to know why."""


# The first tier comes first. Within one, the finding that explains most of the run does.
_TIERS = (
    _Tier((Kind.ENDING, Kind.STALL), None, None),
    _Tier((Kind.CAUSE, Kind.ANSWER), 3, 1),
    _Tier((Kind.UNUSUAL,), None, None),
    # Growth goes before the request, since no request is enough for a leak.
    _Tier((Kind.RISK,), 2, 1),
    _Tier((Kind.REQUEST,), None, None),
    _Tier((Kind.ADVICE,), 2, 0),
    _Tier((Kind.HANDLED,), 0, 0),
    _Tier((Kind.LINES,), 0, 0),
    _Tier((Kind.CAVEAT,), 0, 0),
    _Tier((Kind.NOTE,), 0, 0),
)
_SLIGHT, _MOST_OF_THE_RUN = 0.1, 0.5


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """Those that weigh the same stay in the order in which they were given."""
    tiers = {kind: index for index, tier in enumerate(_TIERS) for kind in tier.kinds}
    return sorted(findings, key=lambda finding: (tiers[finding.kind], -_weight(finding)))


def _weight(finding: Finding) -> float:
    if finding.kind in (Kind.ENDING, Kind.STALL):
        # Whatever the run did not survive explains all of it.
        return 1.0 if finding.fatal or finding.kind is Kind.ENDING else finding.share
    if finding.kind is Kind.ANSWER and finding.is_in_a_library:
        # Nobody will edit that line, so a cause that has a remedy goes first, unless it is slight.
        return min(finding.share, _SLIGHT)
    if finding.kind is Kind.ANSWER:
        # A line and a cause that each have over half of the run are about the same time, and the cause says why.
        return min(finding.share, _MOST_OF_THE_RUN)
    return finding.share


def opening(findings: Sequence[Finding]) -> list[Finding]:
    """The few that matter, of findings that are ranked."""
    has_ended_badly = any(finding.fatal for finding in findings)
    chosen = []
    for tier in _TIERS:
        most = tier.after_an_ending if has_ended_badly else tier.opens_with
        chosen += [finding for finding in findings if finding.kind in tier.kinds][:most]
    return chosen
